"""safetensors maps a whole file, and what was read of it counts as the process's memory until all of it is freed."""

import ctypes
import mmap
import sys

import torch


def release_pages(tensor: torch.Tensor) -> None:
    """Give back the pages of a mapped tensor that has been copied. The page cache keeps them for other processes."""
    owns_its_memory = tensor.untyped_storage().resizable()
    if sys.platform != "linux" or tensor.device.type != "cpu" or owns_its_memory or not tensor.is_contiguous():
        return
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
