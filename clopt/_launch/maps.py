"""Running a small element-wise template over many of a user's tensors."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from clopt._dtypes import DType, arithmetic
from clopt._launch import elements
from clopt._launch.batch import Placed
from clopt._launch.elements import Variable
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.place import Place
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._runtime.profile import Profile


@lru_cache(256)
def _kernel(
    profile: Profile,
    name: str,
    variables: tuple[Variable, ...],
    numbers: tuple[str, ...],
    judged: DType | None,
) -> Kernel:
    return elements.declare(
        profile,
        f"grads/{name}.cl.j2",
        name,
        arithmetic(*(variable.format.dtype for variable in variables)),
        variables,
        operands=[Operand("verdict", "Verdict")] if judged else [],
        arguments=[Argument(number) for number in numbers],
        context={"judged": judged},
    )


def add_in_place(
    plan: Plan,
    name: str,
    grads: Iterable[Placed],
    numbers: tuple[str, ...] = (),
    verdict: tuple[Place, DType] | None = None,
) -> None:
    """Rewrite each tensor, which kernels/grads/<name>.cl.j2 calls `g`."""
    shared, judged = ([verdict[0]], verdict[1]) if verdict else ([], None)
    work = []
    for grad in grads:
        g = elements.users("g", grad, reads=name != "zero", writes=True)
        kernel = _kernel(plan.profile, name, (g,), numbers, judged)
        work.append((kernel, Job(grad.layout.size, [grad.place, *shared])))
    elements.add_all(plan, work)


def add_pairs(plan: Plan, name: str, targets: Sequence[Placed], sources: Sequence[Placed]) -> None:
    """Run "copy", or "accumulate" with its number `scale`, on pairs placed in the same order."""
    adds = name == "accumulate"
    work = []
    for target, source in zip(targets, sources, strict=True):
        variables = (
            elements.users("source", source),
            elements.users("target", target, reads=adds, writes=True),
        )
        kernel = _kernel(plan.profile, name, variables, ("scale",) * adds, None)
        work.append((kernel, Job(source.layout.size, [source.place, target.place])))
    elements.add_all(plan, work)
