"""Handing memory back to the system while weights are repacked, so that two copies never pile up."""

import contextlib
import ctypes
import mmap

import torch


def discard(weight: torch.Tensor) -> None:
    """Give up the whole pages of a tensor that nobody will read again.

    Freeing it is not enough: it may be a view of a checkpoint that stays mapped for the other weights.
    """
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if weight.is_contiguous() and length > 0:
        with contextlib.suppress(OSError, AttributeError, TypeError):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def trim() -> None:
    """glibc keeps freed pages unless it is asked."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
