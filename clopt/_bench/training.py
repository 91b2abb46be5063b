"""Whole iterations in torch, and their output layers alone, with clopt and with its peers."""

import gc
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import clopt.torch
from clopt._bench import models
from clopt._bench.ours import Trial
from clopt._bench.peers import Run, module_of, waiter
from clopt._bench.workloads import Head, Iteration

LinearLoss = Callable[[Tensor, Tensor, Tensor], Tensor]

_IN_A_ROW = 3  # As in training, the host may run ahead into the next.


def measured(
    device: torch.device,
    workload: Iteration | Head,
    medians: Callable[[list[Trial]], list[tuple[float, float]]],
) -> dict[str, dict[str, float]]:
    """Each contender's figures."""
    runs, figures = {}, {}
    for name, build in _contenders(device, workload):
        try:
            runs[name], figures[name] = (
                (build(), {}) if device.type == "cpu" else _on_card(device, build)
            )
        except torch.OutOfMemoryError:
            warnings.warn(f"{workload.name}: {name} does not fit beside the others", stacklevel=1)
    count = 1 if device.type == "cpu" else _IN_A_ROW
    trials = [Trial(partial(_repeat, run, count), waiter(device)) for run in runs.values()]
    for own, (ms, host_ms) in zip(figures.values(), medians(trials), strict=True):
        own |= {"ms": ms / count, "host_ms": host_ms / count}
    return figures


def _repeat(run: Run, count: int) -> None:
    for _ in range(count):
        run()


def _on_card(device: torch.device, build: Callable[[], Run]) -> tuple[Run, dict[str, float]]:
    """Build a run on the card. Returns it with its peak of memory."""
    gc.collect()
    module = module_of(device)
    module.set_device(device)
    module.empty_cache()
    allocated = module.memory_allocated()
    (run := build())()
    module.empty_cache()
    module.reset_peak_memory_stats()
    _repeat(run, _IN_A_ROW)
    module.synchronize()
    return run, {"peak_mib": (module.max_memory_allocated() - allocated) / 2**20}


def busy(device: torch.device, workload: Iteration, names: Container[str]) -> dict[str, float]:
    """For how many ms these contenders keep a card busy, which no slow host can blur.

    Call it after all timing: once the profiler has run, each launch takes the host longer.
    """
    contenders = _contenders(device, workload)
    chosen = ((name, build) for name, build in contenders if name in names)
    return {name: _busy(device, _on_card(device, build)[0]) for name, build in chosen}


def _busy(device: torch.device, run: Run) -> float:
    on_card = getattr(torch.profiler.ProfilerActivity, device.type.upper())
    with torch.profiler.profile(activities=[on_card], acc_events=True) as profile:
        _repeat(run, _IN_A_ROW)
        waiter(device)()
    work = [event for event in profile.key_averages() if not event.is_user_annotation]
    return float(sum(event.self_device_time_total for event in work)) / 1e3 / _IN_A_ROW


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
    limit = None if workload.releases else 1.0
    ours = partial(clopt.torch.AdamW, max_grad_norm=limit, **workload.options)
    yield "clopt", partial(build, ours, clopt.torch.linear_cross_entropy)
    peer, fused = "torch fused", partial(torch.optim.AdamW, fused=True)
    if workload.releases:  # what a user of torch starts from
        yield peer, partial(_iteration, device, replace(workload, dtype="float32"), fused, _unfused)
    theirs: Any
    if workload.dtype == "float32":
        theirs = fused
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
