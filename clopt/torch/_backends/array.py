"""A tensor on a stream, in the form that the core takes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from clopt._devices.arrays import FrameworkArray
from clopt._devices.device import Device, raw
from clopt.torch import _views as views


class TensorArray(FrameworkArray):
    """`tensor` is the same memory for torch."""

    def __init__(self, device: Device, tensor: torch.Tensor) -> None:
        self.tensor, layout = tensor.detach(), views.layout(tensor)
        super().__init__(device, tensor.data_ptr(), layout.shape, layout.strides, layout.dtype)

    @classmethod
    def over(
        cls,
        device: Device,
        memory: torch.Tensor | torch.device,
        shape: Any,
        dtype: Any,
        strides: Any,
    ) -> "TensorArray":
        """A dense array at the start of these bytes, or in new memory on that device."""
        kind = views.TORCH_DTYPES[dtype := np.dtype(dtype)]
        if isinstance(memory, torch.device):
            tensor = torch.empty(shape, dtype=kind, device=memory)
        else:
            tensor = memory[: int(np.prod(shape)) * dtype.itemsize].view(kind).view(shape)
        if strides is not None:
            tensor = tensor.as_strided(shape, [stride // dtype.itemsize for stride in strides])
        return cls(device, tensor)

    def get(self) -> NDArray[Any]:
        data = self.tensor.cpu().flatten().clone().view(torch.uint8).numpy()
        return data.view(self.dtype).reshape(self.shape)

    def set(self, values: Any) -> None:
        if not isinstance(values, TensorArray):
            data = raw(np.array(np.broadcast_to(values, self.shape), self.dtype, order="C"))
            self.tensor.copy_(torch.from_numpy(data).view(self.tensor.dtype).view(self.shape))
        else:
            self.tensor.copy_(values.tensor)

    def copy(self) -> "TensorArray":
        return TensorArray(self.device, self.tensor.clone())
