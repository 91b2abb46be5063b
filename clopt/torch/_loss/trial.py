"""Checking a model against its own loss, before it is fused."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._loss.call import NOT_PLAIN, Swap, Swapped, fused_call, stand_ins
from clopt.torch._loss.logits import refuse


def try_out(model: Any) -> None:
    """Compare the model's own loss with what the stand-in says that it is, on random features.

    Its body does not run: that may be slow or need a GPU, and some change themselves as they run.
    """
    layers = [layer for layer, _, _ in stand_ins(model)]
    if not layers:
        refuse(NOT_PLAIN)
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
    with torch.no_grad(), Swapped(swaps):
        try:
            own = model.forward(**keywords)[0]
        except Exception:  # It needs more of its body. Each call is checked all the same.
            return
        ours = fused_call(model, model.forward, _unfused_loss, (), keywords)[0]
    if not math.isclose(ours, own, rel_tol=1e-3 if weight.element_size() > 2 else 2e-2):
        refuse(f"on eight tokens it is {own:.6g}, and its output layer gives {ours:.6g}")


class _Features:
    """Stands in for the output of a model's body, and holds only the last hidden state."""

    def __init__(self, features: Tensor) -> None:
        self.last_hidden_state = features

    def __getitem__(self, index: int | slice) -> object:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _unfused_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    count: object,
    softcap: float | None,
    **options: Any,
) -> Tensor:
    """The loss in plain torch, for the trial. A kernel would open a device that may go unused."""
    logits = nn.functional.linear(x, weight, bias).float()
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return nn.functional.cross_entropy(logits, target, **options)
