"""The step: from a list of gradients to enqueued kernels.

It begins with all that can fail, and plans each bucket. The buckets then run, and the step is
counted, as one change.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from clopt._change import Action
from clopt._errors import Error
from clopt._launch.cache import PlanCache
from clopt._launch.plan import Plan, planned
from clopt._launch.result import Latest
from clopt._launch.run import Run
from clopt._ops import maps
from clopt._ops.norm import verdict_dtype
from clopt._ops.orthogonalize import Workspace
from clopt._optim.capture import Graphs, require_no_schedule
from clopt._optim.clipping import Clipping, StepResult
from clopt._optim.stall import Stall
from clopt._optim.updates import Updates
from clopt._params.param import Param
from clopt._params.params import Params
from clopt._programs.source import Source
from clopt._rules.tensor_rule import TensorRule, sections_of
from clopt._tensors.bindings import Bindings
from clopt._tensors.tensor import Addresses, describe, require_shape
from clopt._tensors.view import View


class _Parts(NamedTuple):
    """Of a step, those that one plan does."""

    clips: bool = True
    updates: bool = True
    zeroes: bool = False
    counts: bool = False  # on the device


_NO_RESULT = StepResult(None)


class Stepper:
    def __init__(self, params: Params, clipping: Clipping, require_grads: bool) -> None:
        self.clipping, self._params, self._require_grads = clipping, params, require_grads
        self._version = -1
        self._workspace: Workspace | None = None  # It outlives plans.
        self.graphs: Graphs | None = None
        self._stall = Stall()

    def step(
        self, grads: Any, grad_scale: float, zero_grads: bool, ends: bool = True
    ) -> StepResult:
        """Unless it `ends` the step, it is one bucket of a step that is yet to be counted."""
        params, progress = self._params, self._params.progress
        self._catch_up()
        params.require_own_weights()
        if not progress.training:
            raise Error("the weights are in their form for evaluation; call train() first")
        grads = grads if isinstance(grads, Addresses) else params.in_order(grads)
        if params.device.capturing():
            return self._capture(grads, grad_scale, zero_grads)
        # A sum over all tensors has to be taken before any bucket can be updated.
        if len(params.framework.buckets) <= 1 or self._updates.across:
            first = self._run(grads, _Parts(zeroes=bool(zero_grads)), grad_scale)
            actions = self._around(first)
        else:
            first = self._run(grads, _Parts(updates=False), grad_scale)
            actions = first.actions() + self._in_buckets(grads, grad_scale, zero_grads)
        self._updates.numbers.update(params, 1.0 if self.clipping.active else grad_scale)
        verdict = first.result
        result = StepResult(verdict) if verdict else _NO_RESULT
        tried, last_verdict = progress.count
        count = tried + ends, verdict if self.clipping.skips else last_verdict
        actions.append(partial(setattr, progress, "count", count))
        params.commit(actions, self._notice(grads, result), first.started)
        if verdict and not self.graphs:  # With a graph, to read any result is to wait.
            self._stall.note(verdict)
        return result

    def _in_buckets(self, grads: Any, grad_scale: float, zero_grads: bool) -> list[Action]:
        actions, parts = [], _Parts(clips=False, zeroes=bool(zero_grads))
        for indices, before, after in self._params.framework.buckets:
            own = list(map({k: grads[k] for k in indices}.get, range(len(grads))))
            actions += [before, *self._run(own, parts, grad_scale).actions(), after]
        return actions

    def set_max_norm(self, max_norm: float | None) -> None:
        if (max_norm is None) != (self.clipping.max_norm is None):
            self.drop_plans()
        self.clipping.max_norm = max_norm

    def drop_plans(self) -> None:
        """For a change after which a step has other passes."""
        self._version = -1

    @property
    def gradient_norms(self) -> Any:
        """For a framework that `keeps_norms`: an array with one for each weight."""
        return self._updates.gradient_norms[1]

    def _capture(self, grads: Any, grad_scale: float, zero_grads: bool) -> StepResult:
        """The graph gets a plan, addresses and numbers that no other step will rewrite."""
        params, clipping = self._params, self.clipping
        require_no_schedule(params.groups)
        graphs = self.graphs = self.graphs or Graphs(params.device)
        try:
            self._start_afresh()
            run = self._run(grads, _Parts(zeroes=bool(zero_grads), counts=True), grad_scale)
            self._updates.numbers.update(params, 1.0 if clipping.active else grad_scale)
        finally:
            self._version = -1  # So the next step starts afresh too.
        verdict = Latest(
            params.device, clipping.verdict.memory[0], verdict_dtype(self._updates.widest)
        )
        result = StepResult(verdict) if clipping.active else _NO_RESULT
        graphs.keep(run, params)
        params.progress.replayed = graphs.replays, verdict
        params.commit(run.actions(), self._notice(grads, result), run.started)
        return result

    def _notice(self, grads: Any, result: StepResult) -> Action:
        which = grads.layouts if isinstance(grads, Addresses) else grads
        return partial(self._params.framework.weights_changed, which, result)

    def change_mode(self, training: bool, template: str) -> None:
        """Change every weight by a rule that has no gradient and takes no step."""
        params = self._params
        self._catch_up()
        if params.progress.training == training:
            return
        params.require_own_weights()
        params.device.refuse_capture()
        structure = params.groups[0].structure._replace(averages=False)

        def rule_of(param: Param) -> TensorRule:
            sections = sections_of(template, structure, param.weight.layout.dtype, matrix=False)
            return replace(param.rule, sections=sections)

        everyone = dict.fromkeys(k for k, param in enumerate(params.all) if not param.frozen)
        # Another seed, lest the weights round as they did in the last step.
        seed = ~params.progress.seed
        plan = planned(
            params.device, lambda new: self._updates.add(new, everyone, seed, None, rule_of)
        )
        self._updates.numbers.update(params, 1.0)
        run = Run(plan, self._updates.weights, {})
        actions = self._around(run)
        actions.append(partial(setattr, params.progress, "training", training))
        notice = partial(params.framework.weights_changed, params.all, None)
        params.commit(actions, notice, run.started)

    def sources(self) -> list[tuple[Source, tuple[str, ...]]]:
        """The kernels of a step whose gradients are stored as the weights are."""
        self._catch_up()
        grads = {
            k: view
            for k, view in enumerate(self._updates.weights.views)
            if not self._params.all[k].frozen
        }
        plan = planned(self._params.device, lambda new: self._fill(new, grads, _Parts()), dry=True)
        return plan.sources

    def _catch_up(self) -> None:
        params = self._params
        params.refresh()
        if self._version != params.version:
            self._start_afresh()

    def _start_afresh(self) -> None:
        params = self._params
        self._updates = Updates(params, self._workspace)
        self._workspace = self._updates.workspace
        addresses, buckets = self._updates.weights.addresses, params.framework.most_buckets
        self._plans = PlanCache(params.device, addresses, params.occupied, buckets)
        self._version = params.version

    def _around(self, run: Run) -> list[Action]:
        """The actions of a run that takes in all buckets."""
        buckets = self._params.framework.buckets
        return [*[b.before for b in buckets], *run.actions(), *[b.after for b in buckets]]

    def _run(self, grads: Sequence[Any] | Addresses, parts: _Parts, grad_scale: float) -> Run:
        def fill(plan: Plan, views: list[View]) -> None:
            each = grads.layouts if isinstance(grads, Addresses) else grads
            present = [index for index, grad in enumerate(each) if grad is not None]
            self._fill(plan, dict(zip(present, views, strict=True)), parts)

        gather, trusted = partial(self._gather, grads, parts), self._params.framework.watches_arrays
        purpose = parts, *self._updates.settings().values()
        found = self._plans.find(purpose, grads, gather, fill, trusted)
        arguments = self.clipping.arguments(grad_scale)
        return Run(*found, arguments, self._updates.weights, *self.clipping.bindings)

    def _gather(self, grads: Sequence[Any] | Addresses, parts: _Parts, bindings: Bindings) -> None:
        arrays = grads.arrays(bindings.device) if isinstance(grads, Addresses) else grads
        described = []
        for param, array in zip(self._params.all, arrays, strict=True):
            weight = param.weight
            if array is not None:
                label = weight.label.replace("params", "grads", 1)
                described.append(
                    grad := describe(bindings.device, label, array, writes=parts.zeroes)
                )
                require_shape(grad, weight.layout.shape, "its weight")
                bindings.add(grad, weight.layout.order, writes=parts.zeroes)
            elif self._require_grads and parts.clips and not param.frozen:
                raise ValueError(
                    f"{weight.label} has no gradient; give it one, or pass missing_grad='skip'"
                )
        self._params.occupied.refuse(described, "pass a copy of the gradient")

    def _fill(self, plan: Plan, grads: dict[int, View], parts: _Parts) -> None:
        if parts.clips and self.clipping.active:
            self.clipping.add(plan, self._params, grads, self._updates.widest)
        if parts.updates and self._params.framework.keeps_norms:
            self._updates.add_gradient_norms(plan, grads)
            plan.harmless = len(plan.commands)
        if parts.updates:
            verdict = self.clipping.verdict if self.clipping.active else None
            self._updates.add(plan, grads, self._params.progress.seed, verdict)
        if parts.zeroes:  # Not in the update: weights may share a gradient, and it may be skipped.
            maps.add_in_place(plan, "zero", dict.fromkeys(grads.values()))
        if parts.counts and self.graphs:
            self.graphs.add_count(plan)
