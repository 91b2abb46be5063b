"""The part of a step that looks at all gradients first: unscaling, clipping and skipping."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from clopt import _checks
from clopt._devices.device import Device, Outcome
from clopt._dtypes import DType
from clopt._launch.plan import Plan
from clopt._launch.result import Latest, Result
from clopt._ops import norm
from clopt._ops.elementwise import partial_bytes
from clopt._ops.rows import Sparse
from clopt._params.backend import SumAcross
from clopt._params.params import Params
from clopt._scaler import LossScaler, checked_scaler
from clopt._tensors.bindings import Bindings
from clopt._tensors.view import View


class StepResult:
    """What one step found. It keeps its own values, and reading them waits for that step."""

    def __init__(
        self,
        verdict: Result | Latest | None,
        skipped: bool = False,
        report: Callable[[], None] = lambda: None,
    ) -> None:
        self._verdict, self._skipped = verdict, skipped
        self._report = report  # It raises for bad input that only the device could find.

    @property
    def skipped(self) -> bool:
        """Whether the step was left out because a gradient was inf or NaN."""
        self._report()
        return self._was_skipped()

    def _was_skipped(self) -> bool:
        return self._skipped if self._verdict is None else bool(self._verdict.read()["skipped"])

    @property
    def grad_norm(self) -> float | None:
        """The global L2 norm after scaling and before clipping. None if the step took none."""
        self._report()
        return None if self._verdict is None else norm.norm_in(self._verdict.read())

    def __repr__(self) -> str:
        return f"StepResult(skipped={self.skipped}, grad_norm={self.grad_norm})"


def checked_max_norm(value: object) -> float | None:
    if isinstance(value, int | float) and value == 0:  # To Trainer, that means no clipping.
        raise ValueError("max_grad_norm must be above 0; for no clipping, pass None")
    return None if value is None else _checks.number("max_grad_norm", value, _checks.LIMIT)


class Clipping:
    def __init__(
        self,
        device: Device,
        max_grad_norm: float | None,
        scaler: LossScaler | None,
        skip_nonfinite: bool | None,
    ) -> None:
        self.scaler = checked_scaler(scaler)
        self._skips = (
            None if skip_nonfinite is None else _checks.flag("skip_nonfinite", skip_nonfinite)
        )
        self.max_norm = checked_max_norm(max_grad_norm)
        self._scaling: dict[str, Any] = {}
        self.verdict = View((device.zeros(norm.VERDICT_BYTES),))
        self.bindings: tuple[Bindings, ...] = ()
        if scaler is not None:
            scaler._require_free()
            buffer, _, bindings = scaler._place(device)
            self._scaling = {"scaler": buffer, **scaler._settings}
            self.bindings = (bindings,)

    @property
    def skips(self) -> bool:
        return self._scales if self._skips is None else self._skips

    @property
    def active(self) -> bool:
        return self._scales or bool(self._skips)

    @property
    def _scales(self) -> bool:
        return self.max_norm is not None or self.scaler is not None

    def arguments(self, grad_scale: float) -> dict[str, Any]:
        return {"max_norm": self.max_norm or math.inf, "grad_scale": grad_scale, **self._scaling}

    def add(
        self,
        plan: Plan,
        params: Params,
        grads: Mapping[int, View],
        sparse: Iterable[Sparse],
        arithmetic: DType,
    ) -> None:
        # What is finite here, and infinite in its own weight's arithmetic, must count as infinite.
        narrowed = {
            grad
            for index, grad in grads.items()
            if grad.layout.dtype == arithmetic != params.all[index].rule.arithmetic
        }
        partials = norm.add_norm(plan, grads.values(), arithmetic, "norm", narrowed, sparse)
        sum_across = params.sum_across
        if sum_across:
            (total,) = plan.scratch([partial_bytes(arithmetic)])
            norm.add_total(plan, partials, arithmetic, total)
            plan.commands.append(partial(exchange, plan.device, total, arithmetic, sum_across))
            partials = total, 1
        plan.scratch_only = len(plan.commands)
        scales = self.scaler is not None
        norm.add_verdict(plan, partials, arithmetic, self.verdict, skips=self.skips, scales=scales)


def exchange(
    device: Device, totals: View, arithmetic: DType, sum_across: SumAcross, count: int = 1
) -> Outcome:
    """Sum so many partial results over the ranks."""
    each = partial_bytes(arithmetic) // arithmetic.itemsize
    sum_across(device, totals.memory[0], count * each, arithmetic)
    return device.marker()()
