"""Choosing the back end for a torch device. This is the only place that does."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from clopt._devices.cards.unavailable import UnavailableError
from clopt._devices.device import Device
from clopt._devices.opencl import Queue
from clopt.torch._backends.base import TorchBackend
from clopt.torch._backends.copied import Copied
from clopt.torch._backends.host import Host
from clopt.torch._backends.pinned import Pinned
from clopt.torch._backends.stream import OnStream
from clopt.torch._backends.vendors import VENDORS

Opener = Callable[[], TorchBackend]

# By the type of the device.
IN_PLACE: dict[str, type[Host | OnStream]] = {"cpu": Host, **dict.fromkeys(VENDORS, OnStream)}


def kind_for(where: torch.device) -> type[Host | OnStream]:
    if where.type not in IN_PLACE:
        raise UnavailableError("clopt's kernels run on the memory of CPU, CUDA, ROCm and XPU only")
    return IN_PLACE[where.type]


def backends(where: torch.device, queue: Queue | None, offload: bool) -> list[Opener]:
    """The back ends to try, in order. One that raises UnavailableError gives way to the next."""
    if not offload:
        return [lambda: kind_for(where)(where, queue)]
    has_stream = IN_PLACE.get(where.type) is OnStream and queue is None
    copied = partial(Copied, where, queue)
    return [partial(Pinned.checked, where), copied] if has_stream else [copied]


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
