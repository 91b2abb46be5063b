"""Stepping CPU tensors where they are."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from clopt._devices.arrays import device_for
from clopt._devices.choice import host_queue
from clopt._devices.device import Buffer, Device
from clopt._devices.opencl import OpenCLDevice, Queue, device_of
from clopt._optim.sparse import WithRows
from clopt._optim.step import Stepper
from clopt._params.param import StateArray
from clopt.torch import _views as views
from clopt.torch._backends.base import TorchBackend
from clopt.torch._backends.products import TorchProducts
from clopt.torch._gradients import Gradients
from clopt.torch._sparse import TensorRows, taken_apart


class Host(TorchBackend):
    """The state is in torch's memory. A device that cannot use that gets a copy for each step."""

    def __init__(self, where: torch.device, queue: Queue | None) -> None:
        super().__init__(device_for((), queue or host_queue()), where)
        self._shares_memory = self.device.profile.uses_host_memory
        if self._shares_memory:
            self.products = TorchProducts(torch.device("cpu"))
        self._last_grads: dict[int, tuple[object, Any]] = {}  # each one's facts and array
        self._lent = False

    @staticmethod
    def shared_device(where: torch.device) -> Device:
        return device_of(host_queue())

    @staticmethod
    def array(device: Device, tensor: torch.Tensor) -> Any:
        return views.host_array(views.layout(tensor), tensor.data_ptr())

    def weight_arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        return {index: self.array(self.device, weight) for index, weight in weights.items()}

    def gradients(self, found: Gradients, stepper: Stepper) -> tuple[Any, object]:
        if self._shares_memory:
            return found.by_address(stepper.params.occupied, on_host=True)
        grads, sparse = found.checked(), found.sparse(on_host=True)
        return self._with_rows(self._gradient_arrays(grads, stepper), sparse, grads)

    def _with_rows(
        self, arrays: list[Any], sparse: Mapping[int, TensorRows], alive: object
    ) -> tuple[Any, object]:
        """What `gradients` returns, given the arrays of the dense ones."""
        tensors, lookups = taken_apart(sparse)
        arrays += [self.array(self.device, tensor) for tensor in tensors]
        return WithRows(arrays, lookups) if sparse else arrays, (alive, tensors)

    def _gradient_arrays(self, grads: Mapping[int, torch.Tensor], stepper: Stepper) -> list[Any]:
        """The same memory gets the same array as last time, so that the step finds its plan."""
        arrays: list[Any] = [None] * len(stepper.params.all)
        for index, grad in grads.items():
            if (facts := views.facts(grad)) != self._last_grads.get(index, (None,))[0]:
                self._last_grads[index] = facts, self.array(self.device, grad)
            arrays[index] = self._last_grads[index][1]
        return arrays

    def allocate(self, like: StateArray, nbytes: int) -> Buffer:
        device, arena = self.device, torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        assert isinstance(device, OpenCLDevice)
        buffer = device.wrap(arena.numpy()) if self._shares_memory else device.zeros(nbytes)
        self.arenas[buffer] = arena
        return buffer

    def lend(self) -> None:
        self.reclaim()
        for buffer, arena in self._copied_arenas():
            self.device.upload(buffer, 0, arena.numpy())
        self._lent = True

    def reclaim(self) -> None:
        if self._lent:
            for buffer, arena in self._copied_arenas():
                self.device.download(buffer, 0, arena.numpy())
            self.device.wait()
            self._lent = False

    def _copied_arenas(self) -> Iterable[tuple[Buffer, torch.Tensor]]:
        return () if self._shares_memory else self.arenas.items()
