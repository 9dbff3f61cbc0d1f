"""Settings of glibc's malloc, whose habit of keeping freed blocks of up to 32 MB suits no kind of run."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGE_BYTES = 1 << 20
_NEVER = -1
_USUAL_MAPPINGS = 65536


def return_freed_tensors() -> None:
    """From now on large blocks are mapped singly, and given back when freed. That trades some speed for memory.

    Otherwise a heap of gathered layers never shrinks again.
    """
    _set({_M_MMAP_MAX: _USUAL_MAPPINGS, _M_MMAP_THRESHOLD: _LARGE_BYTES})


def keep_freed_tensors() -> None:
    """From now on freed blocks are kept for the next step, so that the kernel need not clear their pages anew."""
    _set({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: _NEVER})
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # What start-up has freed may never be used again.


def _set(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for name, value in settings.items():
            ctypes.CDLL(None).mallopt(name, value)
