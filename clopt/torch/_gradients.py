"""Finding each step's gradients, which are new tensors, without making an object for each."""

from array import ArrayType
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from clopt._lru import LRU
from clopt._tensors.layout import Layout
from clopt._tensors.tensor import Addresses
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._release.stand_in import StandIn

AmongWeights: TypeAlias = Callable[[NDArray[np.uint64], NDArray[np.uint64]], NDArray[np.bool_]]

_MOST_SUBSETS = 512


def usable(label: str, param: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """This rank's part of a gradient, as memory that holds its values."""
    grad = grad.read("step()") if isinstance(grad, StandIn) else grad
    views.require_plain(label, grad)
    sharding.require_reduced(label, param, grad)
    grad, device = sharding.arrived(views.local(grad)), views.local(param).device
    if grad.device != device:
        raise ValueError(f"{label} is on {grad.device} and its weight on {device}; move it there")
    if grad._is_zerotensor():  # Autograd makes these for flat functions, such as sgn.
        return torch.zeros(grad.shape, dtype=grad.dtype, device=device)
    views.require_memory(label, grad)
    return grad.resolve_neg()


class Gradients:
    """For one list of weights. Gradients that look as the last did are not checked one by one."""

    def __init__(
        self,
        params: Sequence[torch.Tensor],
        labels: Sequence[str],
        among: Sequence[int] | None = None,
    ) -> None:
        """It looks at those `among` them, or else at all."""
        self._params, self.labels = params, labels
        self._among = range(len(params)) if among is None else among
        self._subsets: LRU[Gradients] = LRU(_MOST_SUBSETS)
        self._indices: list[int] = []  # of the weights that have one
        self._with: list[torch.Tensor] = []
        self._without: list[torch.Tensor] = []
        self._alike: Callable[..., bool] = views.never
        self._layouts: tuple[Layout | None, ...] = ()
        # Of those that are not empty: their places, their bytes, and the low bits of an element.
        self._filled = np.empty(0, np.intp)
        self._sizes = self._masks = np.empty(0, np.uint64)
        self._cleared: object = None  # the addresses that were last found good
        self._floor = np.uint64(2**64 - 1)  # well below all that were

    def of(self, some: Sequence[torch.Tensor]) -> "Gradients":
        def make() -> Gradients:
            wanted = set(key)
            among = [k for k, param in enumerate(self._params) if id(param) in wanted]
            return Gradients(self._params, self.labels, among)

        return self._subsets.get(key := tuple(map(id, some)), make)

    def checked(self) -> dict[int, torch.Tensor]:
        return {
            index: usable(self.labels[index], self._params[index], grad)
            for index in self._among
            if (grad := self._params[index].grad) is not None
        }

    def by_address(self, among_weights: AmongWeights) -> tuple[Addresses, list[torch.Tensor]]:
        """The addresses, and the tensors that must live until the step has been enqueued."""
        grads: list[Any] = [param.grad for param in self._with]
        if not (self._alike(*grads) and all(param.grad is None for param in self._without)):
            grads = self._learn(self.checked())
        if (found := _addresses(grads)) != self._cleared:
            starts = np.frombuffer(found, np.uint64)[self._filled]
            # A tensor whose storage was taken away has its offset for an address.
            if np.count_nonzero(starts < self._floor):
                self.checked()
                self._floor = starts.min() // np.uint64(2)
            # Kernels cannot load the unaligned, and would write the others as they read them.
            odd = np.logical_or(starts & self._masks, among_weights(starts, self._sizes))
            if np.count_nonzero(odd):
                for k in self._filled[odd]:
                    grads[k] = grads[k].clone()
                found = _addresses(self._learn(dict(zip(self._indices, grads, strict=True))))
            self._cleared = found
        return Addresses(self._layouts, found), grads

    def _learn(self, grads: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        self._alike, self._cleared = views.never, None
        layouts = {index: views.layout(grad) for index, grad in grads.items()}
        self._layouts = tuple(map(layouts.get, range(len(self._params))))
        self._with = [self._params[index] for index in grads]
        self._without = [self._params[index] for index in self._among if index not in grads]
        self._indices, tensors = list(grads), list(grads.values())
        filled = {k: layout for k, layout in enumerate(layouts.values()) if layout.size}
        self._filled = np.array(list(filled), np.intp)
        self._sizes = np.array([layout.high for layout in filled.values()], np.uint64)
        self._masks = np.array([layout.dtype.itemsize - 1 for layout in filled.values()], np.uint64)
        self._alike = views.same_forms(tensors)
        return tensors


def _addresses(tensors: Sequence[torch.Tensor]) -> "ArrayType[int]":
    return ArrayType("Q", list(map(torch.Tensor.data_ptr, tensors)))
