"""A rule's sections per optimizer, which sum over all tensors, and over all ranks that share them.

They run as the rule of one more tensor, which has no elements and is in the first group.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import numpy as np

from clopt._dtypes import C_TYPES, FLOAT32, DType
from clopt._errors import BuildError
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops import norm
from clopt._ops.collectives import add_once
from clopt._ops.elementwise import partial_bytes
from clopt._optim.clipping import exchange
from clopt._params.params import Params
from clopt._rules.lower import lower_across
from clopt._rules.passes import Pass
from clopt._rules.tensor_rule import TensorRule, shared_rule
from clopt._tensors.view import View


def rule_across(params: Params, dtype: DType = FLOAT32) -> TensorRule | None:
    """The rule's sections per optimizer, if any. Even a rank with no tensors must run them."""
    with suppress(BuildError, IndexError):  # A mistake is reported for the tensor that meets it.
        rule = shared_rule(params.declaration, params.groups[0].structure, dtype)
        return rule if rule.sections or rule.states else None
    return None


def require_alike(params: Params, rule: TensorRule | None) -> None:
    for param in {id(p.rule): p for p in params.all if not p.frozen}.values():
        own, label = param.rule, param.weight.label
        if not (own.across or own.shared):
            continue
        if not rule:  # This raises for a mistake that is the reason.
            rule = shared_rule(params.declaration, params.groups[0].structure, own.arithmetic)
        if own.arithmetic != rule.arithmetic:
            raise TypeError(
                f"{label} is not float64 as another weight is, and {params.declaration.name} "
                "sums over all of them; convert it"
            )
        if own.across not in ((), rule.sections):
            raise BuildError(
                f"{own.across[0].where}: the sections per optimizer of {label} are not those of "
                "the first group's matrices; keep them out of {% if %}"
            )


class Across:
    def __init__(self, params: Params, rule: TensorRule, numbers: View) -> None:
        self._params, self._rule, self._numbers = params, rule, numbers
        self.sections, progress = len(rule.sections), params.progress
        self._state = progress.shared.views(rule.arithmetic, lambda: progress.steps)
        self._scalars = params.device.zeros(max(len(rule.scalars), 1) * rule.arithmetic.itemsize)

    @property
    def views(self) -> dict[str, View]:
        """The views of every number per optimizer that the tensors' passes may read."""
        size = self._rule.arithmetic.itemsize
        scalars = {n: View((self._scalars,), k * size) for k, n in enumerate(self._rule.scalars)}
        return scalars | {state.name: self._state[state.name] for state in self._rule.states}

    def add_opening(self, plan: Plan, verdict: View | None) -> None:
        """Count the step, and give new state its initial value."""
        self._add(plan, 0, {}, verdict)

    def add_section(
        self,
        plan: Plan,
        number: int,
        summing: Sequence[tuple[Pass, Sequence[Job]]],
        verdict: View | None,
    ) -> None:
        """`summing` are the passes over the elements that it needs, each with its tensors."""
        wide, size = self._rule.arithmetic, partial_bytes(self._rule.arithmetic)
        names = [f"{each.name}_partials" for each in self._rule.sections[number].reductions]
        jobs = [(job, -(-job.units // each.kernel.chunk)) for each, own in summing for job in own]
        *firsts, count = accumulate((chunks for _, chunks in jobs), initial=0)
        numel = sum(job.units for job, _ in jobs)
        sources = [(View((plan.device.constant(np.array([numel, 0, 0, 0], wide)),)), 1)]
        for name in names:
            (partials,) = plan.scratch([max(count, 1) * size])
            sources.append((partials, count))
            for (job, _), first in zip(jobs, firsts, strict=True):
                job.views[name] = View(partials.memory, first * size)
        for each, own in summing:
            each.add(plan, own)
        (totals,) = plan.scratch([len(sources) * size])
        places = [View(totals.memory, k * size) for k in range(len(sources))]
        for source, place in zip(sources, places, strict=True):
            norm.add_total(plan, source, wide, place)
        if names and (sum_across := self._params.sum_across):
            add_once(plan, partial(exchange, plan.device, totals, wide, sum_across, len(sources)))
        self._add(plan, 1 + number, dict(zip(["numel", *names], places, strict=True)), verdict)

    def _add(
        self, plan: Plan, index: int, totals: Mapping[str, View], verdict: View | None
    ) -> None:
        views = {**self._state, **totals, "numbers": self._numbers, "verdict": verdict or View()}
        views["scalars"] = View((self._scalars,))
        verdict_type = C_TYPES[self._rule.arithmetic] if verdict else None
        each = lower_across(plan.profile, self._rule, verdict_type)[index]
        each.add(plan, [Job(1, views, {"numel": 0, "partials_count": 1})])
