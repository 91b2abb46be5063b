"""A stand-in for a model's logits, which notes what is done to them and computes nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from clopt.torch._loss.functions import autocast_dtype

_REFUSAL = "fuse_loss cannot match this model's loss: {}; train it without"
_MORE = "it does more with its logits than scale and cap them ({})"


class UnsupportedUseError(ValueError, AttributeError):
    """It is an AttributeError too, so that `hasattr` on the stand-in returns False."""


def refuse(reason: str) -> NoReturn:
    raise ValueError(_REFUSAL.format(reason))


class Head(NamedTuple):
    """The arguments of a linear layer."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    autocast: torch.dtype | None  # as it was when the layer was called


class Logits:
    """`outer * linear(...)`, or with an `inner` factor, `outer * tanh(inner * linear(...))`.

    It is no tensor, so that any other use fails. Comparing losses would miss a change that moves
    only large logits, or that is switched on later.
    """

    def __init__(self, head: Head, outer: float = 1.0, inner: float | None = None) -> None:
        self.head, self._outer, self._inner = head, outer, inner
        self.device = head.input.device

    @staticmethod
    def maker(layer: nn.Linear) -> Callable[[Tensor], "Logits"]:
        """A `forward` for the layer. For each new `partial`, torch.compile would compile again."""

        def forward(input: Tensor) -> Logits:
            if not isinstance(input, Tensor):
                refuse("its output layer has an adapter, or is several layers")
            return Logits(Head(input, layer.weight, layer.bias, autocast_dtype(input)))

        return forward

    def folded(self) -> tuple[Head, float | None]:
        """The same logits as a layer with nothing after it but a softcap."""
        softcap = None if self._inner is None else abs(self._outer)
        scale = self._outer if self._inner is None else self._outer * self._inner
        x, weight, bias, autocast = self.head
        if abs(scale - 1) > 1e-12:
            x, bias = x * scale, None if bias is None else bias * scale
        return Head(x, weight, bias, autocast), softcap

    def __mul__(self, factor: object) -> "Logits":
        if not isinstance(factor, int | float):
            refuse(_MORE.format("a product with a tensor"))
        return Logits(self.head, self._outer * factor, self._inner)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Logits":
        return self.__mul__(1 / divisor)

    def tanh(self) -> "Logits":
        if self._inner is not None:
            refuse(_MORE.format("tanh twice"))
        return Logits(self.head, 1.0, self._outer)

    def contiguous(self) -> "Logits":
        return self

    def _refuse(self, *_: object) -> NoReturn:
        refuse(_MORE.format("arithmetic or indexing"))

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedUseError(_REFUSAL.format(_MORE.format(name)))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: Any = (), options: object = None
    ) -> "Logits":
        if function is torch.tanh and not options:
            return arguments[0].tanh()  # type: ignore[no-any-return]
        refuse(_MORE.format(function.__name__))

    float = contiguous  # The kernel widens them.
    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __pow__ = __getitem__ = __setitem__ = (
        _refuse
    )
