"""The same memory as a torch tensor and as an array, without a copy."""

import ctypes
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from clopt._dtypes import C_TYPES, FLOATS, DType
from clopt._optim.adapter import TIED_WEIGHTS
from clopt._tensors.layout import Layout, layout_of
from clopt._tensors.overlap import refuse_overlap
from clopt._tensors.tensor import Tensor

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in C_TYPES}
_ALL_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
NUMPY_DTYPES = {TORCH_DTYPES[dtype]: dtype for dtype in FLOATS}

_ADDRESS_SPACE = memoryview((ctypes.c_char * (2**63 - 1)).from_address(1))


def facts(tensor: torch.Tensor) -> object:
    """What `.data =`, `share_memory_()` and the like change, in a tensor that stays the same."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def never(*_: object) -> bool:
    return False


def same_forms(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that others differ from these in nothing but address. It may say no when they do."""
    # torch.compile's own check takes a quarter of the time that Python's would, but is private.
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        guards = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError):
        return never
    return guards.check  # type: ignore[no-any-return]


class Watch:
    """Whether the facts of many tensors are as they were. It may say no when they are."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))
        self._alike = same_forms(tensors)

    def unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        return addresses == self._addresses and self._alike(*tensors)


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor. Their module is slow to import, and some builds of torch lack it."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """This rank's part. Call it with autograd off."""
    return tensor.to_local() if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def require_plain(label: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided:
        raise TypeError(
            f"{label} is sparse, which clopt does not step; create its layer with sparse=False"
        )
    if tensor.dtype not in NUMPY_DTYPES:
        remedy = "train its torch.view_as_real" if tensor.is_complex() else "convert it to float32"
        raise TypeError(f"{label} has dtype {tensor.dtype}, which clopt does not step; {remedy}")


def require_memory(label: str, tensor: torch.Tensor) -> None:
    end = tensor.storage_offset() * tensor.element_size() + layout(tensor).high
    if tensor.numel() and not (tensor.data_ptr() and end <= tensor.untyped_storage().nbytes()):
        raise ValueError(
            f"{label} has no memory of its own: its storage was freed, or it is a subclass that "
            "wraps other tensors; pass a plain tensor"
        )


def layout(tensor: torch.Tensor) -> Layout:
    dtype = _ALL_DTYPES[tensor.dtype]
    return layout_of(tensor.shape, tuple([s * dtype.itemsize for s in tensor.stride()]), dtype)


def host_array(form: Layout, address: int) -> NDArray[Any]:
    """It does not keep the tensor alive. `.numpy()` has no bfloat16, and forbids resizing."""
    if not form.size:
        return np.empty(form.shape, form.dtype)
    return np.ndarray(form.shape, form.dtype, _ADDRESS_SPACE, address - 1, form.strides)


def refuse_ties(weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Weights that overlap must be found where they are: staging would part them."""
    tensors = (Tensor(label, w, layout(w), None, w.data_ptr()) for label, w in weights)
    refuse_overlap(tensors, (), TIED_WEIGHTS)
