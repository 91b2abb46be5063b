"""The gradients' global norm, and what follows from it. Nothing here waits for the device."""

from collections.abc import Iterable
from functools import cache, lru_cache

import numpy as np

from clopt._dtypes import DType
from clopt._launch import elements
from clopt._launch.batch import Placed
from clopt._launch.elements import Partials, Reduction, Sum, Variable
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.place import Place
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._launch.result import Scalar
from clopt._runtime.profile import Profile, Shape

VERDICT_BYTES = 48


@cache
def verdict_dtype(arithmetic: DType) -> DType:
    """`Verdict` of kernels/lib/verdict.cl.j2."""
    numbers = [(name, arithmetic) for name in ("norm", "unit", "rescale", "factor")]
    return np.dtype([("skipped", np.int64), ("skips", np.int64), *numbers])


class Norm(Scalar):
    def __float__(self) -> float:
        verdict = self._cell.read()
        return float(verdict["norm"]) * float(verdict["unit"])


@lru_cache(256)
def _norm_kernel(profile: Profile, arithmetic: DType, g: Variable, kind: Reduction) -> Kernel:
    sums = [Sum("magnitude", kind)]
    return elements.declare(profile, "grads/norm.cl.j2", "norm", arithmetic, [g], sums=sums)


def add_norm(plan: Plan, grads: Iterable[Placed], arithmetic: DType, kind: Reduction) -> Partials:
    work = [
        (
            _norm_kernel(plan.profile, arithmetic, elements.users("g", grad), kind),
            Job(grad.layout.size, [grad.place]),
        )
        for grad in grads
    ]
    return elements.add_reducing(plan, work, arithmetic)


def add_total(
    plan: Plan,
    partials: Partials,
    arithmetic: DType,
    into: Place,
    *,
    template: str = "total.cl.j2",
    kind: Reduction = "sum",
    arguments: tuple[Argument, ...] = (),
    **context: object,
) -> None:
    """Combine partial results in one work-group. The template says what becomes of the total."""
    profile = plan.profile
    kernel = Kernel(
        template,
        "total",
        arithmetic,
        Shape(profile.group_of(profile.max_group), 4),
        1,
        (Operand("partials", "scalar4"), Operand("into", "scalar4", writes=True)),
        ("partials_count",),
        arguments,
        (("kind", kind), *context.items()),
    )
    plan.add(kernel, [Job(1, [partials.place, into], [partials.count])])


def add_verdict(
    plan: Plan,
    partials: Partials,
    arithmetic: DType,
    verdict: Place,
    *,
    kind: Reduction = "norm",
    skips: bool = True,
    scales: bool = False,
) -> None:
    """Write a `Verdict` for later kernels, and a copy into the buffer `result`."""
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
        judged=arithmetic,
        skips=skips,
        scales=scales,
    )
