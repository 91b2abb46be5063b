"""Whole iterations in torch, and their output layers alone, with clopt and with its peers."""

import gc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import clopt.torch
from clopt._bench import models
from clopt._bench.ours import Trial
from clopt._bench.peers import waiter
from clopt._bench.workloads import Head, Iteration

LinearLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
Run = Callable[[], object]

_IN_A_ROW = 3  # As in training, the host may run ahead into the next.


def measured(
    device: torch.device,
    workload: Iteration | Head,
    timed: Callable[[Trial], tuple[float, float]],
) -> dict[str, dict[str, float]]:
    """Each contender's figures. They come one after another, so that each has the whole card."""
    found = {}
    for name, build in _contenders(device, workload):
        try:
            found[name] = _figures(device, build, timed)
        except torch.OutOfMemoryError:
            warnings.warn(f"{workload.name}: {name} does not fit on this card", stacklevel=1)
    return found


def _figures(
    device: torch.device, build: Callable[[], Run], timed: Callable[[Trial], tuple[float, float]]
) -> dict[str, float]:
    gc.collect()
    if on_card := device.type == "cuda":
        torch.cuda.empty_cache()
        before = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    (run := build())()
    if on_card:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    count = _IN_A_ROW if on_card else 1
    ms, host_ms = timed(Trial(lambda: [run() for _ in range(count)], waiter(device)))
    figures = {"ms": ms / count, "host_ms": host_ms / count}
    if on_card:
        figures["peak_mib"] = (torch.cuda.max_memory_allocated(device) - before[0]) / 2**20
        figures["reserved_mib"] = (torch.cuda.max_memory_reserved(device) - before[1]) / 2**20
    return figures


def _contenders(
    device: torch.device, workload: Iteration | Head
) -> Iterator[tuple[str, Callable[[], Run]]]:
    others: dict[str, LinearLoss] = {}
    if device.type == "cuda" and find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        others["Liger"] = liger_fused_linear_cross_entropy
    if isinstance(workload, Head):
        if hasattr(nn.functional, "linear_cross_entropy"):
            others["torch chunked"] = _torchs_own
        yield "clopt", partial(_head, device, workload, clopt.torch.linear_cross_entropy)
        for name, loss in ({"torch": _unfused} | others).items():
            yield name, partial(_head, device, workload, loss)
        return
    if workload.model.family == "llama" and not find_spec("transformers"):
        return
    build = partial(_iteration, device, workload)
    ours = partial(clopt.torch.AdamW, max_grad_norm=1.0, **workload.options)
    yield "clopt", partial(build, ours, clopt.torch.linear_cross_entropy)
    theirs: Any
    if workload.dtype == "float32":
        peer, theirs = "torch fused", partial(torch.optim.AdamW, fused=True)
    elif device.type == "cuda" and find_spec("flashoptim"):
        from flashoptim import FlashAdamW

        peer, theirs = "FlashOptim", FlashAdamW
    else:
        return
    yield peer, partial(build, theirs, _unfused)
    for name, loss in () if workload.compiled else others.items():
        yield f"{peer} with {name}", partial(build, theirs, loss)


def _unfused(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = nn.functional.linear(x, weight)
    # Autocast widens them itself, and later, which takes less memory.
    return nn.functional.cross_entropy(
        logits if weight.dtype == torch.float32 else logits.float(), target
    )


def _torchs_own(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    options = nn.LinearCrossEntropyOptions()
    return nn.functional.linear_cross_entropy(x, weight, target, options=options)


def _head(device: torch.device, head: Head, loss: LinearLoss) -> Run:
    random = partial(torch.randn, device=device, dtype=getattr(torch, head.dtype))
    x = random(head.rows, head.width).requires_grad_()
    weight = random(head.classes, head.width).mul_(0.02).requires_grad_()
    target = torch.randint(head.classes, (head.rows,), device=device)

    def run() -> None:
        torch.autograd.grad(loss(x, weight, target), (x, weight))

    return run


def _iteration(device: torch.device, iteration: Iteration, kind: Any, head: LinearLoss) -> Run:
    size = iteration.model
    torch.manual_seed(0)
    with device:
        model, features, weight = models.built(size)
        tokens = torch.randint(size.classes, (size.batch, size.length + 1))
    model.to(getattr(torch, iteration.dtype))
    inputs, target = tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()
    optimizer = kind(params := list(model.parameters()), 1e-5)

    def forward() -> Tensor:
        return head(features(inputs).flatten(0, 1), weight, target)

    if iteration.compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, fullgraph=True)

    def run() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=iteration.dtype == "float32"):
            loss = forward()
        loss.backward()
        if not hasattr(optimizer, "max_grad_norm"):
            nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        model.zero_grad()

    return run
