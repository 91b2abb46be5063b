"""One call of a Hugging Face model whose loss is fused.

The model's own `forward` still runs, so that all it adds to its loss stays. For that call, its
output layer returns a stand-in, and its loss function is one that takes the stand-in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clopt.torch._loss.counting import Count, can_count
from clopt.torch._loss.functions import over_layer
from clopt.torch._loss.kernels import Settings
from clopt.torch._loss.logits import Logits, refuse

Swap = tuple[nn.Module, str, object]

_ABSENT = object()
_IGNORED = -100
NOT_PLAIN = "its logits do not come from a plain torch.nn.Linear"


class Swapped:
    """Inside `with`, each module has this attribute."""

    def __init__(self, swaps: list[Swap]) -> None:
        self._swaps = swaps
        self._before = [vars(owner).get(name, _ABSENT) for owner, name, _ in swaps]

    def __enter__(self) -> None:
        for owner, name, value in self._swaps:
            vars(owner)[name] = value

    def __exit__(self, *_: object) -> None:
        for (owner, name, _new), value in zip(self._swaps, self._before, strict=True):
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


class EarlyCount(NamedTuple):
    """The rows that count, from before the model ran, so that the loss need not wait for them."""

    labels: Tensor
    version: int
    are_shifted: bool
    rows: Count

    @classmethod
    def of(cls, labels: object, shift_labels: object) -> "EarlyCount | None":
        given = labels if shift_labels is None else shift_labels
        if torch.compiler.is_compiling() or not (type(given) is Tensor and given.ndim):
            return None
        if given.is_inference() or not can_count(given):  # The former has no version.
            return None
        count = Count(given[..., 1:] if shift_labels is None else given, _IGNORED)
        return cls(given, given._version, shift_labels is not None, count)

    def holds_for(self, labels: Tensor, are_shifted: bool, ignore_index: int) -> bool:
        """A model may have changed its labels. Too low a count would drop rows."""
        same = labels is self.labels and labels._version == self.version
        return same and (are_shifted, ignore_index) == (self.are_shifted, _IGNORED)


def fused_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    count: Count | None,
    **options: Any,
) -> Tensor:
    settings = Settings("cross_entropy", x.dtype, **options)
    return over_layer(settings, x, weight, bias, target, count=count)[0]


def fused_call(
    model: Any,
    forward: Callable[..., Any],
    loss: Callable[..., Tensor],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    early: EarlyCount | None = None,
) -> Any:
    taken: list[Tensor] = []

    def loss_function(*arguments: Any, **keywords: Any) -> Tensor:
        taken.append(_causal_loss(loss, early, *arguments, **keywords))
        return taken[-1]

    with Swapped([(model, "_loss_function", loss_function), *stand_ins(model)]):
        output = forward(*arguments, **keywords)
    if not taken:
        refuse("it does not take it from its loss_function")
    if isinstance(output, dict):
        for key in [key for key, value in output.items() if isinstance(value, Logits)]:
            output[key] = None  # The others keep their places.
    if isinstance(output, tuple):
        return tuple(None if isinstance(each, Logits) else each for each in output)
    return output


def stand_ins(model: Any) -> list[Swap]:
    """What takes the place of each plain linear layer in the head. peft's copy of it has two."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    if model.loss_function is not ForCausalLMLoss:
        refuse("its loss_function is not the one for causal language models")
    swaps: list[Swap] = []
    for layer in model.get_output_embeddings().modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            refuse("its output layer has a backward hook, which would not run")
        name = "_old_forward" if "_old_forward" in vars(layer) else "forward"  # by a device map
        if isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward:
            own = vars(layer).get(name)
            if own is None or getattr(own, "__func__", None) is nn.Linear.forward:
                swaps.append((layer, name, Logits.maker(layer)))
    return swaps


def _causal_loss(
    loss: Callable[..., Tensor],
    early: EarlyCount | None,
    logits: object,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = _IGNORED,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    """Hugging Face's causal loss, in which each position predicts the next label, but fused."""
    if not isinstance(logits, Logits):
        refuse(NOT_PLAIN)
    (x, weight, bias, autocast), softcap = logits.folded()
    given = labels if shift_labels is None else shift_labels
    holds = early and early.holds_for(given, shift_labels is not None, ignore_index)
    counted = early.rows if early and holds else None
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    x, target = x.flatten(0, -2), shift_labels.to(x.device).flatten()
    options = {"ignore_index": ignore_index, "softcap": softcap}
    count = num_items_in_batch
    reduction = "mean" if count is None else "sum"
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        total = loss(x, weight, bias, target, counted, reduction=reduction, **options)
    if count is None:
        return total
    return total / (count.to(x.device) if isinstance(count, Tensor) else count)
