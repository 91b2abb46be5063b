"""Finding each step's gradients, which are new tensors, without making an object for each."""

from array import ArrayType
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from clopt._optim.sparse import WithRows, one_lookup
from clopt._tensors.layout import Layout
from clopt._tensors.overlap import Occupied
from clopt._tensors.tensor import Addresses
from clopt.torch import _views as views
from clopt.torch._release.stand_in import StandIn
from clopt.torch._sharding import tensors as sharding
from clopt.torch._sparse import TensorRows, rows_of, taken_apart

_MOST_SUBSETS = 512


def usable(label: str, param: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """This rank's part of a gradient, as memory that holds its values."""
    grad, device = sharding.own_gradient(label, param, grad), views.local(param).device
    grad = grad.read("step()") if isinstance(grad, StandIn) else grad
    if grad.is_complex():
        grad = views.local(grad.resolve_conj())
    views.require_plain(label, grad, "pass a dense one, or one in COO form")
    if grad.device != device:
        raise ValueError(f"{label} is on {grad.device} and its weight on {device}; move it there")
    if grad._is_zerotensor():  # Autograd makes these for flat functions, such as sgn.
        return torch.zeros(grad.shape, dtype=grad.dtype, device=device)
    views.require_memory(label, grad)
    return grad.resolve_neg()


class Gradients:
    """Finds the gradients of a list of weights.

    If all have the same shapes, strides and dtypes as last time, they are not checked one by one.
    """

    def __init__(
        self,
        params: Sequence[torch.Tensor],
        labels: Sequence[str],
        among: Sequence[int] | None = None,
    ) -> None:
        """With `among`, it looks only at the weights that have these indices."""
        self._params, self.labels = params, labels
        self.among = range(len(params)) if among is None else among
        self._subsets: dict[tuple[int, ...], Gradients] = {}
        # The rest describes the gradients that were last checked.
        self._alike: Callable[..., bool] | None = None
        self._indices: list[int] = []  # of the weights that had one
        self._with: list[torch.Tensor] = []
        self._without: list[torch.Tensor] = []
        self._sparse: list[int] = []  # the indices of those that had a sparse one
        self._layouts: tuple[Layout | None, ...] = ()
        # For those that are not empty: their places, their bytes, and the bits that misalign them.
        self._nonempty = np.empty(0, np.intp)
        self._sizes = self._masks = np.empty(0, np.uint64)
        self._good_addresses: object = None
        self._lowest_plausible = np.uint64(2**64 - 1)

    def of(self, some: Sequence[torch.Tensor]) -> "Gradients":
        """The same for only some of the weights, such as a bucket of gradient release."""
        if (key := tuple(map(id, some))) not in self._subsets:
            if len(self._subsets) == _MOST_SUBSETS:
                self._subsets.clear()
            wanted = set(key)
            among = [k for k, param in enumerate(self._params) if id(param) in wanted]
            self._subsets[key] = Gradients(self._params, self.labels, among)
        return self._subsets[key]

    def checked(self) -> dict[int, torch.Tensor]:
        """By index, the gradient of each weight that has a dense one."""
        return {
            index: usable(self.labels[index], self._params[index], grad)
            for index in self.among
            if (grad := self._params[index].grad) is not None and not grad.is_sparse
        }

    def sparse(self, on_host: bool, among: Sequence[int] | None = None) -> dict[int, TensorRows]:
        """By index, the gradient of each weight that has a sparse one."""
        return {
            index: rows_of(self.labels[index], self._params[index], grad, on_host)
            for index in (self.among if among is None else among)
            if (grad := self._params[index].grad) is not None and grad.is_sparse
        }

    def by_address(self, weights: Occupied, on_host: bool) -> tuple[Addresses | WithRows, object]:
        """The addresses, and the tensors that must live until the step has been enqueued."""
        dense, grads = self._dense_by_address(weights)
        if not (self._sparse and (sparse := self.sparse(on_host, self._sparse))):
            return dense, grads
        tensors, lookups = taken_apart(sparse)
        shapes = (shape for each in lookups.values() for shape in (each.row, ()))
        layouts = map(one_lookup, shapes, (views.ALL_DTYPES[tensor.dtype] for tensor in tensors))
        every = Addresses((*dense.layouts, *layouts), dense.addresses + _addresses(tensors))
        return WithRows(every, lookups), (grads, tensors)

    def _dense_by_address(self, weights: Occupied) -> tuple[Addresses, list[torch.Tensor]]:
        grads: list[Any] = [param.grad for param in self._with]
        alike = self._alike and self._alike(*grads)
        if not (
            alike and all(param.grad is None for param in self._without) and self._still_sparse()
        ):
            grads = self._remember(self.checked())
        if (found := _addresses(grads)) != self._good_addresses:
            starts = np.frombuffer(found, np.uint64)[self._nonempty]
            # A tensor whose storage was taken away has only its small offset for an address.
            if np.count_nonzero(starts < self._lowest_plausible):
                self.checked()
                self._lowest_plausible = starts.min() // np.uint64(2)
            # Kernels cannot load an unaligned gradient, and would overwrite one inside a weight.
            to_copy = np.logical_or(starts & self._masks, weights.touches(starts, self._sizes))
            if np.count_nonzero(to_copy):
                for k in self._nonempty[to_copy]:
                    grads[k] = grads[k].clone()
                found = _addresses(self._remember(dict(zip(self._indices, grads, strict=True))))
            self._good_addresses = found
        return Addresses(self._layouts, found), grads

    def _still_sparse(self) -> bool:
        return all(getattr(self._params[index].grad, "is_sparse", True) for index in self._sparse)

    def _remember(self, grads: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        self._alike = self._good_addresses = None
        layouts = {index: views.layout(grad) for index, grad in grads.items()}
        self._layouts = tuple(map(layouts.get, range(len(self._params))))
        self._with = [self._params[index] for index in grads]
        others = [index for index in self.among if index not in grads]
        self._without = [self._params[k] for k in others if self._params[k].grad is None]
        self._sparse = [k for k in others if self._params[k].grad is not None]
        self._indices, tensors = list(grads), list(grads.values())
        sized = {k: layout for k, layout in enumerate(layouts.values()) if layout.size}
        self._nonempty = np.array(list(sized), np.intp)
        self._sizes = np.array([layout.high for layout in sized.values()], np.uint64)
        self._masks = np.array([layout.dtype.itemsize - 1 for layout in sized.values()], np.uint64)
        self._alike = views.same_forms(tensors)
        return tensors


def _addresses(tensors: Sequence[torch.Tensor]) -> "ArrayType[int]":
    return ArrayType("Q", list(map(torch.Tensor.data_ptr, tensors)))
