"""Timing: one whole Python call and the wait for the device, by the wall clock."""

import platform
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

import pyopencl as cl

import clopt
from clopt._bench import ours
from clopt._bench.ours import Trial
from clopt._bench.workloads import Head, Iteration, Loss, Step, Table, Workload, gpt2
from clopt._devices.profile import is_cpu

_IN_A_ROW = 5
_T = TypeVar("_T")


def medians(trials: Sequence[Trial], rounds: int) -> list[tuple[float, float]]:
    """Milliseconds for each trial: in all, and until its call returned.

    They take turns, so that a noisy machine disturbs all alike. The first calls of each turn
    are not counted: they warm up, and may meet threads that the last trial left spinning.
    """
    samples: list[list[tuple[float, float]]] = [[] for _ in trials]
    for _ in range(rounds):
        for trial, its_samples in zip(trials, samples, strict=True):
            for call in range(-2, _IN_A_ROW):
                trial.prepare()
                start = time.perf_counter()
                trial.run()
                returned = time.perf_counter()
                trial.wait()
                if call >= 0:
                    its_samples.append((time.perf_counter() - start, returned - start))
    return [
        (1e3 * statistics.median(t for t, _ in s), 1e3 * statistics.median(t for _, t in s))
        for s in samples
    ]


class Bench:
    def __init__(
        self,
        queue: cl.CommandQueue | None,
        card: Any,
        rounds: int,
        shrink: int,
        peers: bool,
        uses_torch: bool,
    ) -> None:
        """It times on the queue's device, or if that is None, through torch on the `card`."""
        self._queue, self._rounds, self._peers = queue, rounds, peers
        self._torch_device = card
        self.about: dict[str, Any] = {"python": platform.python_version()}
        self.about["clopt"] = clopt.__version__
        if card or ((peers or uses_torch) and find_spec("torch")):
            from clopt._bench import peers as torch_peers

            self.about["torch"] = torch_peers.version()
        if queue is None:
            self.about |= torch_peers.facts(card)
            copies = [torch_peers.copy(card, gpt2(shrink))]
        else:
            device = queue.device
            self.about |= {"device": device.name, "platform": device.platform.version}
            self.about["driver"] = device.driver_version
            copies = ours.copies(queue, gpt2(shrink * (4 if is_cpu(device) else 1)))
            if "torch" in self.about:
                self._torch_device = torch_peers.torch_device(device)
        fastest = min(ms for ms, _ in medians(copies, rounds))
        self.about["copy_gb_per_s"] = copies[0].nbytes / fastest / 1e6

    def rows(self, workloads: Sequence[Workload], compiles: bool) -> Iterator[dict[str, Any]]:
        iterations = []
        for workload in workloads:
            if isinstance(workload, Iteration):
                iterations += [(workload, row) for row in self._training_rows(workload, compiles)]
            elif isinstance(workload, Head):
                yield from self._training_rows(workload, compiles)
            elif trials := self._trials(workload, compiles):
                yield self._row(workload, trials.pop("clopt"), trials)
                del trials  # The next workload needs the memory.
        for iteration, row in iterations:
            yield row | self._busy(iteration, row["peers_ms"])

    def _busy(self, iteration: Iteration, peers: Iterable[str]) -> dict[str, Any]:
        if self._torch_device is None or self._torch_device.type == "cpu":
            return {}
        from clopt._bench import contest, training

        builders = training.contenders(self._torch_device, iteration)
        times = {n: contest.busy_ms(self._torch_device, builders[n]) for n in ("clopt", *peers)}
        return {"busy_ms": times.pop("clopt"), "peers_busy_ms": times}

    def _training_rows(self, workload: Iteration | Head, compiles: bool) -> list[dict[str, Any]]:
        """A list of one row, or an empty list if the workload cannot run here."""
        if self._torch_device is None or (getattr(workload, "compiled", False) and not compiles):
            return []
        from clopt._bench import contest, output_layer, training

        device, timed = self._torch_device, partial(medians, rounds=self._rounds)
        if isinstance(workload, Head):
            others = output_layer.measured(device, workload, compiles, self._wanted, timed)
        else:
            builders = self._wanted(training.contenders(device, workload))
            others = contest.measured(device, workload.name, builders, timed)
        if (own := others.pop("clopt", None)) is None:
            return []
        row: dict[str, Any] = {"workload": workload.name, "gb_per_s": 0, "share_of_copy": 0} | own
        for key in own:
            row[f"peers_{key}"] = {name: each[key] for name, each in others.items() if key in each}
        return [row]

    def _trials(self, workload: Step | Loss | Table, compiles: bool) -> dict[str, Trial]:
        """A trial for each contender, or none if the adapter's framework cannot use this device."""
        if (through := workload.through) == "tinygrad" and not isinstance(workload, Table):
            if not (self._queue and find_spec("tinygrad")):
                return {}
            from clopt._bench import tinygrad_peer

            return self._wanted(tinygrad_peer.trials(self._queue, workload))
        if not (through or self._queue):
            return {}
        trials = {}
        if self._torch_device is not None and (self._peers or through):
            from clopt._bench import peers

            trials = peers.trials(self._torch_device, workload, compiles)
        if self._queue and not (through or isinstance(workload, Table)):
            trials["clopt"] = ours.trial(self._queue, workload)
        return self._wanted(trials)

    def _wanted(self, contenders: Mapping[str, _T]) -> dict[str, _T]:
        return {name: each for name, each in contenders.items() if self._peers or name == "clopt"}

    def _row(self, workload: Workload, own: Trial, others: dict[str, Trial]) -> dict[str, Any]:
        (ms, host_ms), *theirs = medians([own, *others.values()], self._rounds)
        speed = own.nbytes / ms / 1e6
        return {
            "workload": workload.name,
            "ms": ms,
            "host_ms": host_ms,
            "gb_per_s": speed,
            "share_of_copy": speed / self.about["copy_gb_per_s"],
            "peers_ms": {name: total for name, (total, _) in zip(others, theirs, strict=True)},
        }
