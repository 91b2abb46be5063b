"""A stand-in for a model's logits. It notes what is done to them, until it meets cross-entropy."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from clopt.torch._fuse.layers import Finish, Layer
from clopt.torch._fuse.refusal import CannotFuseError, refuse

# It takes the stand-in, the targets, and the keywords of `cross_entropy`.
TakeLoss = Callable[["Logits", Tensor, dict[str, Any]], Tensor]

_MORE = "it does more with its logits than scale, shift and cap them ({})"


class UnknownAttributeError(CannotFuseError, AttributeError):
    """It is an AttributeError too, so that `hasattr` on the stand-in returns False."""


class Logits:
    """The result of a layer for the input `x`, with a `finish` applied to it.

    Rows can be picked and reshaped, since the same can be done to `x`. It is no tensor, so that any
    other use fails. Comparing losses instead would miss a change that moves only large logits, or
    that is switched on later.
    """

    def __init__(self, layer: Layer, x: Tensor, finish: Finish, take_loss: TakeLoss) -> None:
        self.layer, self.x, self.finish, self._take_loss = layer, x, finish, take_loss
        self.device, self.dtype, self.ndim = x.device, layer.dtype, x.ndim
        self.shape = torch.Size((*x.shape[:-1], layer.classes))

    def _finished(self, finish: Finish) -> "Logits":
        return Logits(self.layer, self.x, finish, self._take_loss)

    def _with_rows(self, x: Tensor) -> "Logits":
        return Logits(self.layer, x, self.finish, self._take_loss)

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def dim(self) -> int:
        return self.ndim

    def reshape(self, *shape: Any) -> "Logits":
        *rows, classes = shape[0] if isinstance(shape[0], tuple | list) else shape
        has_every_row = math.prod(rows) == math.prod(self.shape[:-1])
        if classes != self.shape[-1] and not (classes == -1 and has_every_row):
            refuse(_MORE.format("reshaping the classes"))
        return self._with_rows(self.x.reshape(*rows, self.x.shape[-1]))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Logits":
        if end_dim in (-1, self.ndim - 1):
            refuse(_MORE.format("reshaping the classes"))
        return self._with_rows(self.x.flatten(start_dim, end_dim))

    def __getitem__(self, index: Any) -> "Logits":
        parts = index if isinstance(index, tuple) else (index,)
        takes_all = isinstance(parts[-1], slice) and parts[-1] == slice(None)
        if not takes_all and sum(_axes_of(part, self.ndim) for part in parts) >= self.ndim:
            refuse(_MORE.format("picking classes"))
        return self._with_rows(self.x[index])

    def to(self, *_: object, **__: object) -> "Logits":
        """The loss is taken where the layer is, and in at least float32."""
        return self

    def __mul__(self, factor: object) -> "Logits":
        if not isinstance(factor, int | float):
            refuse(_MORE.format("a product with a tensor"))
        bias, inner, outer = self.finish
        return self._finished(Finish(bias, inner, outer * factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Logits":
        return self.__mul__(1 / divisor)

    def __add__(self, other: object) -> "Logits":
        bias, inner, outer = self.finish
        if not (isinstance(other, Tensor) and 0 < other.ndim <= self.ndim):
            refuse(_MORE.format("adding other than a bias"))
        if inner is not None or not outer or not other.numel() == other.shape[-1] == self.shape[-1]:
            refuse(_MORE.format("adding other than a bias"))
        added = other.flatten() / outer
        return self._finished(Finish(added if bias is None else bias + added, None, outer))

    def tanh(self) -> "Logits":
        bias, inner, outer = self.finish
        if inner is not None:
            refuse(_MORE.format("tanh twice"))
        return self._finished(Finish(bias, outer, 1.0))

    def _cross_entropy(
        self, target: Tensor, size_average: object = None, reduce: object = None, **options: Any
    ) -> Tensor:
        is_plain = options.pop("weight", None) is size_average is reduce is None
        if not is_plain or self.ndim != 2 or target.is_floating_point():
            refuse("its cross-entropy has class weights or soft targets, or is not over rows")
        return self._take_loss(self, target, options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is nn.functional.cross_entropy and isinstance(arguments[0], Logits):
            return arguments[0]._cross_entropy(*arguments[1:], **(options or {}))
        if function is not torch.tanh or options:
            refuse(_MORE.format(function.__name__))
        return arguments[0].tanh()

    def __getattr__(self, name: str) -> NoReturn:
        raise UnknownAttributeError(_MORE.format(name))

    def _refuse(self, *_: object) -> NoReturn:
        refuse(_MORE.format("arithmetic or assignment"))

    float = contiguous = to
    __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = __matmul__ = __setitem__ = _refuse


def _axes_of(part: object, ndim: int) -> int:
    """How many axes one part of an index may cover."""
    if part is None:
        return 0
    if isinstance(part, int | slice):
        return 1
    if isinstance(part, Tensor):
        return part.ndim if part.dtype in (torch.bool, torch.uint8) else 1
    return ndim
