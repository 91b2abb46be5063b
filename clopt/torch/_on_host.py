"""Stepping CPU tensors where they are."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from clopt._devices.choice import host_queue
from clopt._devices.device import Buffer, Device
from clopt._devices.opencl import OpenCLDevice, Queue
from clopt._optim.adapter import StateArray
from clopt._tensors.layout import Layout
from clopt.torch import _views as views
from clopt.torch._adapter import TorchAdapter


class OnHost(TorchAdapter):
    """A device with memory of its own gets a copy of the state for each step."""

    def __init__(self, *arguments: Any) -> None:
        self._grad_arrays: dict[int, tuple[int, object, Layout, Any]] = {}
        self._lent = False
        super().__init__(*arguments)
        self._takes_addresses = self._device.profile.uses_host_memory

    def _queue(self, given: Queue | None) -> Queue:
        return given or host_queue()

    def _arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        for weight in weights.values():
            # Mapped from a file, it may be unaligned, and would be copied twice at every step.
            if weight.data_ptr() % weight.element_size():
                weight.data = weight.data.clone()
        return {k: views.host_array(views.layout(w), w.data_ptr()) for k, w in weights.items()}

    def _gradient_arrays(self, grads: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        return {index: self._host_array(index, grad) for index, grad in grads.items()}

    def _host_array(self, index: int, grad: torch.Tensor) -> Any:
        """The same array for the same memory, so that a step on it only enqueues."""
        address, form = grad.data_ptr(), (grad.dtype, grad.shape, grad.stride())
        last = self._grad_arrays.get(index)
        if last is None or last[0] != address or last[1] != form:
            layout = last[2] if last and last[1] == form else views.layout(grad)
            last = address, form, layout, views.host_array(layout, address)
            self._grad_arrays[index] = last
        return last[3]

    def allocate(self, device: Device, like: StateArray, nbytes: int) -> Buffer:
        arena = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        assert isinstance(device, OpenCLDevice)
        direct = device.profile.uses_host_memory
        buffer = device.wrap(arena.numpy()) if direct else device.zeros(nbytes)
        self._arenas[buffer] = arena
        return buffer

    def lend(self) -> None:
        self.reclaim()
        for buffer, arena in self._copied():
            self._device.upload(buffer, 0, arena.numpy())
        self._lent = True

    def reclaim(self) -> None:
        if self._lent:
            for buffer, arena in self._copied():
                self._device.download(buffer, 0, arena.numpy())
            self._device.wait()
            self._lent = False

    def _copied(self) -> Iterable[tuple[Buffer, torch.Tensor]]:
        return () if self._device.profile.uses_host_memory else self._arenas.items()
