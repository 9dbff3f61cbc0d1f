"""glibc's malloc learns to keep freed blocks of up to 32 MB, and a heap of gathered layers never shrinks again."""

import ctypes
import platform

_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 1 << 20


def return_freed_tensors() -> None:
    """From now on large blocks are mapped singly, and given back when freed. That trades some speed for memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
