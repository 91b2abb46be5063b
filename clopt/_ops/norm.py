"""The gradients' global norm, and the verdict that follows from it. Nothing here waits."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from clopt._devices.profile import Profile, Shape
from clopt._dtypes import C_TYPES, DType
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops import elementwise, rows
from clopt._ops.elementwise import Sum, SumKind, Variable, users
from clopt._ops.rows import Sparse
from clopt._tensors.view import View

VERDICT_BYTES = 56

Partials: TypeAlias = tuple[View, int]  # where a reduction's partial results are, and how many


def verdict_dtype(arithmetic: DType) -> DType:
    floats = [(name, arithmetic) for name in ("norm", "unit", "rescale", "factor")]
    return np.dtype([*((name, np.int64) for name in ("skipped", "skips", "in_a_row")), *floats])


def norm_in(verdict: Any) -> float:
    return float(verdict["norm"]) * float(verdict["unit"])


@lru_cache(256)
def _norm_kernel(
    profile: Profile, arithmetic: DType, g: Variable, kind: SumKind, narrows: bool
) -> Kernel:
    sums, context = [Sum("magnitude", kind)], {"narrows": narrows}
    return elementwise.declare(
        profile, "grads/norm.cl.j2", "norm", arithmetic, [g], sums=sums, context=context
    )


def add_norm(
    plan: Plan,
    grads: Iterable[View],
    arithmetic: DType,
    kind: SumKind,
    narrowed: Container[View] = (),
    sparse: Iterable[Sparse] = (),
) -> Partials:
    """The norm of all the tensors as one vector. Those in `narrowed` are read as float32."""
    work = [_work(plan, grad, arithmetic, kind, grad in narrowed) for grad in grads]
    work += [rows.norm_work(plan.profile, grad, arithmetic) for grad in sparse]
    return elementwise.add_reducing(plan, work, arithmetic)


def add_each_norm(plan: Plan, tensors: Sequence[View], arithmetic: DType) -> list[Partials]:
    """The L2 norm of each tensor by itself."""
    if not tensors:
        return []
    work = [_work(plan, tensor, arithmetic, "norm", False) for tensor in tensors]
    return elementwise.add_each_reducing(plan, work, arithmetic)[1]


def add_finished_norms(
    plan: Plan, partials: Sequence[Partials], arithmetic: DType, targets: Sequence[View]
) -> None:
    """From what `add_each_norm` returned, write each norm as one number."""
    into = Operand("into", "scalar", writes=True)
    _add_each(plan, partials, arithmetic, targets, "grads/each_norm.cl.j2", "each_norm", into)


def add_each_total(
    plan: Plan, partials: Sequence[Partials], arithmetic: DType, targets: Sequence[View]
) -> None:
    """Add up each tensor's partial results to one."""
    into = Operand("into", "scalar4", writes=True)
    _add_each(plan, partials, arithmetic, targets, "total.cl.j2", "total", into)


def _add_each(
    plan: Plan,
    partials: Sequence[Partials],
    arithmetic: DType,
    targets: Sequence[View],
    template: str,
    name: str,
    into: Operand,
) -> None:
    kernel = combining(template, name, arithmetic, plan.profile.group_of(256), into)
    pairs = zip(partials, targets, strict=True)
    jobs = [Job(1, {"partials": at, "into": to}, {"partials_count": n}) for (at, n), to in pairs]
    plan.add(kernel, jobs)


def _work(
    plan: Plan, grad: View, arithmetic: DType, kind: SumKind, narrows: bool
) -> tuple[Kernel, Job]:
    kernel = _norm_kernel(plan.profile, arithmetic, users("g", grad), kind, narrows)
    return kernel, Job(grad.layout.size, {"g": grad}, {})


def combining(template: str, name: str, arithmetic: DType, group: int, *others: Operand) -> Kernel:
    """A kernel in which one work-group, of `group` items, adds up each job's partial results."""
    operands, context = (Operand("partials", "scalar4"), *others), (("kind", "sum"),)
    shape, fields = Shape(group, 4), ("partials_count",)
    return Kernel(template, name, arithmetic, shape, 1, operands, fields, context=context)


def add_total(
    plan: Plan,
    partials: Partials,
    arithmetic: DType,
    into: View,
    *,
    template: str = "total.cl.j2",
    kind: SumKind = "sum",
    arguments: tuple[Argument, ...] = (),
    output: View | None = None,
    **context: object,
) -> None:
    """Combine partial results in one work-group. The template says what becomes of the total.

    `output` is a number of the caller's, which the template may write too.
    """
    operands = [Operand("into", "scalar4", writes=True)]
    views, fields = {"partials": partials[0], "into": into}, {"partials_count": partials[1]}
    if output is not None:
        operands.append(Operand("output", "scalar", writes=True))
        views["output"] = output
    group = plan.profile.group_of(plan.profile.max_group)
    kernel = combining(template, "total", arithmetic, group, *operands)
    kernel = replace(kernel, arguments=arguments, context=(("kind", kind), *context.items()))
    plan.add(kernel, [Job(1, views, fields)])


def add_verdict(
    plan: Plan,
    partials: Partials,
    arithmetic: DType,
    verdict: View,
    *,
    kind: SumKind = "norm",
    skips: bool = True,
    scales: bool = False,
) -> None:
    """Write the `Verdict` of kernels/lib/verdict.cl.j2 for later kernels, and as the result."""
    arguments = [Argument("result", "Verdict", buffer=True)]
    arguments += [Argument("grad_scale"), Argument("max_norm")]
    if scales:
        arguments += [Argument("scaler", "Scaler", True), Argument("growth_interval", "long")]
        arguments += map(Argument, ("growth_factor", "backoff_factor", "min_scale", "max_scale"))
    add_total(
        plan,
        partials,
        arithmetic,
        verdict,
        template="grads/verdict.cl.j2",
        kind=kind,
        arguments=tuple(arguments),
        verdict_type=C_TYPES[arithmetic],
        skips=skips,
        scales=scales,
    )
    plan.result = verdict_dtype(arithmetic)
