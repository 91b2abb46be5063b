"""The kinds of pass. Each adds itself to a plan, for tensors that share its kernel.

A tensor's job goes from pass to pass, and gathers the scratch memory and sizes that they need.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from clopt._launch.kernel import Kernel
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops.elementwise import partial_bytes
from clopt._rules.axes import LINES, Axis, axis_of
from clopt._rules.declare import Level


@dataclass(frozen=True)
class Pass:
    kernel: Kernel

    def add(self, plan: Plan, jobs: Sequence[Job]) -> None:
        """Each job's units are its tensor's elements."""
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

    def add(self, plan: Plan, jobs: Sequence[Job]) -> None:
        self._add(plan, jobs, [int(self.advances or job.units > 0) for job in jobs], [])


@dataclass(frozen=True)
class ElementPass(Pass):
    """Runs the sections per element, and stores or else sums."""

    def add(self, plan: Plan, jobs: Sequence[Job]) -> None:
        counts = [-(-job.units // self.kernel.chunk) for job in jobs]
        for job, count in zip(jobs, counts, strict=True):
            job.fields["partials_count"] = count
        size = partial_bytes(self.kernel.arithmetic)
        self._add(plan, jobs, [job.units for job in jobs], [count * size for count in counts])


@dataclass(frozen=True)
class LinePass(Pass):
    """Runs a section once for each row, column or matrix."""

    level: Level

    def add(self, plan: Plan, jobs: Sequence[Job]) -> None:
        jobs, axes = [job for job in jobs if job.units], []
        for job in jobs:
            layout = job.views["p"].layout
            for level in LINES:  # By these an element finds its row, column and matrix.
                length, inner, _ = axis_of(level, layout)
                job.fields.update({f"{level}_length": length, f"{level}_inner": inner})
            axes.append(axis := axis_of(self.level, layout))
            parts = axis.parts(self.kernel.shape.width)
            job.fields.update(length=axis.length, inner=axis.inner, parts=parts)
        work = list(map(self._work, axes))
        itemsize = self.kernel.arithmetic.itemsize
        self._add(plan, jobs, [units for units, _ in work], [n * itemsize for _, n in work])

    def _work(self, axis: Axis) -> tuple[int, int]:
        """Its units, and how many numbers it writes."""
        return axis.lines, axis.lines


class AxisPass(LinePass):
    """Takes the partial sums that such a section needs."""

    def _work(self, axis: Axis) -> tuple[int, int]:
        width = self.kernel.shape.width
        return axis.tasks(width), axis.lines * axis.parts(width)
