"""Giving a Hugging Face language model a `forward` with the fused loss."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from torch import nn

from clopt.torch._fuse.call import EarlyCount, FusedCall
from clopt.torch._fuse.swapped import Swapped
from clopt.torch._fuse.trial import try_out

Model = TypeVar("Model", bound=nn.Module)

# accelerate wraps a model's `forward`, and keeps the earlier one under one of the other names.
_FORWARDS = "forward", "_old_forward", "_original_forward"


def fuse_loss(model: Model) -> Model:
    """Have a Hugging Face language model take its loss without holding all of its logits.

    That applies to a call with `labels`, in training mode or with `skip_logits=True`. Such a call
    returns None for `logits`. All other calls are as they were. Returns the same model.

    The model may scale, shift and cap its logits before their cross-entropy. One that does more
    raises ValueError, now or at the call that shows it. One with no output layer raises TypeError.
    """
    if (inner := language_model(model)) is None:
        raise TypeError(
            f"model is a {type(model).__name__}, and fuse_loss takes a Hugging Face language "
            "model; call linear_cross_entropy in its forward"
        )
    _wrap_forward(inner)
    inner._fuses_in_training = True
    return model


def fused_within(model: Any) -> Swapped:
    """A `with` block in which calls are as with `skip_logits=True`. Others stay as they were."""
    _wrap_forward(model)
    return Swapped([(model, "_skips_logits", True)])


def _wrap_forward(inner: Any) -> None:
    if any(getattr(vars(inner).get(name), "_fuses_loss", False) for name in _FORWARDS):
        return
    own = inner.forward
    # Liger's `forward` has a loss of its own, and calls the output layer only if told to.
    keywords = {"skip_logits": False} if "skip_logits" in inspect.signature(own).parameters else {}
    try_out(inner, keywords)
    # There is an earlier one if another library has wrapped or replaced a fused `forward`.
    earlier = vars(inner).get("_unfused_forwards", ())
    forward = _fusing(inspect.signature(type(inner).forward), len(earlier), keywords)
    if "_original_forward" in vars(inner):  # accelerate will unwrap its own through this.
        vars(forward)["__wrapped__"] = getattr(own, "__func__", own)
    inner._unfused_forwards, inner.forward = (*earlier, own), MethodType(forward, inner)
    inner._replicate_for_data_parallel = MethodType(_replicate_for_data_parallel, inner)
    vars(inner).setdefault("_fuses_in_training", False)
    vars(inner).setdefault("_skips_logits", None)  # the default of `skip_logits`


def language_model(model: object) -> Any:
    """The Hugging Face model with an output layer, which may be inside a wrapper, or else None."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        inner: Any = module
        if hasattr(type(inner), "loss_function") and inner.get_output_embeddings() is not None:
            return inner
    return None


def _belongs_to_trl(model: Any) -> bool:
    """TRL's trainers tag their model. They have a fused head of their own, or read the logits."""
    return "trl" in (getattr(model, "model_tags", None) or ())


def _fusing(signature: inspect.Signature, depth: int, asked: dict[str, Any]) -> Callable[..., Any]:
    """`depth` says which unfused `forward` to call, and `asked` has keywords for a fused call."""
    names = list(signature.parameters)[1:]
    place = names.index("labels") if "labels" in names else len(names)

    # It finds all else on `self`, so that a deep copy of the model has a forward of its own.
    def forward(self: Any, *arguments: Any, skip_logits: Any = None, **keywords: Any) -> Any:
        unfused = self._unfused_forwards[depth]
        labels = arguments[place] if place < len(arguments) else keywords.get("labels")
        skip_logits = self._skips_logits if skip_logits is None else skip_logits
        by_default = self._fuses_in_training and self.training and not _belongs_to_trl(self)
        if labels is None or not (by_default if skip_logits is None else skip_logits):
            return unfused(*arguments, **keywords, **asked)
        shifted = keywords.get("shift_labels")
        early = EarlyCount.of(labels if shifted is None else shifted)
        # A trainer leaves a NaN out of its averages, and would count a 0.
        call = FusedCall(self, early, empty_mean_is_nan=bool(skip_logits))
        return call.run(unfused, arguments, keywords | asked)

    vars(forward).update(__signature__=signature, _fuses_loss=True)  # Trainer reads the first.
    return forward


def _replicate_for_data_parallel(self: Any) -> Any:
    """`nn.DataParallel` copies a model's attributes, so its methods would run the original."""
    replica = type(self)._replicate_for_data_parallel(self)

    def rebound(method: Any) -> Any:
        is_own = isinstance(method, MethodType) and method.__self__ is self
        return MethodType(method.__func__, replica) if is_own else method

    vars(replica).update({name: rebound(value) for name, value in vars(replica).items()})
    replica._unfused_forwards = tuple(map(rebound, self._unfused_forwards))
    return replica
