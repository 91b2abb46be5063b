"""The part of a step that looks at all gradients first: unscaling, clipping and skipping."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clopt import _checks
from clopt._dtypes import DType
from clopt._launch import verdict
from clopt._launch.batch import Batch, Placed
from clopt._launch.elements import Partials, partial_bytes
from clopt._launch.place import Place, download, upload
from clopt._launch.plan import Plan
from clopt._launch.result import Cell
from clopt._launch.stream import Stream
from clopt._scaler import LossScaler, checked_scaler


class StepResult:
    """What one step found. It keeps its own values, and reading them waits for that step."""

    def __init__(self, cell: Cell | None, skipped: bool = False) -> None:
        self._cell, self._skipped = cell, skipped

    @property
    def skipped(self) -> bool:
        """Whether the step was left out because a gradient was inf or NaN."""
        return self._skipped if self._cell is None else bool(self._cell.read()["skipped"])

    @property
    def grad_norm(self) -> float | None:
        """The global L2 norm after scaling and before clipping. None if the step took none."""
        return None if self._cell is None else float(verdict.Norm(self._cell))

    def __repr__(self) -> str:
        return f"StepResult(skipped={self.skipped}, grad_norm={self.grad_norm})"


class Judge:
    def __init__(
        self,
        stream: Stream,
        max_grad_norm: float | None,
        scaler: LossScaler | None,
        skip_nonfinite: bool | None,
    ) -> None:
        self.scaler = checked_scaler(scaler)
        self._arguments: dict[str, Any] = {"max_norm": math.inf}
        if max_grad_norm is not None:
            limit = _checks.number("max_grad_norm", max_grad_norm, _checks.LIMIT)
            self._arguments["max_norm"] = limit
        needed = max_grad_norm is not None or scaler is not None
        self.skips = (
            needed if skip_nonfinite is None else _checks.flag("skip_nonfinite", skip_nonfinite)
        )
        self.active = needed or self.skips
        self.place = Place((stream.allocate(verdict.VERDICT_BYTES),))
        self.batches: tuple[Batch, ...] = ()
        # Sharded training sums the squares of all ranks here, in place.
        self.sum_across: Callable[[NDArray[Any]], None] | None = None
        if scaler is not None:
            scaler._require_free()
            array, batch = scaler._place(stream)
            self._arguments |= {"scaler": array.base_data, **scaler._settings}
            self.batches = (batch,)

    def arguments(self, grad_scale: float) -> dict[str, Any]:
        return self._arguments | {"grad_scale": grad_scale}

    def add(self, plan: Plan, grads: Iterable[Placed], judged: DType) -> None:
        partials = verdict.add_norm(plan, grads, judged, "norm")
        if self.sum_across:
            (total,) = plan.scratch([partial_bytes(judged)])
            verdict.add_total(plan, partials, judged, total)
            plan.then(partial(_exchange, plan.stream, total, np.empty(4, judged), self.sum_across))
            partials = Partials(total, 1)
        scales = self.scaler is not None
        verdict.add_verdict(plan, partials, judged, self.place, skips=self.skips, scales=scales)
        plan.result = verdict.verdict_dtype(judged)


def _exchange(
    stream: Stream, total: Place, sums: NDArray[Any], sum_across: Callable[[NDArray[Any]], None]
) -> None:
    download(stream, [(total, sums)])
    sum_across(sums)
    upload(stream, [(total, sums)])
