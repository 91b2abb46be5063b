"""Stepping CUDA tensors where they are, in the order of torch's own work, and without waiting."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from clopt._devices.device import Buffer, Device
from clopt._devices.opencl import Queue
from clopt._optim.adapter import StateArray
from clopt.torch import _views as views
from clopt.torch._adapter import TorchAdapter
from clopt.torch._array import TensorArray
from clopt.torch._cuda import TorchStream


class OnStream(TorchAdapter):
    _runs_ahead = _takes_addresses = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.compile()  # It needs room on the card, which activations may have taken by the step.

    def _queue(self, given: Queue | None) -> Device:
        stream = TorchStream(self._torch_device)
        if given is not None and given.device.name != stream.name:
            raise ValueError(
                "CUDA tensors choose their own device; leave out queue, or pass offload=True"
            )
        return stream

    def allocate(self, device: Device, like: StateArray, nbytes: int) -> Buffer:
        buffer = device.zeros(nbytes)
        self._arenas[buffer] = device.array(buffer, nbytes, "uint8").tensor
        return buffer

    def _arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        return {index: TensorArray(self._device, weight) for index, weight in weights.items()}

    def _gradient_arrays(self, grads: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        return self._arrays(grads)

    def _rate_on_device(self, lr: object) -> TensorArray | None:
        if (
            isinstance(lr, torch.Tensor)
            and (lr.device, lr.numel()) == (self._torch_device, 1)
            and lr.dtype in views.NUMPY_DTYPES
        ):
            return TensorArray(self._device, lr.reshape(()))
        return None

    def step(self, grad_scale: float, only: Sequence[torch.Tensor] | None = None) -> None:
        if self._device.capturing() and not self._optimizer._is_capturable():
            raise RuntimeError(
                "a step is being captured in a CUDA graph; pass capturable=True to the optimizer"
            )
        super().step(grad_scale, only)
