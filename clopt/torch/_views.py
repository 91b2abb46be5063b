"""The same memory as a torch tensor and as an array, without a copy."""

import operator
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from clopt._dtypes import C_TYPES, FLOATS, DType
from clopt._params.params import TIED_WEIGHTS
from clopt._tensors.layout import Layout, layout_of
from clopt._tensors.overlap import refuse_overlap
from clopt._tensors.tensor import Tensor

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in C_TYPES}
ALL_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
NUMPY_DTYPES = {TORCH_DTYPES[dtype]: dtype for dtype in FLOATS}


def facts(tensor: torch.Tensor) -> tuple[object, ...]:
    """A tensor's address, shape, strides and dtype, which `.data =` and the like can change."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def identical(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def same_forms(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that other tensors have these ones' forms. It may wrongly say no, but never yes."""
    # torch.compile's own check takes a quarter of the time that Python's would, but is private.
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


class Watch:
    """Tells quickly whether many tensors still have their `facts`. It may say no when they do."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))
        self._alike = same_forms(tensors)

    def unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        return addresses == self._addresses and self._alike(*tensors)


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor. Their module is slow to import, and some builds of torch lack it."""
    return hasattr(tensor, "device_mesh")


def own_part(tensor: Any) -> torch.Tensor:
    """This rank's part. Call it with autograd off."""
    return tensor.to_local() if is_distributed(tensor) else tensor  # type: ignore[no-any-return]


def local(tensor: Any) -> torch.Tensor:
    """This rank's part as the core sees it: with a complex number as a pair along a last axis."""
    part = own_part(tensor)
    is_complex = isinstance(part, torch.Tensor) and part.is_complex()
    has_view = is_complex and part.layout == torch.strided and not part.is_conj()
    return torch.view_as_real(part) if has_view else part


def values_of(grad: Any) -> torch.Tensor:
    """The numbers that a dense or a sparse gradient stores."""
    return grad._values() if grad.is_sparse else grad  # type: ignore[no-any-return]


def require_plain(label: str, tensor: torch.Tensor, if_sparse: str = "pass a dense one") -> None:
    if tensor.layout != torch.strided:
        raise TypeError(f"{label} is sparse ({tensor.layout}); {if_sparse}")
    if tensor.is_conj():
        raise TypeError(f"{label} is a conjugate view of another tensor; pass its resolve_conj()")
    if tensor.dtype not in NUMPY_DTYPES:
        raise TypeError(f"{label} has dtype {tensor.dtype}; convert it to a float, such as float32")


def require_memory(label: str, tensor: torch.Tensor) -> None:
    end = tensor.storage_offset() * tensor.element_size() + layout(tensor).high
    if tensor.numel() and not (tensor.data_ptr() and end <= tensor.untyped_storage().nbytes()):
        raise ValueError(
            f"{label} has no memory of its own: its storage was freed, or it is a subclass that "
            "wraps other tensors; pass a plain tensor"
        )


def layout(tensor: torch.Tensor) -> Layout:
    dtype = ALL_DTYPES[tensor.dtype]
    return layout_of(tensor.shape, tuple([s * dtype.itemsize for s in tensor.stride()]), dtype)


def host_array(form: Layout, address: int) -> NDArray[Any]:
    """An array over a CPU tensor's memory. It does not keep the tensor alive.

    torch's `.numpy()` will not do: it has no bfloat16, and stops the tensor from being resized.
    """
    if not form.size:
        return np.empty(form.shape, form.dtype)
    described = {"data": (address, False), "shape": (form.high,), "typestr": "|u1", "version": 3}
    memory = np.asarray(SimpleNamespace(__array_interface__=described))
    return np.ndarray(form.shape, form.dtype, memory, 0, form.strides)


def refuse_ties(weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Refuse weights that overlap. Their copies on the host would not, so look at the originals."""
    tensors = (Tensor(label, w, layout(w), None, w.data_ptr()) for label, w in weights)
    refuse_overlap(tensors, (), TIED_WEIGHTS)
