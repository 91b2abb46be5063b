"""The device that reaches a tensor, for functions that have no optimizer to keep one."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch

from clopt._devices.arrays import AddressedArray
from clopt._devices.choice import host_queue
from clopt._devices.device import Device
from clopt._devices.opencl import device_of
from clopt._devices.ptx import UnavailableError
from clopt.torch import _views as views
from clopt.torch._cuda import TorchStream, current_stream


def on_host(where: torch.device) -> bool:
    return where.type == "cpu"


def device_at(where: torch.device, remedy: str) -> Device:
    if on_host(where):
        return device_of(host_queue())
    try:
        return _stream_of(where, where.type == "cuda" and current_stream(where.index))
    except UnavailableError as error:
        raise ValueError(f"clopt cannot reach {where}: {error.args[0]}; {remedy}") from None


@lru_cache(16)
def _stream_of(where: torch.device, _: object) -> Device:
    """One for each stream, as calls on two may run at once."""
    return TorchStream(where)


def arrays_of(device: Device, tensors: Iterable[torch.Tensor]) -> list[Any]:
    """The same memory, as the core takes it. Keep the tensors for as long."""
    arrays: list[Any] = []
    for tensor in tensors:
        form, address = views.layout(tensor), tensor.data_ptr()
        if on_host(tensor.device):
            arrays.append(views.host_array(form, address))
        else:
            arrays.append(AddressedArray(device, address, form.shape, form.strides, form.dtype))
    return arrays
