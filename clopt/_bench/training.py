"""Whole iterations in torch, with clopt and with its peers."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import clopt.torch
from clopt._bench import models
from clopt._bench.contest import Builders
from clopt._bench.output_layer import LinearLoss, fused_peers, ignoring, unfused
from clopt._bench.peers import Run, has_liger
from clopt._bench.workloads import ALL_BFLOAT16, Iteration


def contenders(device: torch.device, workload: Iteration) -> Builders:
    """How to build each contender. There are none if the model needs a missing library."""
    if workload.model.family != "gpt2" and not find_spec("transformers"):
        return {}
    if workload.model.ligers_layers and not has_liger(device):
        return {}
    build = partial(_iteration, device, workload)
    limit = None if workload.releases else 1.0
    ours = partial(clopt.torch.AdamW, max_grad_norm=limit, **workload.options)
    found = {"clopt": partial(build, ours, clopt.torch.linear_cross_entropy)}
    if workload.options.get("offload"):
        kinds: dict[str, Any] = {
            "state on the card": partial(ours, offload=False),
            "no optimizer": _NoOptimizer,
        }
        if device.type == "cuda" and find_spec("torchao"):
            kinds["torchao"] = _torchao
        head = clopt.torch.linear_cross_entropy
        return found | {name: partial(build, kind, head) for name, kind in kinds.items()}
    peer, fused = "torch fused", partial(torch.optim.AdamW, fused=True)
    if workload.releases:  # torch's own has the same weights, and state in their dtype.
        found[peer] = partial(build, fused, unfused)
    theirs: Any
    if workload.dtype == "float32" or workload.options == ALL_BFLOAT16:
        theirs = fused
    elif device.type == "cuda" and find_spec("flashoptim"):
        from flashoptim import FlashAdamW

        peer, theirs = "FlashOptim", FlashAdamW
    else:
        return found
    found[peer] = partial(build, theirs, unfused)
    for name, loss in () if workload.compiled else fused_peers(device).items():
        found[f"{peer} with {name}"] = partial(build, theirs, loss)
    return found


class _NoOptimizer:
    """It frees each gradient as it arrives. That is the ceiling for gradient release."""

    def __init__(self, params: list[Tensor], lr: float) -> None:
        for param in params:
            param.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))

    def step(self) -> None:
        pass


def _torchao(params: list[Tensor], lr: float) -> Any:
    from torchao.optim import CPUOffloadOptimizer

    return CPUOffloadOptimizer(params, torch.optim.AdamW, offload_gradients=True, lr=lr, fused=True)


def _iteration(device: torch.device, iteration: Iteration, kind: Any, head: LinearLoss) -> Run:
    size = iteration.model
    torch.manual_seed(0)
    with device:
        model, features, weight = models.built(size)
        tokens = torch.randint(size.classes, (size.batch, size.length + 1))
    model.to(getattr(torch, iteration.dtype))
    inputs, target = (
        tokens[:, :-1].contiguous(),
        ignoring(tokens[:, 1:].flatten(), iteration.ignored),
    )
    optimizer = kind(params := list(model.parameters()), 1e-5)
    ours = isinstance(optimizer, clopt.torch.AdamW)
    in_backward = iteration.releases and type(optimizer).__name__ == "FlashAdamW"
    if in_backward:
        from flashoptim import enable_gradient_release

        enable_gradient_release(model, optimizer)

    def forward() -> Tensor:
        return head(features(inputs).flatten(0, 1), weight, target)

    if iteration.compiled:
        forward = torch.compile(forward, fullgraph=True)

    def run() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=iteration.dtype == "float32"):
            loss = forward()
        loss.backward()
        if not (ours or iteration.releases):
            nn.utils.clip_grad_norm_(params, 1.0)
        if not in_backward:
            optimizer.step()
        model.zero_grad()

    return run
