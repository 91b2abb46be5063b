"""The kinds of pass. Each adds itself to a plan, for tensors that share its kernel.

A tensor's job goes from pass to pass, and gathers the scratch memory and sizes that they need.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from clopt._launch.kernel import Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job, groups_of
from clopt._ops import norm
from clopt._ops.collectives import Totals
from clopt._ops.elementwise import partial_bytes
from clopt._rules.axes import LINES, Axis, axis_of
from clopt._rules.declare import Level
from clopt._tensors.shards import Cuts


@dataclass(frozen=True)
class Pass:
    kernel: Kernel
    sums: tuple[str, ...] = field(default=(), kw_only=True)  # its operands that are partial sums

    def add(self, plan: Plan, jobs: Sequence[Job], cuts: Cuts = ()) -> None:
        """Each job's units are its tensor's elements. With `cuts`, the tensors are shards."""
        raise NotImplementedError

    def _add(self, plan: Plan, jobs: Sequence[Job], units: list[int], sizes: list[int]) -> None:
        """An operand that no earlier pass had is new scratch memory, of these sizes."""
        alignment = 16 * self.kernel.arithmetic.itemsize
        for operand in self.kernel.operands:
            if jobs and operand.name not in jobs[0].views:
                for job, view in zip(jobs, plan.scratch(sizes, alignment), strict=True):
                    job.views[operand.name] = view
        plan.add(self.kernel, (Job(n, *job[1:]) for job, n in zip(jobs, units, strict=True)))


@dataclass(frozen=True)
class TensorPass(Pass):
    """Runs a section once for each tensor."""

    advances: bool  # It counts the step, which is all that an empty tensor does.

    def add(self, plan: Plan, jobs: Sequence[Job], cuts: Cuts = ()) -> None:
        if cuts and self.sums:
            self._add_up(plan, jobs, cuts)
        runs = [self.advances or job.units > 0 or job.fields["numel"] > 0 for job in jobs]
        self._add(plan, jobs, list(map(int, runs)), [])

    def _add_up(self, plan: Plan, jobs: Sequence[Job], cuts: Cuts) -> None:
        """Replace each shard's partial results by one for the whole tensor."""
        wide, each = self.kernel.arithmetic, list(product(jobs, self.sums))
        totals = Totals(plan, [partial_bytes(wide) // wide.itemsize] * len(each), wide)
        sources = []
        for (job, name), total in zip(each, totals.views, strict=True):
            count = job.fields["partials_count"]
            sources.append((job.views[name] if count else total, count))
            job.views[name] = total
        for job in jobs:
            job.fields["partials_count"] = 1
        norm.add_each_total(plan, sources, wide, totals.views)
        totals.add_up(cut.ranks for cut in cuts)


@dataclass(frozen=True)
class ElementPass(Pass):
    """Runs the sections per element, and stores or else sums."""

    def add(self, plan: Plan, jobs: Sequence[Job], cuts: Cuts = ()) -> None:
        counts = [groups_of(self.kernel, job, job.units) for job in jobs]
        for job, count in zip(jobs, counts, strict=True):
            job.fields["partials_count"] = count
        size = partial_bytes(self.kernel.arithmetic)
        self._add(plan, jobs, [job.units for job in jobs], [count * size for count in counts])


@dataclass(frozen=True)
class LinePass(Pass):
    """Runs a section once for each row, column or matrix."""

    level: Level

    def add(self, plan: Plan, jobs: Sequence[Job], cuts: Cuts = ()) -> None:
        jobs, axes = [job for job in jobs if job.fields["numel"]], []
        for job in jobs:
            layout = job.views["p"].layout
            for level in LINES:  # By these an element finds its row, column and matrix.
                length, inner, _ = axis_of(level, layout)
                job.fields.update({f"{level}_length": length, f"{level}_inner": inner})
            axes.append(axis := axis_of(self.level, layout))
            parts = axis.parts(self.kernel.shape.width)
            job.fields.update(length=axis.length, inner=axis.inner, parts=parts)
        if self.sums:
            self._add_up(plan, jobs, axes, cuts)
        work = list(map(self._work, axes))
        itemsize = self.kernel.arithmetic.itemsize
        self._add(plan, jobs, [units for units, _ in work], [n * itemsize for _, n in work])

    def _add_up(self, plan: Plan, jobs: Sequence[Job], axes: Sequence[Axis], cuts: Cuts) -> None:
        """If the lines are cut, replace each one's partial sums by one for the whole line."""
        summed, whole = (-1, "columns") if self.level == "row" else (-2, "rows")
        if not (groups := [cut.ranks for cut in cuts if cut.axis == summed]):
            return
        each = list(product(zip(jobs, axes, strict=True), self.sums))
        totals, adding = Totals(plan, [a.lines for (_, a), _ in each], self.kernel.arithmetic), []
        for ((job, axis), name), total in zip(each, totals.views, strict=True):
            views = {"parts": job.views[name] if job.units else total, "into": total}
            adding.append(Job(axis.lines, views, dict(job.fields)))
            job.views[name] = total
        for job in jobs:
            job.fields.update(length=job.fields[whole], parts=1)
        operands = Operand("parts", "scalar"), Operand("into", "scalar", writes=True)
        sizes = self.kernel.arithmetic, self.kernel.shape, self.kernel.chunk
        kernel = Kernel("step/add_parts.cl.j2", "add_parts", *sizes, operands, ("inner", "parts"))
        plan.add(kernel, adding)
        totals.add_up(groups)

    def _work(self, axis: Axis) -> tuple[int, int]:
        """Its units, and how many numbers it writes."""
        return axis.lines, axis.lines


class AxisPass(LinePass):
    """Takes the partial sums that such a section needs."""

    def _work(self, axis: Axis) -> tuple[int, int]:
        width = self.kernel.shape.width
        return axis.tasks(width), axis.lines * axis.parts(width)
