"""Giving a Hugging Face causal language model a `forward` with the fused loss."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from clopt.torch._loss.call import EarlyCount, fused_call, fused_loss
from clopt.torch._loss.trial import try_out

Model = TypeVar("Model", bound=nn.Module)


def fuse_loss(model: Model) -> Model:
    """Have the model take its loss from `linear_cross_entropy`, when training with `labels`.

    Such a call returns no `logits`. All others are as they were. The model may scale and cap its
    logits; one that does more, or has another loss, is refused, now or at the call that shows it.
    """
    causal = _language_model(model)
    if not any(getattr(each, "_fuses_loss", False) for each in _forwards(causal)):
        try_out(causal)
        forward = _fusing(inspect.signature(type(causal).forward))
        if "_original_forward" in vars(causal):  # accelerate will unwrap its own through this.
            vars(forward)["__wrapped__"] = getattr(causal.forward, "__func__", causal.forward)
        causal._unfused_forward, causal.forward = causal.forward, MethodType(forward, causal)
    return model


def _language_model(model: nn.Module) -> Any:
    """Find the language model, which may be inside a wrapper such as peft's."""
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
        early = EarlyCount.of(labels, keywords.get("shift_labels"))
        return fused_call(self, self._unfused_forward, fused_loss, arguments, keywords, early)

    vars(forward).update(__signature__=signature, _fuses_loss=True)  # Trainer reads the first.
    return forward
