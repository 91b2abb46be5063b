"""The step: from a list of gradients to enqueued kernels.

All that can fail comes first: checking the gradients, and finding or making a plan. Enqueueing the
kernels and counting the step are then one change, which is made whole or not at all.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from clopt import _checks
from clopt._change import Action
from clopt._devices.arrays import FrameworkArray
from clopt._errors import Error
from clopt._launch.cache import PlanCache
from clopt._launch.plan import Plan, planned
from clopt._launch.result import Latest, Result
from clopt._launch.run import Run
from clopt._ops import maps, rows
from clopt._ops.norm import verdict_dtype
from clopt._ops.orthogonalize import Workspace
from clopt._ops.rows import Sparse
from clopt._optim import sparse
from clopt._optim.across import rule_across
from clopt._optim.capture import Graphs, require_no_schedule
from clopt._optim.clipping import Clipping, StepResult
from clopt._optim.gradients import Gradients, arrays_of, bind, by_weight, has_unchecked_indices
from clopt._optim.sparse import WithRows
from clopt._optim.stall import Stall
from clopt._optim.strays import Strays
from clopt._optim.updates import Updates
from clopt._params.backend import Backend, Owner
from clopt._params.param import Param
from clopt._params.params import NewGroup, Params
from clopt._params.progress import Progress
from clopt._params.shared import SharedState
from clopt._programs.source import Source
from clopt._rules.declare import Declaration
from clopt._rules.tensor_rule import TensorRule, sections_of
from clopt._tensors.bindings import Bindings
from clopt._tensors.view import View

# The limit for a step of gradient release. Each bucket takes time in proportion to all weights.
MOST_BUCKETS = 64


class _Stages(NamedTuple):
    """Which stages of a step one plan does."""

    clips: bool = True
    updates: bool = True
    zeroes: bool = False
    counts: bool = False  # on the device
    beside: bool = False  # Offloaded state is updated while the backward pass goes on.


_NO_RESULT = StepResult(None)


class Stepper:
    """Takes the steps of one `Params`. The caller first has that take up the user's edits."""

    def __init__(
        self,
        declaration: Declaration,
        backend: Backend,
        owner: Owner,
        groups: Sequence[NewGroup],
        settings: Mapping[str, Any],
    ) -> None:
        """`settings` has a value for each keyword that holds for the whole optimizer."""
        seed = _checks.integer("seed", settings["seed"], -(2**63), 2**64 - 1)
        missing = _checks.choice("missing_grad", settings["missing_grad"], ("skip", "error"))
        self.clipping = Clipping(
            backend.device,
            settings["max_grad_norm"],
            settings["scaler"],
            settings["skip_nonfinite"],
        )
        shared = SharedState(backend.device, declaration)
        progress = Progress(declaration.name, seed, self.clipping.scaler, shared)
        self.params = Params(declaration, backend, owner, progress)
        self.params.add(groups)
        if progress.scaler:
            progress.scaler._set_optimizer(self)
        self.graphs: Graphs | None = None
        self.rates: Mapping[int, FrameworkArray] = {}  # by group, those that stay on the device
        # An adapter sets this: it never changes an array in place, so none need be rechecked.
        self.arrays_are_fixed = False
        self._require_grads, self._releases = missing == "error", False
        self._version = -1  # of the params, for which the plans were made
        self._workspace: Workspace | None = None  # It outlives plans.
        self._stall, self.strays = Stall(), Strays(backend.device)

    def step(
        self,
        grads: Gradients,
        grad_scale: float = 1.0,
        zero_grads: bool = False,
        ends: bool = True,
        ready: Callable[[Callable[[], int]], None] | None = None,
    ) -> StepResult:
        """Update the weights that have a gradient.

        With `ends=False`, this is one bucket of gradient release, and no step is counted.
        `ready` is called last before anything changes, and may still raise. It gets a function,
        whose result is the same on ranks whose steps will make the same exchanges.
        """
        params, progress = self.params, self.params.progress
        self._catch_up()
        params.require_own_weights()
        if not progress.training:
            raise Error("the weights are in their form for evaluation; call train() first")
        self.strays.report_without_waiting()
        if params.device.capturing():
            return self._capture(grads, grad_scale, zero_grads)
        # A sum over all tensors has to be taken before any bucket can be updated, other ranks
        # have other buckets, and lookups are to be sorted only once.
        at_once = self._updates.across or self._updates.exchanging or isinstance(grads, WithRows)
        if len(params.backend.buckets) <= 1 or at_once:
            first = self._run(grads, _Stages(zeroes=bool(zero_grads), beside=not ends), grad_scale)
            actions = params.backend.around(first.actions())
        else:
            first = self._run(grads, _Stages(updates=False), grad_scale)
            actions = first.actions() + self._in_buckets(grads, grad_scale, zero_grads)
        self._update_numbers(grad_scale)
        if ready:
            ready(partial(self._signature, grads))
        verdict = first.result
        result = self._result(grads, first, verdict, actions)
        tried, last_verdict = progress.count
        count = tried + ends, verdict if self.clipping.skips else last_verdict
        actions.append(partial(setattr, progress, "count", count))
        params.commit([*actions, self._notice(grads, result)], first.started)
        if verdict and not self.graphs:  # With a graph, to read any result is to wait.
            self._stall.note(verdict)
        return result

    def _result(
        self, grads: Gradients, run: Run, verdict: Result | Latest | None, actions: list[Action]
    ) -> StepResult:
        """If the step searches for stray indices, this adds the action that has them reported."""
        if not (isinstance(grads, WithRows) and has_unchecked_indices(grads)):
            return StepResult(verdict) if verdict else _NO_RESULT
        labels = {index: sparse.label_of(self.params.all[index]) for index in grads.sparse}
        actions.append(partial(self.strays.expect, run, labels))
        return StepResult(verdict, report=self.strays.report)

    def _signature(self, grads: Gradients) -> int:
        """Python's own hash of a string differs from process to process."""
        present, groups = by_weight(grads), self.params.groups
        exchanging = [p for p in self._updates.exchanging if present[p.index] is not None]
        structures = [groups[k].structure for k in sorted({param.group for param in exchanging})]
        facts = self.clipping.active, [param.index for param in exchanging], structures
        return zlib.crc32(repr((facts, list(self._updates.settings().values()))).encode())

    def _update_numbers(self, grad_scale: float) -> None:
        """With clipping, the verdict's factor already includes `grad_scale`."""
        factor = 1.0 if self.clipping.active else grad_scale
        self._updates.numbers.update(self.params, self.rates, factor)

    def _in_buckets(self, grads: Any, grad_scale: float, zero_grads: bool) -> list[Action]:
        actions, stages = [], _Stages(clips=False, zeroes=bool(zero_grads))
        for indices, before, after in self.params.backend.buckets:
            own = list(map({k: grads[k] for k in indices}.get, range(len(grads))))
            actions += [before, *self._run(own, stages, grad_scale).actions(), after]
        return actions

    def set_max_norm(self, max_norm: float | None) -> None:
        if (max_norm is None) != (self.clipping.max_norm is None):
            self._version = -1  # A step now has other passes.
        self.clipping.max_norm = max_norm

    def set_releases(self, releases: bool) -> None:
        """Whether steps come in buckets whose gradients are freed, and so note their norms."""
        self._releases, self._version = releases, -1

    @property
    def gradient_norms(self) -> Any:
        """With gradient release: an array with the norm of each weight's last gradient."""
        return self._updates.gradient_norms[1]

    @property
    def sums_over_tensors(self) -> bool:
        """Whether a step needs all the gradients at once."""
        return self.clipping.active or rule_across(self.params) is not None

    def _capture(self, grads: Any, grad_scale: float, zero_grads: bool) -> StepResult:
        """The graph gets a plan, addresses and numbers that no other step will rewrite."""
        params, clipping = self.params, self.clipping
        require_no_schedule(params.groups)
        graphs = self.graphs = self.graphs or Graphs(params.device)
        try:
            self._start_afresh()
            run = self._run(grads, _Stages(zeroes=bool(zero_grads), counts=True), grad_scale)
            self._update_numbers(grad_scale)
        finally:
            self._version = -1  # So the next step starts afresh too.
        verdict = Latest(
            params.device, clipping.verdict.memory[0], verdict_dtype(self._updates.widest)
        )
        graphs.keep(params, run, self.rates)
        params.progress.replayed = graphs.replays, verdict
        actions = run.actions()
        result = self._result(grads, run, verdict if clipping.active else None, actions)
        params.commit([*actions, self._notice(grads, result)], run.started)
        return result

    def _notice(self, grads: Any, result: StepResult) -> Action:
        return partial(self.params.owner.weights_changed, by_weight(grads), result)

    def change_mode(self, training: bool, template: str) -> None:
        """Change every weight by a rule that has no gradient and takes no step."""
        params = self.params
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
        # Another seed, so that the weights do not round as they did in the last step.
        seed = ~params.progress.seed
        plan = planned(
            params.device, lambda new: self._updates.add(new, everyone, seed, None, rule_of)
        )
        self._updates.numbers.update(params, self.rates, 1.0)
        run = Run(plan, self._updates.weights, {})
        params.commit_to_weights(run, partial(setattr, params.progress, "training", training))

    def sources(self) -> list[tuple[Source, tuple[str, ...]]]:
        """The kernels of a step whose gradients are stored as the weights are."""
        self._catch_up()
        grads = {
            k: view
            for k, view in enumerate(self._updates.weights.views)
            if not self.params.all[k].frozen
        }
        fill = partial(self._fill, dense=grads, by_rows={}, stages=_Stages())
        return planned(self.params.device, fill, dry=True).sources

    def compile(self) -> None:
        """Compile now the kernels that a step is likely to need."""
        with self.params.device.compiling():
            for source, flags in self.sources():
                self.params.device.compile(source, *flags)

    def _catch_up(self) -> None:
        self.params.require_whole()
        if self._version != self.params.version:
            self._start_afresh()

    def _start_afresh(self) -> None:
        params = self.params
        self._updates = Updates(params, self._workspace)
        self._workspace = self._updates.workspace
        addresses, buckets = self._updates.weights.addresses, MOST_BUCKETS if self._releases else 1
        self._plans = PlanCache(params.device, addresses, params.occupied, buckets)
        self._version = params.version

    def _run(self, grads: Gradients, stages: _Stages, grad_scale: float) -> Run:
        arrays, arguments = arrays_of(grads), self.clipping.arguments(grad_scale)
        tables, searches = [], has_unchecked_indices(grads)
        if isinstance(grads, WithRows):
            tables = [sparse.table_of(self.params, *each) for each in grads.sparse.items()]
            arguments |= self._updates.scratch.arguments(tables, grads.sparse.values())

        def fill(plan: Plan, views: list[View]) -> None:
            dense = by_weight(arrays)[: len(self.params.all)]
            present = [index for index, grad in enumerate(dense) if grad is not None]
            in_plan = sparse.in_plan(tables, views[len(present) :])
            self._fill(plan, dict(zip(present, views, strict=False)), in_plan, stages, searches)

        def gather(bindings: Bindings) -> None:
            requires_all = self._require_grads and stages.clips
            bind(bindings, self.params, grads, zeroes=stages.zeroes, requires_all=requires_all)

        purpose = stages, searches, *tables, *self._updates.settings().values()
        found = self._plans.find(purpose, arrays, gather, fill, self.arrays_are_fixed)
        return Run(*found, arguments, self._updates.weights, *self.clipping.bindings)

    def _fill(
        self,
        plan: Plan,
        dense: dict[int, View],
        by_rows: Mapping[int, Sparse],
        stages: _Stages,
        searches: bool = False,
    ) -> None:
        if tables := list(by_rows.values()):
            rows.add_sums(plan, tables)
            if searches:
                rows.add_stray_search(plan, tables, self.strays.note)
            plan.scratch_only = len(plan.commands)
        if stages.clips and self.clipping.active:
            self.clipping.add(plan, self.params, dense, tables, self._updates.widest)
        if stages.updates and self._releases:
            self._updates.add_gradient_norms(plan, dense)
            plan.scratch_only = len(plan.commands)
        if stages.updates:
            verdict = self.clipping.verdict if self.clipping.active else None
            grads: dict[int, View | Sparse] = {**dense, **by_rows}
            self._updates.add(plan, grads, self.params.progress.seed, verdict, beside=stages.beside)
        if stages.zeroes:  # Not in the update: weights may share a gradient, and it may be skipped.
            maps.add_in_place(plan, "zero", dict.fromkeys(dense.values()))
            rows.add_zeroing(plan, tables)
        if stages.counts and self.graphs:
            self.graphs.add_count(plan)
