"""Stepping a card's tensors where they are, in the order of torch's own work, without waiting."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import torch

from clopt._devices.arrays import AddressedArray
from clopt._devices.cuda import cuda_card
from clopt._devices.device import Buffer, Device
from clopt._devices.opencl import Queue
from clopt._devices.stream import Block, Stream
from clopt._errors import DeviceError
from clopt._optim.step import Stepper
from clopt._params.param import StateArray
from clopt.torch import _views as views
from clopt.torch._backends.array import TensorArray
from clopt.torch._backends.base import TorchBackend
from clopt.torch._backends.products import TorchProducts
from clopt.torch._gradients import Gradients


class OutOfMemoryError(DeviceError, torch.OutOfMemoryError):
    """Programs catch either clopt's error or torch's."""


class TorchStream(Stream):
    """torch's current stream, with memory from torch's allocator."""

    def __init__(self, where: torch.device) -> None:
        self._where = where
        super().__init__(cuda_card(where.index, torch.cuda.empty_cache))

    def array(
        self, buffer: Buffer, shape: Any, dtype: Any, offset: int = 0, strides: Any = None
    ) -> TensorArray:
        memory = self._where if buffer is None else buffer.owner[offset:]
        return TensorArray.over(self, memory, shape, dtype, strides)

    def _current(self) -> int:
        return OnStream.current_stream(self._where)

    def _allocate(self, nbytes: int, stream: int) -> Block:
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream, self._where)):
                memory = torch.empty(nbytes, dtype=torch.uint8, device=self._where)
        except torch.OutOfMemoryError as error:
            remedy = "Free some, or keep less state with state_dtype, master_bits or offload."
            raise OutOfMemoryError(f"{error}\n{remedy}") from None
        return Block(memory.data_ptr(), memory)

    def _mark_used(self, blocks: Iterable[Block]) -> None:
        stream = torch.cuda.current_stream(self._where)
        for block in blocks:
            block.owner.record_stream(stream)


@lru_cache(16)
def _stream_for(where: torch.device, handle: int) -> Device:
    """One for each of torch's streams, as calls on two of them may run at once."""
    return TorchStream(where)


class OnStream(TorchBackend):
    runs_ahead = True

    def __init__(self, where: torch.device, queue: Queue | None) -> None:
        if queue is not None:
            raise ValueError(
                "CUDA tensors choose their own device; leave out queue, or pass offload=True"
            )
        super().__init__(TorchStream(where), where)
        self.products = TorchProducts(where)

    @staticmethod
    def shared_device(where: torch.device) -> Device:
        return _stream_for(where, OnStream.current_stream(where))

    @staticmethod
    def array(device: Device, tensor: torch.Tensor) -> Any:
        form = views.layout(tensor)
        return AddressedArray(device, tensor.data_ptr(), form.shape, form.strides, form.dtype)

    @staticmethod
    def current_stream(where: torch.device) -> int:
        return torch._C._cuda_getCurrentRawStream(where.index)  # The public way makes an object.

    def allocate(self, like: StateArray, nbytes: int) -> Buffer:
        block = self.device.zeros(nbytes)
        self.arenas[block] = block.owner
        return block

    def weight_arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        return {index: TensorArray(self.device, weight) for index, weight in weights.items()}

    def gradients(self, found: Gradients, stepper: Stepper) -> tuple[Any, object]:
        return found.by_address(stepper.params.occupied)

    def rate_array(self, lr: object) -> TensorArray | None:
        if not (isinstance(lr, torch.Tensor) and lr.device == self.where and lr.numel() == 1):
            return None
        return TensorArray(self.device, lr.reshape(())) if lr.dtype in views.NUMPY_DTYPES else None
