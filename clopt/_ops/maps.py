"""Running a small elementwise template of kernels/grads over many of a user's tensors."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from clopt._devices.profile import Profile
from clopt._dtypes import C_TYPES, DType, arithmetic
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops import elementwise
from clopt._ops.elementwise import Variable, users
from clopt._tensors.view import View


@lru_cache(256)
def _kernel(
    profile: Profile,
    name: str,
    variables: tuple[Variable, ...],
    arguments: tuple[str, ...],
    verdict_type: DType | None = None,
) -> Kernel:
    return elementwise.declare(
        profile,
        f"grads/{name}.cl.j2",
        name,
        arithmetic(*(variable.format.dtype for variable in variables)),
        variables,
        operands=[] if verdict_type is None else [Operand("verdict", "Verdict")],
        arguments=[Argument(argument) for argument in arguments],
        context={"verdict_type": None if verdict_type is None else C_TYPES[verdict_type]},
    )


def add_in_place(
    plan: Plan,
    name: str,
    grads: Iterable[View],
    arguments: tuple[str, ...] = (),
    verdict: tuple[View, DType | None] = (View(), None),
) -> None:
    """Rewrite each tensor, which the template calls `g`."""
    work = []
    for grad in grads:
        g = users("g", grad, reads=name != "zero", writes=True)
        job = Job(grad.layout.size, {"g": grad, "verdict": verdict[0]}, {})
        work.append((_kernel(plan.profile, name, (g,), arguments, verdict[1]), job))
    elementwise.add_all(plan, work)


def add_pairs(plan: Plan, name: str, targets: Sequence[View], sources: Sequence[View]) -> None:
    """Run "copy", or "accumulate" with its argument `scale`, on pairs in the same order."""
    adds = name == "accumulate"
    work = []
    for target, source in zip(targets, sources, strict=True):
        variables = users("source", source), users("target", target, reads=adds, writes=True)
        job = Job(source.layout.size, {"source": source, "target": target}, {})
        work.append((_kernel(plan.profile, name, variables, ("scale",) * adds), job))
    elementwise.add_all(plan, work)
