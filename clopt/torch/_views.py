"""The same memory as a torch tensor and as an array, without a copy."""

import ctypes
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.tensor import DTensor

from clopt._dtypes import C_TYPES, FLOATS, DType
from clopt._optim.adapter import TIED_WEIGHTS
from clopt._tensors.layout import Layout, layout_of
from clopt._tensors.overlap import refuse_overlap
from clopt._tensors.tensor import Tensor

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in C_TYPES}
NUMPY_DTYPES = {TORCH_DTYPES[dtype]: dtype for dtype in FLOATS}

_ADDRESS_SPACE = memoryview((ctypes.c_char * (2**63 - 1)).from_address(1))


def facts(tensor: torch.Tensor) -> object:
    """What `.data =`, `share_memory_()` and the like change, in a tensor that stays the same."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class Watch:
    """Whether the facts of many tensors are as they were. It may say no when they are."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))
        # torch.compile's own check takes a quarter of the time that Python's would, but is private.
        try:
            guards: Any = torch._C._dynamo.guards.TensorGuards
            self._check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        except (AttributeError, TypeError):
            self._check = lambda *_: False

    def unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        return list(map(torch.Tensor.data_ptr, tensors)) == self._addresses and self._check(
            *tensors
        )


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part. Call it with autograd off."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def require_plain(label: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided:
        raise TypeError(
            f"{label} is sparse, which clopt does not step; create its layer with sparse=False"
        )
    if tensor.dtype not in NUMPY_DTYPES:
        remedy = "train its torch.view_as_real" if tensor.is_complex() else "convert it to float32"
        raise TypeError(f"{label} has dtype {tensor.dtype}, which clopt does not step; {remedy}")


def layout(tensor: torch.Tensor) -> Layout:
    dtype = NUMPY_DTYPES[tensor.dtype]
    return layout_of(tensor.shape, tuple([s * dtype.itemsize for s in tensor.stride()]), dtype)


def host_array(form: Layout, address: int) -> NDArray[Any]:
    """It does not keep the tensor alive. `.numpy()` has no bfloat16, and forbids resizing."""
    if not form.size:
        return np.empty(form.shape, form.dtype)
    return np.ndarray(form.shape, form.dtype, _ADDRESS_SPACE, address - 1, form.strides)


def refuse_ties(weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Weights that overlap must be found where they are: moving or staging would part them."""
    tensors = (Tensor(label, w, layout(w), None, w.data_ptr()) for label, w in weights)
    refuse_overlap(tensors, (), TIED_WEIGHTS)
