"""The device that reaches a tensor, for functions that have no optimizer to keep one."""

import ctypes
import mmap
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch

from clopt._devices.choice import host_queue
from clopt._devices.device import Device
from clopt._devices.opencl import device_of
from clopt._devices.ptx import UnavailableError
from clopt.torch import _views as views
from clopt.torch._array import TensorArray
from clopt.torch._cuda import TorchStream


def on_host(where: torch.device) -> bool:
    return where.type == "cpu"


def device_at(where: torch.device, remedy: str) -> Device:
    if on_host(where):
        return device_of(host_queue())
    try:
        stream = torch.cuda.current_stream(where) if where.type == "cuda" else None
        return _stream_of(where, stream)
    except UnavailableError as error:
        raise ValueError(f"clopt cannot reach {where}: {error.args[0]}; {remedy}") from None


@lru_cache(16)
def _stream_of(where: torch.device, _: object) -> Device:
    """One for each stream, as calls on two may run at once."""
    return TorchStream(where)


def arrays_of(device: Device, tensors: Iterable[torch.Tensor]) -> list[Any]:
    """The same memory, as the core takes it. Keep the tensors for as long."""
    return [
        views.host_array(views.layout(tensor), tensor.data_ptr())
        if on_host(tensor.device)
        else TensorArray(device, tensor)
        for tensor in tensors
    ]


def in_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Ask Linux for them, as NumPy does. Faulting small ones in takes twice as long as a loss."""
    if fresh.is_cpu and fresh.nbytes >= 2**25 and hasattr(mmap, "MADV_HUGEPAGE"):
        lead = -fresh.data_ptr() % mmap.PAGESIZE
        start, length = fresh.data_ptr() + lead, fresh.nbytes - lead - mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return fresh
