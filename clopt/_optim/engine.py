"""The step: from a list of gradients to enqueued kernels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from clopt._launch import elements, maps
from clopt._launch.batch import Batch, Placed
from clopt._launch.place import NOWHERE
from clopt._launch.plan import Plan, planned
from clopt._launch.replay import Replay
from clopt._launch.result import Cell
from clopt._launch.tensors import describe, require_shape
from clopt._optim import jobs
from clopt._optim.judge import Judge, StepResult
from clopt._optim.numbers import Numbers
from clopt._optim.passes import Pass, Variant, passes_of, rewrite_of
from clopt._optim.recipe import rule_of
from clopt._optim.roster import Roster
from clopt._runtime.profile import Profile

_PLANS_KEPT = 16
_UNJUDGED = StepResult(None)


class Stages(NamedTuple):
    """What a call does. Offloading judges all gradients, and then updates a bucket at a time."""

    judge: bool = True
    update: bool = True
    zero: bool = False


class Engine:
    def __init__(self, roster: Roster, judge: Judge, seed: int, require_grads: bool) -> None:
        self.roster, self.judge, self.seed = roster, judge, seed
        self.training = True
        self._stream, self._require_grads = roster.stream, require_grads
        self._attempts = 0
        self._verdict: Cell | None = None
        self._version = -1
        self._written: tuple[int, float] | None = None  # what the numbers on the device are for

    @property
    def steps(self) -> int:
        """Waits for the last verdict, if steps can be skipped."""
        if self._verdict is None or not self.judge.skips:
            return self._attempts
        return self._attempts - int(self._verdict.read()["skips"])

    @steps.setter
    def steps(self, steps: int) -> None:
        self._attempts += steps - self.steps

    def refresh(self) -> None:
        """Catch up with edits to the groups, and with changes to the roster."""
        roster = self.roster
        if roster.follow_edits() or self._version != roster.version:
            self._written = None
            self._scheduled = any(group.scheduled for group in roster.groups)
        if self._version != roster.version:
            self._numbers = Numbers(self._stream, roster.members)
            self._replay = Replay(_PLANS_KEPT, roster.occupied)
            self._version = roster.version

    def step(self, grads: Sequence[Any], grad_scale: float, stages: Stages) -> StepResult:
        """A call that judges counts as a step. Each weight is then to be updated once."""
        if stages.judge:
            self.refresh()
        batch, plan = self._replay.find(
            stages,
            grads,
            lambda: self._gather(grads, stages),
            lambda plan, batch: self._add_step(plan, batch.placed, stages),
        )
        judge = self.judge
        if stages.judge:
            self._write_numbers(1.0 if judge.active else grad_scale)
        plan.started = False
        try:
            plan.run(batch, judge.arguments(grad_scale), self.roster.weights, *judge.batches)
        finally:  # After Ctrl-C the count must agree with what the device does.
            if plan.started and stages.judge:
                self._attempts += 1
                self._verdict = plan.cell
        return StepResult(plan.cell) if plan.cell else _UNJUDGED

    def rewrite(self, template: str) -> None:
        """Change every weight by a rule that has no gradient and takes no step."""

        def passes(profile: Profile, variant: Variant) -> Sequence[Pass]:
            dtype = variant.weight.format.dtype
            structure = self.roster.groups[0].structure._replace(averages=False)
            rule = rule_of(template, structure, dtype, matrix=False)
            return rewrite_of(profile, variant, rule)

        self.refresh()
        self._write_numbers(1.0)
        everyone = dict.fromkeys(range(len(self.roster.members)))
        # Another seed, lest the weights round as they did in the last step.
        plan = planned(
            self._stream, lambda new: self._add_updates(new, everyone, passes, ~self.seed)
        )
        plan.run(self.roster.weights, {})

    def source(self) -> str:
        """The kernels of a step whose gradients are stored as the weights are."""
        self.refresh()
        grads = self.roster.weights.placed
        plan = planned(self._stream, lambda new: self._add_step(new, grads, Stages()), dry=True)
        texts = (source.text for source in plan.sources)
        return f"\n// {'=' * 77}\n\n".join(dict.fromkeys(texts))

    def _write_numbers(self, grad_scale: float) -> None:
        wanted = (self.steps if self._scheduled else 0, grad_scale)
        if wanted != self._written:
            self._numbers.update(self.roster.groups, *wanted)
            self._written = wanted

    def _gather(self, grads: Sequence[Any], stages: Stages) -> Batch:
        batch, described = Batch(self._stream), []
        for member, array in zip(self.roster.members, grads, strict=True):
            weight = member.weight
            if array is None:
                if self._require_grads and stages.judge:
                    raise ValueError(
                        f"{weight.label} has no gradient; give it one, or pass missing_grad='skip'"
                    )
                batch.skip()
                continue
            label = weight.label.replace("params", "grads", 1)
            grad = describe(self._stream, label, array, writes=stages.zero)
            require_shape(grad, weight.layout.shape, "its weight")
            described.append(grad)
            batch.add(grad, weight.layout.order, writes=stages.zero)
        self.roster.occupied.refuse(described, "pass a copy of the gradient")
        return batch

    def _add_step(self, plan: Plan, grads: Sequence[Placed | None], stages: Stages) -> None:
        present = {index: grad for index, grad in enumerate(grads) if grad}
        if stages.judge and self.judge.active:
            self.judge.add(plan, present.values(), self.roster.widest)
        if stages.update:
            self._add_updates(plan, dict(present), passes_of, self.seed)
        if stages.zero:  # Not in the update: weights may share a gradient, and it may be skipped.
            maps.add_in_place(plan, "zero", dict.fromkeys(present.values()))

    def _add_updates(
        self,
        plan: Plan,
        grads: dict[int, Placed | None],
        passes: Callable[[Profile, Variant], Sequence[Pass]],
        seed: int,
    ) -> None:
        roster, weights = self.roster, self.roster.weights.present
        variants: dict[Variant, list[jobs.Work]] = defaultdict(list)
        for index, grad in grads.items():
            member, weight = roster.members[index], weights[index]
            variant = Variant(
                member.recipe,
                replace(elements.users("p", weight), format=member.recipe.weight),
                elements.users("g", grad) if grad else None,
                roster.widest if grad and self.judge.active else None,
            )
            places = {
                "p": roster.weights.fixed(weight.place),
                "g": grad.place if grad else NOWHERE,
                "numbers": self._numbers.place(member),
                "verdict": self.judge.place,
            }
            variants[variant].append(jobs.work_for(member, seed, places))
        for variant, works in variants.items():
            jobs.add_passes(plan, passes(plan.profile, variant), works)
