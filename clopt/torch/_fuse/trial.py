"""Running a model's loss on a stand-in, so that most refusals come before any training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from clopt.torch import _views as views
from clopt.torch._fuse.call import FusedCall
from clopt.torch._fuse.layers import Layer
from clopt.torch._fuse.refusal import CannotFuseError, refuse
from clopt.torch._fuse.swapped import Swap, Swapped
from clopt.torch._sharding import tensors as sharding


def try_out(model: Any, keywords: dict[str, Any]) -> None:
    """Raise if the model's `forward` does something with its logits that cannot be fused.

    Its body and its output layer do not run: that may be slow or need a GPU, and some change
    themselves as they run. A model that needs more of them passes, since each call is checked too.
    """
    head = model.get_output_embeddings()
    weight = next((each for each in model.parameters() if each.is_floating_point()), None)
    if weight is None or weight.is_meta or views.is_distributed(weight):
        return
    if sharding.is_sharded(weight) or (shape := _shape_of(head)) is None:
        return
    body = _Features(weight.new_zeros(1, 8, shape[1]))
    tokens = torch.ones(1, 8, dtype=torch.int64, device=weight.device)
    swaps: list[Swap] = [(module, "training", False) for module in model.modules()]
    for module in model.modules():
        if hasattr(type(module), "config_class") and head not in module.modules():
            swaps.append((module, "forward", lambda *_, **__: body))
    call = _TrialCall(model, classes=shape[0])
    with torch.no_grad(), Swapped(swaps):
        try:
            call.run(
                model.forward, (), {model.main_input_name: tokens, "labels": tokens} | keywords
            )
        except CannotFuseError:
            raise
        except Exception:
            return
    if not call.has_logits:
        refuse("it does not call its output layer")


def _shape_of(head: Any) -> tuple[int, ...] | None:
    """The classes and the width, if they can be told. A quantized weight has another shape."""
    weight = getattr(head, "weight", None)
    if type(weight) is nn.Parameter and weight.ndim == 2 and weight.is_floating_point():
        return tuple(weight.shape)
    return (head.out_features, head.in_features) if hasattr(head, "out_features") else None


class _TrialCall(FusedCall):
    def __init__(self, model: Any, classes: int) -> None:
        super().__init__(model)
        self._classes = classes

    def _layer(self, module: nn.Module, forward: Callable[..., Any], x: Tensor) -> Layer:
        return _IdleLayer(self._classes, x.dtype)


class _IdleLayer:
    """It computes nothing. A kernel would open a device that may go unused."""

    def __init__(self, classes: int, dtype: torch.dtype) -> None:
        self.classes, self.dtype = classes, dtype

    def loss(self, x: Tensor, *_: object, **options: Any) -> Tensor:
        return x.new_zeros(len(x) if options["reduction"] == "none" else ())


class _Features:
    """Stands in for the output of a model's body, and holds only the last hidden state."""

    def __init__(self, features: Tensor) -> None:
        self.last_hidden_state = features

    def __getitem__(self, index: int | slice) -> object:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
