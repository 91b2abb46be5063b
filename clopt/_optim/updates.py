"""Adding the rules' passes for many tensors to a plan, in an order that suits them all."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from clopt._devices.device import Buffer
from clopt._dtypes import C_TYPES, arithmetic
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops import norm, orthogonalize
from clopt._ops.elementwise import Variable, users
from clopt._ops.orthogonalize import Matrices, Settings, Workspace
from clopt._optim.across import Across, require_alike, rule_across
from clopt._optim.numbers import Numbers
from clopt._params.param import Param
from clopt._params.params import Params
from clopt._rules.axes import LINES, MOST_ELEMENTS
from clopt._rules.calls import ARGUMENT, RESULT
from clopt._rules.lower import Lowered, lower
from clopt._rules.tensor_rule import TensorRule, settings_of
from clopt._tensors.bindings import Bindings
from clopt._tensors.view import View

_Kind = tuple[TensorRule, Variable, Variable | None, Settings | None]


class Updates:
    """Adds the updates to plans, for one version of the params. It reuses a workspace that fits."""

    def __init__(self, params: Params, earlier: Workspace | None) -> None:
        self._params, self.weights = params, Bindings(params.device)
        for param in params.all:
            self.weights.add(param.weight, writes=True)
        self.widest = arithmetic(*{param.weight.layout.dtype for param in params.all})
        rules = [(param.group, param.rule) for param in params.all]
        require_alike(params, shared := rule_across(params, self.widest))
        self.numbers = Numbers(params.device, rules + ([(0, shared)] if shared else []))
        self.across = shared and Across(params, shared, self.numbers.view(0, shared))
        trained = [p for p in params.all if p.weight.layout.size and not p.frozen]
        iterated = [param for param in trained if param.rule.iteration]
        self._iterations = list({(p.group, it): None for p in iterated if (it := p.rule.iteration)})
        matrices = [Matrices.of(param.weight.layout, param.rule.stacked) for param in iterated]
        self.workspace = Workspace(params.backend.products, matrices)
        if earlier and earlier.weights == matrices:
            self.workspace = earlier

    @cached_property
    def gradient_norms(self) -> tuple[Buffer, Any]:
        """Room for the norm of each weight's gradient: its buffer, and the same as an array."""
        device, count = self._params.device, len(self._params.all)
        buffer = device.zeros(count * self.widest.itemsize)
        return buffer, device.array(buffer, count, self.widest)

    def add_gradient_norms(self, plan: Plan, grads: Mapping[int, View]) -> None:
        buffer, _ = self.gradient_norms
        targets = [View((buffer,), index * self.widest.itemsize) for index in grads]
        partials = norm.add_each_norm(plan, list(grads.values()), self.widest)
        norm.add_finished_norms(plan, partials, self.widest, targets)

    def settings(self) -> dict[Hashable, Settings]:
        """The numbers that are part of a plan, by group and call of orthogonalize."""
        declaration, groups = self._params.declaration, self._params.groups
        return {
            (k, iteration): settings_of(iteration, declaration.members(groups[k].options))
            for k, iteration in self._iterations
        }

    def add(
        self,
        plan: Plan,
        grads: Mapping[int, View | None],
        seed: int,
        verdict: View | None = None,
        rule_of: Callable[[Param], TensorRule] | None = None,
        beside: bool = False,
    ) -> None:
        """Add the update of each weight in `grads`. `rule_of` gives rules for a change of mode.

        With `beside`, each rule's last pass may run on lanes, as nothing here reads its results.
        """
        alike: dict[_Kind, list[Job]] = defaultdict(list)
        settings, across = self.settings(), None if rule_of else self.across
        shared = self.across.views if self.across else {}
        verdict_type = C_TYPES[self.widest] if verdict else None
        for index, grad in grads.items():
            param, weight = self._params.all[index], self.weights.fixed(self.weights.views[index])
            rule = rule_of(param) if rule_of else param.rule
            self._require_room(plan, param, weight, grad or weight)
            views = shared | {key: view for key, (_, view) in param.arrays.items()}
            views |= {"p": weight, "g": grad or View(), "verdict": verdict or View()}
            views["numbers"] = self.numbers.view(param.group, param.rule)
            g = None if grad is None else users("g", grad)
            kind = rule, users("p", weight), g, settings.get((param.group, rule.iteration))
            alike[kind].append(Job(weight.layout.size, views, _fields(param, seed)))
        work = []
        for (rule, p, g, own), jobs in alike.items():
            itemsize = rule.arithmetic.itemsize
            scalars = plan.scratch([max(len(rule.scalars), 1) * itemsize] * len(jobs), itemsize)
            for job, view in zip(jobs, scalars, strict=True):
                job.views["scalars"] = view
            kept = self.workspace.products.dtype(plan.profile, rule.arithmetic) if own else None
            work.append((rule, lower(plan.profile, rule, p, g, verdict_type, kept), jobs, own))
        for number in range(across.sections + 1 if across else 1):
            summing = []
            if across and number == 0:
                across.add_opening(plan, verdict)
            for rule, lowered, jobs, own in work:
                for passes, sums in lowered.phases[number:][:1]:
                    ends = beside and number == len(lowered.phases) - 1 and not (own or across)
                    for each in passes:
                        with plan.on_lanes() if ends and each is passes[-1] else nullcontext():
                            each.add(plan, jobs)
                    summing += [(sums, jobs)] if sums else []
                if own and number == len(lowered.phases) - 1:
                    self._add_batches(plan, rule, lowered, [job for job in jobs if job.units], own)
            if across and number < across.sections:
                across.add_section(plan, number, summing, verdict)

    def _add_batches(
        self,
        plan: Plan,
        rule: TensorRule,
        lowered: Lowered,
        jobs: Sequence[Job],
        settings: Settings,
    ) -> None:
        first, *rest = lowered.batched
        products, wide = self.workspace.products, first.kernel.arithmetic
        matrices = [Matrices.of(job.views["p"].layout, rule.stacked) for job in jobs]
        dtype = products.dtype(plan.profile, wide)
        buffers, batches = self.workspace.share_out(plan, dtype, matrices)
        for batch in batches:
            own = [jobs[k] for k in batch.members]
            for job, view in zip(own, batch.places(buffers.target, dtype), strict=True):
                job.views[ARGUMENT] = view
            first.add(plan, own)
            name = first.kernel.operands[-1].name
            partials = [(job.views[name], job.fields["partials_count"]) for job in own]
            partials = orthogonalize.add_squares(plan, buffers, batch, partials, wide)
            factors = orthogonalize.add_normalizers(plan, partials, wide, settings.eps)
            results = orthogonalize.add_iteration(plan, products, buffers, batch, factors, settings)
            for job, view in zip(own, results, strict=True):
                job.views[RESULT] = view
            for each in rest:
                each.add(plan, own)

    def _require_room(self, plan: Plan, param: Param, weight: View, grad: View) -> None:
        label, rule, layout = param.weight.label, param.rule, weight.layout
        large = layout.size > MOST_ELEMENTS or weight.span or grad.span
        if large and any(section.level in LINES for section in rule.sections):
            raise ValueError(
                f"{label} is too large for sums by row and column, which need it in one "
                f"buffer and of at most {MOST_ELEMENTS} elements; split it"
            )
        if rule.iteration and layout.size:
            dtype = self.workspace.products.dtype(plan.profile, rule.arithmetic)
            orthogonalize.require_room(
                label, Matrices.of(layout, rule.stacked), dtype, plan.profile
            )


def _fields(param: Param, seed: int) -> dict[str, int]:
    digest = hashlib.blake2b(f"{seed} {param.random_stream}".encode(), digest_size=8).digest()
    layout = param.weight.layout
    matrix = layout.shape[-2:] if param.rule.stacked else layout.shape
    return {
        "random_stream": int.from_bytes(digest, "little", signed=True),
        "numel": layout.size,
        "fan_out": math.prod(matrix[:1]),
        "fan_in": math.prod(matrix[1:]),
        "partials_count": 0,
    }
