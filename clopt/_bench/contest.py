"""Time and memory of contenders that run through torch's autograd."""

import gc
import warnings
from collections.abc import Callable, Mapping
from functools import partial

import torch

from clopt._bench.ours import Trial
from clopt._bench.peers import Run, module_of, waiter

Builders = Mapping[str, Callable[[], Run]]  # by the contender's name
Medians = Callable[[list[Trial]], list[tuple[float, float]]]
Figures = dict[str, dict[str, float]]  # by the contender's name, and then the figure's

_IN_A_ROW = 3  # As in training, the host may run ahead into the next.


def measured(device: torch.device, title: str, builders: Builders, medians: Medians) -> Figures:
    """The time of each contender that fits, and on a card its peak of memory."""
    runs, figures = {}, {}
    for name, build in builders.items():
        try:
            runs[name], figures[name] = (
                (build(), {}) if device.type == "cpu" else _on_card(device, build)
            )
        except torch.OutOfMemoryError:
            warnings.warn(f"{title}: {name} does not fit beside the others", stacklevel=1)
    count = 1 if device.type == "cpu" else _IN_A_ROW
    trials = [Trial(partial(_repeat, run, count), waiter(device)) for run in runs.values()]
    for own, (ms, host_ms) in zip(figures.values(), medians(trials), strict=True):
        own |= {"ms": ms / count, "host_ms": host_ms / count}
    return figures


def busy_ms(device: torch.device, build: Callable[[], Run]) -> float:
    """For how long a run keeps a card busy, which no slow host can blur.

    Call it after all timing: once the profiler has run, each launch takes the host longer.
    """
    run, _ = _on_card(device, build)
    on_card = getattr(torch.profiler.ProfilerActivity, device.type.upper())
    with torch.profiler.profile(activities=[on_card], acc_events=True) as profile:
        _repeat(run, _IN_A_ROW)
        waiter(device)()
    work = [event for event in profile.key_averages() if not event.is_user_annotation]
    return float(sum(event.self_device_time_total for event in work)) / 1e3 / _IN_A_ROW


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
