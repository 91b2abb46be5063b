"""Choosing the back end for a torch device. This is the only place that does."""

from collections.abc import Iterable
from typing import Any

import torch

from clopt._devices.cards.unavailable import UnavailableError
from clopt._devices.device import Device
from clopt._devices.opencl import Queue
from clopt.torch._backends.base import TorchBackend
from clopt.torch._backends.copied import Copied
from clopt.torch._backends.host import Host
from clopt.torch._backends.stream import OnStream
from clopt.torch._backends.vendors import VENDORS

# By the type of the device.
IN_PLACE: dict[str, type[Host | OnStream]] = {"cpu": Host, **dict.fromkeys(VENDORS, OnStream)}


def kind_for(where: torch.device) -> type[Host | OnStream]:
    if where.type not in IN_PLACE:
        raise UnavailableError("clopt's kernels run on the memory of CPU, CUDA, ROCm and XPU only")
    return IN_PLACE[where.type]


def new_backend(where: torch.device, queue: Queue | None, offload: bool) -> TorchBackend:
    return (Copied if offload else kind_for(where))(where, queue)


def on_host(where: torch.device) -> bool:
    return IN_PLACE.get(where.type) is Host


def arrays_of(device: Device, tensors: Iterable[torch.Tensor]) -> list[Any]:
    """The tensors' memory as the core takes it. The caller must keep the tensors alive."""
    return [IN_PLACE[tensor.device.type].array(device, tensor) for tensor in tensors]


def device_at(where: torch.device, remedy: str) -> Device:
    """The device for a loss or for clipping. Raises ValueError, with the remedy, if none is."""
    try:
        return kind_for(where).shared_device(where)
    except UnavailableError as error:
        raise ValueError(f"clopt cannot reach {where}: {error.args[0]}; {remedy}") from None
