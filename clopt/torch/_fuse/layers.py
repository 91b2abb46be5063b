"""The two ways to take a loss from an output layer without holding all of its logits."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clopt.torch._backends import table
from clopt.torch._fuse.refusal import refuse
from clopt.torch._fuse.swapped import Swap, Swapped
from clopt.torch._loss import chunks
from clopt.torch._loss.counting import Count, Rows, can_count
from clopt.torch._loss.functions import autocast_dtype, cross_entropy, over_layer
from clopt.torch._loss.kernels import Settings


class Finish(NamedTuple):
    """What a model does to a layer's result y.

    The logits are `outer * (y + bias)`, or with an `inner`, `outer * tanh(inner * (y + bias))`.
    """

    bias: Tensor | None = None
    inner: float | None = None
    outer: float = 1.0

    def scale_and_softcap(self) -> tuple[float | None, float | None]:
        """The same, as a factor and then a softcap. Either is None if it would change nothing."""
        scale = self.outer if self.inner is None else self.outer * self.inner
        softcap = None if self.inner is None else abs(self.outer)
        return scale if abs(scale - 1) > 1e-12 else None, softcap


class Layer(Protocol):
    """An output layer, as it was when the model called it."""

    classes: int
    dtype: torch.dtype  # of its result

    def loss(
        self, x: Tensor, finish: Finish, target: Tensor, count: Count | None, **options: Any
    ) -> Tensor:
        """The cross-entropy of these rows. `count` is an upper bound on those that count."""


def is_plain(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether this `forward` is an ordinary product. A quantized weight is a subclass of Tensor."""
    is_linear = getattr(forward, "__func__", None) is nn.Linear.forward
    return is_linear and type(module.weight) in (nn.Parameter, Tensor)


class PlainLayer:
    """A `torch.nn.Linear`, whose products clopt can make itself."""

    def __init__(self, module: Any, x: Tensor) -> None:
        self._weight, self._bias, self._autocast = module.weight, module.bias, autocast_dtype(x)
        self.classes, self.dtype = module.weight.shape[0], self._autocast or x.dtype

    def loss(
        self, x: Tensor, finish: Finish, target: Tensor, count: Count | None, **options: Any
    ) -> Tensor:
        (scale, softcap), bias = finish.scale_and_softcap(), self._bias
        if finish.bias is not None:
            bias = (finish.bias if bias is None else bias + finish.bias).to(self._weight)
        if scale is not None:
            x, bias = x * scale, None if bias is None else bias * scale
        settings = Settings("cross_entropy", x.dtype, softcap=softcap, **options)
        with _autocast(x, self._autocast):
            return over_layer(settings, x, self._weight, bias, target, count=count)[0]


class OtherLayer:
    """A layer of any kind. It is called for each chunk of rows, and again in the backward pass."""

    # Autograd sums the chunks' gradients in each weight's own dtype, so more would lose precision.
    _MOST_CHUNKS = 8
    # For each logit. An adapter holds a few copies of the logits, in float32.
    _BYTES = 16

    # For each layer that has passed the check, whether it was in training mode.
    _checked: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()

    def __init__(self, module: nn.Module, forward: Callable[[Tensor], Any], x: Tensor) -> None:
        self._forward, self._autocast = forward, autocast_dtype(x)
        with torch.no_grad():
            if not torch.compiler.is_compiling() and self._checked.get(module) != module.training:
                self._require_independent_rows(module, x)
                self._checked[module] = module.training
            sample = self._call(x.new_zeros(1, x.shape[-1]))
        self.classes, self.dtype = sample.shape[-1], sample.dtype

    def _call(self, x: Tensor) -> Any:
        with _autocast(x, self._autocast):
            return self._forward(x)

    def _require_independent_rows(self, module: nn.Module, x: Tensor) -> None:
        """Compare a few rows in the model's own shape with the same rows in chunks."""
        shape = (*(2 for _ in x.shape[:-2]), 5, x.shape[-1])
        sample = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
        dropouts = [each for each in module.modules() if isinstance(each, nn.Dropout)]
        swaps: list[Swap] = [(each, "training", False) for each in dropouts]
        versions = [each._version for each in module.buffers()]
        with Swapped(swaps):
            whole = self._call(sample)
            if not isinstance(whole, Tensor) or whole.shape[:-1] != shape[:-1]:
                refuse("its output layer does not return a row of logits for each row")
            if versions != [each._version for each in module.buffers()]:
                refuse("its output layer changes its buffers at each call")
            try:
                parts = torch.cat([self._call(part) for part in sample.flatten(0, -2).split(3)])
            except (RuntimeError, ValueError, IndexError) as error:
                refuse(f"its output layer cannot take a chunk of rows ({error})")
        tolerance = 2e-3 if whole.element_size() > 2 else 3e-2
        whole, parts = whole.float().flatten(), parts.float().flatten()
        if whole.shape != parts.shape or (whole - parts).norm() > tolerance * whole.norm():
            refuse("its output layer gives other logits for a chunk of rows than for the batch")

    def loss(
        self, x: Tensor, finish: Finish, target: Tensor, count: Count | None, **options: Any
    ) -> Tensor:
        reduction, ignore_index = options.pop("reduction"), options["ignore_index"]
        scale, options["softcap"] = finish.scale_and_softcap()

        def losses_of(x: Tensor, target: Tensor) -> Tensor:
            logits = self._call(x)
            logits = logits if finish.bias is None else logits + finish.bias
            logits = logits if scale is None else logits * scale
            return cross_entropy(logits, target, reduction="none", **options)

        if reduction != "none":
            x, target = _rows_that_count(x, target, ignore_index, count)
        tuning = chunks.HOST if table.on_host(x.device) else chunks.CARD
        least = tuning.least // (self._BYTES * self.classes)
        height = max(math.ceil(len(x) / self._MOST_CHUNKS), least, 1)
        pairs = zip(x.split(height), target.split(height), strict=True)
        losses = torch.cat([checkpoint(losses_of, *pair, use_reentrant=False) for pair in pairs])
        if reduction == "mean":
            return losses.sum().div((target != ignore_index).sum().clamp(min=1))
        return losses.sum() if reduction == "sum" else losses


def _rows_that_count(
    x: Tensor, target: Tensor, ignore_index: int, count: Count | None
) -> tuple[Tensor, Tensor]:
    """At least one row is kept, so that each weight gets a gradient, as DDP requires."""
    if torch.compiler.is_compiling() or not can_count(target):
        return x, target
    rows = Rows(target, ignore_index, count or Count(target, ignore_index))
    index = rows.index(slice(max(rows.taken(1), 1)))
    return x[index], target[index]


def _autocast(x: Tensor, dtype: torch.dtype | None) -> torch.autocast:
    """Its cache would keep a weight that was converted under `no_grad`, and so lose a gradient."""
    return torch.autocast(x.device.type, dtype, enabled=dtype is not None, cache_enabled=False)
