"""Large temporaries on the host."""

import ctypes
import mmap

import torch


def in_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Ask Linux for huge pages, as NumPy does. Faulting in small ones takes longer than a loss."""
    if fresh.is_cpu and fresh.nbytes >= 2**25 and hasattr(mmap, "MADV_HUGEPAGE"):
        lead = -fresh.data_ptr() % mmap.PAGESIZE
        start, length = fresh.data_ptr() + lead, fresh.nbytes - lead - mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return fresh
