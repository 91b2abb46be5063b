"""Adding the rules' passes for many tensors to a plan, in an order that suits them all."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

from clopt._devices.device import Buffer
from clopt._dtypes import C_TYPES, DType, arithmetic
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops import formats, norm, orthogonalize
from clopt._ops.elementwise import Variable, users
from clopt._ops.orthogonalize import Settings, Workspace
from clopt._ops.rows import Scratch, Sparse
from clopt._optim import matrices
from clopt._optim.across import Across, require_alike, rule_across
from clopt._optim.matrices import matrices_of
from clopt._optim.numbers import Numbers
from clopt._params.param import Param
from clopt._params.params import Params
from clopt._rules.axes import LINES, MOST_ELEMENTS
from clopt._rules.lower import lower
from clopt._rules.tensor_rule import TensorRule, settings_of
from clopt._tensors.bindings import Bindings
from clopt._tensors.shards import Cuts, Ranks
from clopt._tensors.view import View


class _Kind(NamedTuple):
    """What weights must have in common, to share launches and exchanges with other ranks."""

    rule: TensorRule
    p: Variable
    g: Variable | None
    settings: Settings | None
    dtypes: tuple[DType, DType] | None  # of the argument of orthogonalize, and of its result
    cuts: Cuts
    team: Ranks | None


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
        iterated = [p for p in params.all if p.rule.iteration and math.prod(p.whole_shape)]
        self._iterations = list({(p.group, it): None for p in iterated if (it := p.rule.iteration)})
        own = [matrices_of(p) for p in iterated if p.weight.layout.size and not p.is_gathered]
        gathered = [matrices_of(p) for p in iterated if p.is_gathered]
        self.workspace = Workspace(params.backend.products, own, gathered)
        if earlier and (earlier.weights, earlier.gathered) == (own, gathered):
            self.workspace = earlier
        self.scratch = Scratch(params.device)  # for sparse gradients
        # The weights whose update needs other ranks.
        self.exchanging = [param for param in params.all if param.cuts]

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
        grads: Mapping[int, View | Sparse | None],
        seed: int,
        verdict: View | None = None,
        rule_of: Callable[[Param], TensorRule] | None = None,
        beside: bool = False,
    ) -> None:
        """Add the update of each weight in `grads`. `rule_of` gives rules for a change of mode.

        With `beside`, each rule's last pass may run on lanes, as nothing here reads its results.
        """
        alike: dict[_Kind, tuple[list[Param], list[Job]]] = defaultdict(lambda: ([], []))
        settings, across = self.settings(), None if rule_of else self.across
        shared = self.across.views if self.across else {}
        verdict_type = C_TYPES[self.widest] if verdict else None
        for index, given in grads.items():
            sparse, grad = (given, None) if isinstance(given, Sparse) else (None, given)
            param, weight = self._params.all[index], self.weights.fixed(self.weights.views[index])
            rule = rule_of(param) if rule_of else param.rule
            self._require_room(plan, param, weight, grad or weight)
            views = shared | {key: view for key, (_, view) in param.arrays.items()}
            views |= {"p": weight, "g": grad or View(), "verdict": verdict or View()}
            views["numbers"] = self.numbers.view(param.group, param.rule)
            p, g = users("p", weight), None if grad is None else users("g", grad)
            fields = _fields(param, seed)
            if sparse:
                g = Variable("g", formats.plain(rule.arithmetic), summed=True)
                fields |= sparse.fields(plan.profile)
            team = param.shard.team if param.shard and param.is_gathered else None
            own = settings.get((param.group, rule.iteration))
            dtypes = matrices.dtypes_of(plan, self.workspace, param) if own else None
            params, jobs = alike[_Kind(rule, p, g, own, dtypes, param.cuts, team)]
            params.append(param)
            jobs.append(Job(weight.layout.size, views, fields))
        work = []
        for kind, (params, jobs) in alike.items():
            rule, wide = kind.rule, kind.rule.arithmetic
            sizes = [max(len(rule.scalars), 1) * wide.itemsize] * len(jobs)
            for job, view in zip(jobs, plan.scratch(sizes, wide.itemsize), strict=True):
                job.views["scalars"] = view
            lowered = lower(plan.profile, rule, kind.p, kind.g, verdict_type, kind.dtypes)
            work.append((kind, lowered, params, jobs))
        for number in range(across.sections + 1 if across else 1):
            summing = []
            if across and number == 0:
                across.add_opening(plan, verdict)
            for kind, lowered, params, jobs in work:
                is_last = number == len(lowered.phases) - 1
                for passes, sums in lowered.phases[number:][:1]:
                    ends = beside and is_last and not (kind.settings or across)
                    for each in passes:
                        with plan.on_lanes() if ends and each is passes[-1] else nullcontext():
                            each.add(plan, jobs, kind.cuts)
                    summing += [(sums, jobs)] if sums else []
                if kind.settings and is_last:
                    rest = matrices.Work(params, jobs, lowered.batched, kind.settings)
                    self._add_matrices(plan, rest, kind.team)
            if across and number < across.sections:
                across.add_section(plan, number, summing, verdict)

    def _add_matrices(self, plan: Plan, work: matrices.Work, team: Ranks | None) -> None:
        if team:
            matrices.Gathering(plan, self.workspace, work, team).add()
        else:
            matrices.add_own(plan, self.workspace, work)

    def _require_room(self, plan: Plan, param: Param, weight: View, grad: View) -> None:
        label, rule, layout = param.weight.label, param.rule, weight.layout
        large = layout.size > MOST_ELEMENTS or weight.span or grad.span
        if large and any(section.level in LINES for section in rule.sections):
            raise ValueError(
                f"{label} is too large for sums by row and column, which need it in one "
                f"buffer and of at most {MOST_ELEMENTS} elements; split it"
            )
        if rule.iteration and (layout.size or param.is_gathered):
            dtype = self.workspace.products.dtype(plan.profile, rule.arithmetic)
            orthogonalize.require_room(label, matrices_of(param), dtype, plan.profile)


def _fields(param: Param, seed: int) -> dict[str, int]:
    digest = hashlib.blake2b(f"{seed} {param.random_stream}".encode(), digest_size=8).digest()
    shape = param.whole_shape
    matrix, (rows, columns) = shape[-2:] if param.rule.stacked else shape, (1, 1, *shape)[-2:]
    return {
        "random_stream": int.from_bytes(digest, "little", signed=True),
        "numel": math.prod(shape),
        "rows": rows,
        "columns": columns,
        "fan_out": math.prod(matrix[:1]),
        "fan_in": math.prod(matrix[1:]),
        "partials_count": 0,
    }
