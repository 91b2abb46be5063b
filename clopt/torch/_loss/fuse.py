"""Giving a Hugging Face causal language model the fused loss.

The model's own `forward` still runs, so that all it adds to its loss stays. For that call, its
output layer returns a stand-in, and its loss function is one that takes the stand-in.
"""

import inspect
import math
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._loss.functions import linear_cross_entropy
from clopt.torch._loss.logits import Logits, refuse

Model = TypeVar("Model", bound=nn.Module)

Swap = tuple[nn.Module, str, object]

_ABSENT = object()
_NOT_PLAIN = "its logits do not come from a plain torch.nn.Linear"


def fuse_loss(model: Model) -> Model:
    """Have the model take its loss from `linear_cross_entropy`, when training with `labels`.

    Such a call returns no `logits`. All others are as they were. The model may scale and cap its
    logits; one that does more, or has another loss, is refused, now or at the call that shows it.
    """
    causal = _language_model(model)
    if not any(getattr(each, "_fuses_loss", False) for each in _forwards(causal)):
        _try_out(causal)
        forward = _fusing(inspect.signature(type(causal).forward))
        if "_original_forward" in vars(causal):  # accelerate will unwrap its own through this.
            vars(forward)["__wrapped__"] = getattr(causal.forward, "__func__", causal.forward)
        causal._unfused_forward, causal.forward = causal.forward, MethodType(forward, causal)
    return model


def _language_model(model: nn.Module) -> Any:
    """It may be inside a wrapper, such as peft's, that calls its `forward` without its hooks."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        inner: Any = module
        if hasattr(type(inner), "loss_function") and inner.get_output_embeddings() is not None:
            return inner
    raise TypeError(
        f"model is a {type(model).__name__}, and fuse_loss takes a Hugging Face causal language "
        "model; call linear_cross_entropy in its forward"
    )


def _forwards(model: Any) -> list[object]:
    """accelerate wraps a model's `forward`, and keeps the earlier one under these names."""
    return [vars(model).get(name) for name in ("forward", "_old_forward", "_original_forward")]


def _fusing(signature: inspect.Signature) -> Callable[..., Any]:
    names = list(signature.parameters)[1:]
    place = names.index("labels") if "labels" in names else len(names)

    # It finds all else on `self`, so that a deep copy of the model has a forward of its own.
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        labels = arguments[place] if place < len(arguments) else keywords.get("labels")
        if labels is None or not self.training:
            return self._unfused_forward(*arguments, **keywords)
        return _call(self, self._unfused_forward, linear_cross_entropy, arguments, keywords)

    vars(forward).update(__signature__=signature, _fuses_loss=True)  # Trainer reads the first.
    return forward


class _Swapped:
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


def _call(
    model: Any,
    forward: Callable[..., Any],
    loss: Callable[..., Tensor],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    taken: list[Tensor] = []

    def loss_function(*arguments: Any, **keywords: Any) -> Tensor:
        taken.append(_causal_loss(loss, *arguments, **keywords))
        return taken[-1]

    with _Swapped([(model, "_loss_function", loss_function), *_stand_ins(model)]):
        output = forward(*arguments, **keywords)
    if not taken:
        refuse("it does not take it from its loss_function")
    if isinstance(output, dict):
        for key in [key for key, value in output.items() if isinstance(value, Logits)]:
            output[key] = None  # The others keep their places.
    if isinstance(output, tuple):
        return tuple(None if isinstance(each, Logits) else each for each in output)
    return output


def _stand_ins(model: Any) -> list[Swap]:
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
    logits: object,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    """Each position predicts the next label."""
    if not isinstance(logits, Logits):
        refuse(_NOT_PLAIN)
    (x, weight, bias, autocast), softcap = logits.folded()
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    x, target = x.flatten(0, -2), shift_labels.to(x.device).flatten()
    options = {"linear_bias": bias, "ignore_index": ignore_index, "softcap": softcap}
    count = num_items_in_batch
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        total = loss(x, weight, target, reduction="mean" if count is None else "sum", **options)
    if count is None:
        return total
    return total / (count.to(x.device) if isinstance(count, Tensor) else count)


def _try_out(model: Any) -> None:
    """Compare the model's own loss with what the stand-in says that it is, on random features.

    Its body does not run: that may be slow or need a GPU, and some change themselves as they run.
    """
    layers = [layer for layer, _, _ in _stand_ins(model)]
    if not layers:
        refuse(_NOT_PLAIN)
    weight: Any = layers[0].weight
    if weight.is_meta or views.is_distributed(weight) or sharding.is_sharded(weight):
        return
    random = torch.Generator().manual_seed(0)
    features = torch.randn(1, 8, weight.shape[1], generator=random, device="cpu").to(weight)
    tokens = torch.arange(1, 9, device=weight.device)[None] % len(weight)
    keywords = {"input_ids": tokens, "labels": tokens}
    _, *inner = modules = list(model.modules())
    swaps: list[Swap] = [(module, "training", False) for module in modules]
    body = _Features(features)
    swaps += [
        (m, "forward", lambda *_, **__: body) for m in inner if hasattr(type(m), "config_class")
    ]
    with torch.no_grad(), _Swapped(swaps):
        try:
            own = model.forward(**keywords)[0]
        except Exception:  # It needs more of its body. Each call is checked all the same.
            return
        ours = _call(model, model.forward, _spelt_out, (), keywords)[0]
    if not math.isclose(ours, own, rel_tol=1e-3 if weight.element_size() > 2 else 2e-2):
        refuse(f"on eight tokens it is {own:.6g}, and its output layer gives {ours:.6g}")


class _Features:
    """What a body returns, with nothing else in it."""

    def __init__(self, features: Tensor) -> None:
        self.last_hidden_state = features

    def __getitem__(self, index: int | slice) -> object:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _spelt_out(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    softcap: float | None,
    **options: Any,
) -> Tensor:
    """For that comparison only. Our kernels would open a device where the model may not stay."""
    logits = nn.functional.linear(x, weight, linear_bias).float()
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return nn.functional.cross_entropy(logits, target, **options)
