"""torch's current CUDA stream, and torch's memory, as a device."""

from collections.abc import Iterable
from typing import Any

import torch

from clopt._devices.cuda import Block, CudaStream
from clopt._devices.device import Buffer
from clopt._devices.ptx import UnavailableError
from clopt._errors import DeviceError
from clopt.torch._array import TensorArray


class OutOfMemoryError(DeviceError, torch.OutOfMemoryError):
    """Programs look for either."""


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)  # The public way makes an object.


class TorchStream(CudaStream):
    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda" or torch.version.hip:
            raise UnavailableError("only CPUs and NVIDIA's GPUs run kernels on torch's own memory")
        self._device, self._index = device, device.index
        super().__init__(device.index, torch.cuda.empty_cache)

    def array(
        self, buffer: Buffer, shape: Any, dtype: Any, offset: int = 0, strides: Any = None
    ) -> TensorArray:
        memory = self._device if buffer is None else buffer.owner[offset:]
        return TensorArray.over(self, memory, shape, dtype, strides)

    def _current(self) -> int:
        return current_stream(self._index)

    def _allocate(self, nbytes: int, stream: int) -> Block:
        try:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream, self._device)):
                memory = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError as error:
            remedy = "Free some, or keep less state with state_dtype, master_bits or offload."
            raise OutOfMemoryError(f"{error}\n{remedy}") from None
        return Block(memory.data_ptr(), memory)

    def _share(self, blocks: Iterable[Block]) -> None:
        stream = torch.cuda.current_stream(self._device)
        for block in blocks:
            block.owner.record_stream(stream)
