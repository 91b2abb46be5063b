"""Declaring kernels on the skeleton kernels/elements.cl.j2: load, compute, store and sum."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from clopt._dtypes import C_TYPES, DType
from clopt._launch import formats
from clopt._launch.batch import Placed
from clopt._launch.formats import Format
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.place import Place
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._runtime.profile import Profile

Reduction = Literal["sum", "norm", "max"]


@dataclass(frozen=True)
class Variable:
    """A value for each element, which the kernel's body sees as a vector of this name."""

    name: str
    format: Format
    reads: bool = True
    writes: bool = False
    users: bool = False  # its first plane is a user's tensor
    strided: bool = False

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
            for plane in self.format.planes
        )


class Sum(NamedTuple):
    """A reduction of the body's vector `name`. Each work-group writes one partial result."""

    name: str
    kind: Reduction


@lru_cache(1024)
def _users(name: str, dtype: DType, strided: bool, reads: bool, writes: bool) -> Variable:
    return Variable(name, formats.plain(dtype), reads, writes, users=True, strided=strided)


def users(name: str, tensor: Placed, *, reads: bool = True, writes: bool = False) -> Variable:
    """The variable for a user's tensor, as it is stored."""
    return _users(name, tensor.layout.dtype, tensor.place.dims is not None, reads, writes)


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
    """A job's places are the variables' planes, then `operands`, then the sums' partials."""
    shape = profile.shape(
        max(2, *(variable.format.dtype.itemsize for variable in variables)),
        max(variable.format.block if variable.writes else 1 for variable in variables),
        len(sums),
    )
    partials = [
        Operand(f"{total.name}_partials", "scalar4", True, partial_bytes(arithmetic), shape.chunk)
        for total in sums
    ]
    planes = [operand for variable in variables for operand in variable.operands]
    return Kernel(
        template,
        name,
        arithmetic,
        shape,
        shape.chunk,
        (*planes, *operands, *partials),
        tuple(fields),
        tuple(arguments),
        (("variables", tuple(variables)), ("sums", tuple(sums)), *(context or {}).items()),
        rough,
    )


class Partials(NamedTuple):
    """Work-groups' partial results, one after another."""

    place: Place
    count: int  # type: ignore[assignment]


def add_all(plan: Plan, work: Iterable[tuple[Kernel, Job]], piece: int = 0) -> None:
    for kernel, jobs in _by_kernel(work).items():
        plan.add(kernel, jobs, piece)


def add_reducing(
    plan: Plan, work: Sequence[tuple[Kernel, Job]], arithmetic: DType, piece: int = 0
) -> Partials:
    """Add jobs of kernels that have one sum, whose partials all belong to one result."""
    size = partial_bytes(arithmetic)
    groups = [-(-job.count // kernel.chunk) for kernel, job in work]
    buffer = plan.stream.allocate(max(sum(groups), 1) * size)
    placed, offset = [], 0
    for (kernel, job), count in zip(work, groups, strict=True):
        placed.append((kernel, job._replace(places=[*job.places, Place((buffer,), offset)])))
        offset += count * size
    add_all(plan, placed, piece)
    return Partials(Place((buffer,)), sum(groups))


def _by_kernel(work: Iterable[tuple[Kernel, Job]]) -> dict[Kernel, list[Job]]:
    # Hashing a declaration is slow, and most tensors have the very same one.
    by_identity: dict[int, tuple[Kernel, list[Job]]] = {}
    for kernel, job in work:
        if job.count:
            by_identity.setdefault(id(kernel), (kernel, []))[1].append(job)
    grouped: dict[Kernel, list[Job]] = defaultdict(list)
    for kernel, jobs in by_identity.values():
        grouped[kernel] += jobs
    return grouped
