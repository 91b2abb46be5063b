"""Declaring kernels on the skeleton kernels/elementwise.cl.j2: load, compute, store and sum."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from clopt._devices.profile import Profile
from clopt._dtypes import C_TYPES, DType
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job, groups_of
from clopt._ops import formats
from clopt._ops.formats import Format
from clopt._tensors.view import View

SumKind = Literal["sum", "norm", "max"]


@dataclass(frozen=True)
class Variable:
    """A value for each element, which the kernel's body sees as a vector of this name."""

    name: str
    format: Format
    reads: bool = True
    writes: bool = False
    users: bool = False  # its first plane is a user's tensor
    strided: bool = False
    divisor: str | None = None  # for a format that is a ratio, the variable of the second moment
    summed: bool = False  # It is a sparse gradient, which its walker finds among the rows' sums.

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(
            Operand(
                self.name + plane.suffix,
                C_TYPES[plane.dtype],
                self.writes,
                plane.dtype.itemsize,
                plane.per,
                scattered=self.users and not plane.suffix,
                strided=self.strided and not plane.suffix,
            )
            for plane in (() if self.summed else self.format.planes)
        )

    @property
    def multiplier(self) -> str:
        """An odd factor for its random bits, hashed from its name, so no two round alike."""
        value = 2166136261
        for byte in self.name.encode() * 2:
            value = (value + byte) * 2654435761 % 2**32
        return f"{value | 1:#x}u"


class Sum(NamedTuple):
    """A reduction of the body's vector `name`. Each work-group writes one partial result."""

    name: str
    kind: SumKind

    @property
    def parts(self) -> int:
        """A norm adds up ordinary, huge and tiny squares apart."""
        return 3 if self.kind == "norm" else 1

    @property
    def combines(self) -> str:
        return "max" if self.kind == "max" else "sum"


@lru_cache(1024)
def _users(name: str, dtype: DType, strided: bool, reads: bool, writes: bool) -> Variable:
    return Variable(name, formats.plain(dtype), reads, writes, users=True, strided=strided)


def users(name: str, view: View, *, reads: bool = True, writes: bool = False) -> Variable:
    """The variable for a user's tensor, as it is stored."""
    return _users(name, view.layout.dtype, view.dims is not None, reads, writes)


def partial_bytes(arithmetic: DType) -> int:
    return 4 * arithmetic.itemsize


def declare(
    profile: Profile,
    template: str,
    name: str,
    arithmetic: DType,
    variables: Sequence[Variable],
    *,
    sums: Sequence[Sum] = (),
    operands: Sequence[Operand] = (),
    fields: Sequence[str] = (),
    arguments: Sequence[Argument] = (),
    context: Mapping[str, object] | None = None,
    rough: bool = False,
) -> Kernel:
    """Declare a kernel. Its operands are the variables' planes, `operands`, and sums' partials."""
    written = [variable for variable in variables if variable.writes]
    block = max([variable.format.block for variable in written], default=1)
    random = any(variable.format.random for variable in written)
    widest = max(2, *(variable.format.dtype.itemsize for variable in variables))
    # The longer tiles of stages would cost a sum some of its precision.
    shape = profile.shape(widest, block, len(sums), in_stages=random and not sums)
    planes = [operand for variable in variables for operand in variable.operands]
    partials = [
        Operand(f"{total.name}_partials", "scalar4", True, partial_bytes(arithmetic), shape.chunk)
        for total in sums
    ]
    own = {
        "variables": tuple(variables),
        "sums": tuple(sums),
        "results": (*(variable.name for variable in written), *(total.name for total in sums)),
        "norms": tuple(total for total in sums if total.kind == "norm"),
        "block": block,
        "blocked": tuple(variable for variable in written if variable.format.block > 1),
        "halves": tuple(v for v in written if v.format.block == 1 and v.format.dtype.itemsize == 2),
        "random": random,
        "strided": any(variable.strided for variable in variables),
    }
    return Kernel(
        template,
        name,
        arithmetic,
        shape,
        shape.chunk,
        (*planes, *operands, *partials),
        tuple(fields),
        tuple(arguments),
        tuple({**own, **(context or {})}.items()),
        rough,
    )


def add_all(plan: Plan, work: Iterable[tuple[Kernel, Job]], piece: int = 0) -> None:
    # Hashing a kernel is slow, and most tensors have the very same one.
    by_identity: dict[int, tuple[Kernel, list[Job]]] = {}
    for kernel, job in work:
        by_identity.setdefault(id(kernel), (kernel, []))[1].append(job)
    by_kernel: dict[Kernel, list[Job]] = defaultdict(list)
    for kernel, jobs in by_identity.values():
        by_kernel[kernel] += jobs
    for kernel, jobs in by_kernel.items():
        plan.add(kernel, jobs, piece)


def add_reducing(
    plan: Plan, work: Sequence[tuple[Kernel, Job]], arithmetic: DType, piece: int = 0
) -> tuple[View, int]:
    """Add jobs of kernels whose last operand takes partial results, all of one total.

    Returns where those are, one after another, and how many.
    """
    partials, each = add_each_reducing(plan, work, arithmetic, piece)
    return partials, sum(count for _, count in each)


def add_each_reducing(
    plan: Plan, work: Sequence[tuple[Kernel, Job]], arithmetic: DType, piece: int = 0
) -> tuple[View, list[tuple[View, int]]]:
    """Like `add_reducing`, but in place of their number, it returns each job's place and count."""
    size = partial_bytes(arithmetic)
    counts = [groups_of(kernel, job, job.units) for kernel, job in work]
    (partials,) = plan.scratch([max(sum(counts), 1) * size])
    placed, each, offset = [], [], 0
    for (kernel, job), count in zip(work, counts, strict=True):
        view = View(partials.memory, offset)
        placed.append((kernel, job._replace(views=job.views | {kernel.operands[-1].name: view})))
        each.append((view, count))
        offset += count * size
    add_all(plan, placed, piece)
    return partials, each
