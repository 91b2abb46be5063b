"""Orthogonalizing many matrices, a batch at a time, in a workspace of bounded size.

The caller writes each matrix densely, as its weight lies in memory, and reads the result in the
same form. In between it is tall and padded, which is all that products need to know.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from clopt._devices.profile import Profile, Shape, power_of_two_within
from clopt._dtypes import C_TYPES, DType, arithmetic
from clopt._launch.kernel import Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops.products import Buffers, Products, Stack
from clopt._tensors.layout import Layout, dense_strides
from clopt._tensors.view import View

_MOST_A_BATCH = 2**25  # elements, unless one matrix has more
_MOST_A_MATRIX = 2**31  # Kernels index it in 32 bits.


class Settings(NamedTuple):
    steps: int
    coefficients: tuple[float, float, float]
    eps: float


class Matrix(NamedTuple):
    """A weight with its axes flattened after the first, as lines that follow each other in memory.

    Neither transposing a matrix nor reordering its columns changes what becomes of an element.
    """

    majors: int
    minors: int
    run: int  # elements of a line that are adjacent

    @classmethod
    def of(cls, layout: Layout) -> "Matrix":
        first, run = layout.shape[0], dense_strides(layout.shape, layout.order)[0]
        rest = layout.size // first
        return cls(rest, first, first) if run == 1 else cls(first, rest, run)

    @property
    def padded(self) -> tuple[int, int]:
        """Its length and width when it is tall. cuBLAS is six times slower on other sizes."""
        width, length = sorted(side + -side % 8 for side in (self.majors, self.minors))
        return length, width


def require_room(label: str, matrix: Matrix, dtype: DType, profile: Profile) -> None:
    if math.prod(matrix.padded) > (most := _most_elements(dtype, profile)):
        raise ValueError(
            f"{label} is too large to orthogonalize, which needs it in one buffer, of at most "
            f"{most} elements; split it, or with Muon give its group use_muon=False"
        )


def _most_elements(dtype: DType, profile: Profile) -> int:
    return min(profile.max_buffer // dtype.itemsize, _MOST_A_MATRIX)


class Batch(NamedTuple):
    members: list[int]  # indices of the matrices, in the order of the stacks
    stacks: list[Stack]

    @property
    def sizes(self) -> tuple[int, int]:
        """The elements of its tall matrices, and of its square ones."""
        count, length, width, tall_at, square_at = self.stacks[-1]
        return tall_at + count * length * width, square_at + count * width**2

    def places(self, buffer: object, dtype: DType) -> Iterator[View]:
        for count, length, width, first, _ in self.stacks:
            for k in range(count):
                yield View((buffer,), (first + k * length * width) * dtype.itemsize)


def batches(matrices: Sequence[Matrix], room: tuple[int, int], enough: int) -> list[Batch]:
    """Each fits in the room, or is a lone matrix. It is closed once it has `enough` elements."""
    shapes = [matrix.padded for matrix in matrices]
    shares: list[list[int]] = []
    tall = square = 0
    for index in sorted(range(len(shapes)), key=shapes.__getitem__, reverse=True):
        length, width = shapes[index]
        fits = tall + length * width <= room[0] and square + width**2 <= room[1]
        if not (shares and fits and tall < enough):
            shares.append([])
            tall = square = 0
        shares[-1].append(index)
        tall, square = tall + length * width, square + width**2
    found = []
    for members in shares:
        found.append(batch := Batch(members, []))
        for shape, alike in groupby(members, shapes.__getitem__):
            batch.stacks.append(
                Stack(len(list(alike)), *shape, *(batch.sizes if batch.stacks else (0, 0)))
            )
    return found


class Workspace:
    """Memory that all of an optimizer's plans share. It is sized for these matrices."""

    def __init__(self, products: Products, matrices: Sequence[Matrix]) -> None:
        self.products, self.matrices = products, matrices
        self._kept: dict[DType, tuple[Buffers, tuple[int, int]]] = {}

    def share_out(
        self, plan: Plan, dtype: DType, matrices: Sequence[Matrix]
    ) -> tuple[Buffers, list[Batch]]:
        if dtype not in self._kept:
            room = self._room(_most_elements(dtype, plan.profile))
            sizes = [size * dtype.itemsize for size in room for _ in range(2)]
            buffers = (self.products.allocate(plan.device, size) for size in sizes)
            self._kept[dtype] = Buffers(dtype, *buffers), room
        kept, room = self._kept[dtype]
        return kept, batches(matrices, room, room[0])

    def _room(self, limit: int) -> tuple[int, int]:
        """For batches of about one size: a small last one would leave most of a GPU idle."""
        matrices = [matrix for matrix in self.matrices if math.prod(matrix.padded) <= limit]
        most, total = min(limit, _MOST_A_BATCH), sum(math.prod(m.padded) for m in matrices)
        sizes = [b.sizes for b in batches(matrices, (most, most), -(-total // -(-total // most)))]
        return max(tall for tall, _ in sizes), max(square for _, square in sizes)


def add_normalizers(
    plan: Plan, partials: Sequence[tuple[View, int]], wide: DType, eps: float
) -> list[View]:
    """From the partial results of each matrix's norm, where its `factors` will be."""
    kernel = Kernel(
        "matrices/normalizer.cl.j2",
        "normalizer",
        wide,
        Shape(plan.profile.group_of(256), 4),
        1,
        (
            Operand("partials", "scalar4"),
            Operand("eps", "scalar"),
            Operand("into", "scalar4", True),
        ),
        ("partials_count",),
        context=(("kind", "sum"),),
    )
    least = View((plan.device.constant(np.array([eps], wide)),))
    factors = plan.scratch([4 * wide.itemsize] * len(partials), 4 * wide.itemsize)
    jobs = (
        Job(1, {"partials": view, "eps": least, "into": into}, {"partials_count": count})
        for (view, count), into in zip(partials, factors, strict=True)
    )
    plan.add(kernel, jobs)
    return factors


def add_iteration(
    plan: Plan,
    products: Products,
    buffers: Buffers,
    batch: Batch,
    matrices: Sequence[Matrix],
    factors: Sequence[View],
    settings: Settings,
) -> list[View]:
    """The matrices are in the batch's places of the target. Returns where their results are."""
    _add_arranging(plan, buffers, batch, matrices, factors, inward=True)
    for _ in range(settings.steps):
        products.add(plan, batch.stacks, buffers, settings.coefficients)
        buffers = buffers._replace(source=buffers.target, target=buffers.source)
    _add_arranging(plan, buffers, batch, matrices, factors, inward=False)
    return list(batch.places(buffers.target, buffers.dtype))


def _add_arranging(
    plan: Plan,
    buffers: Buffers,
    batch: Batch,
    matrices: Sequence[Matrix],
    factors: Sequence[View],
    inward: bool,
) -> None:
    side, dtype = _side(plan.profile, buffers.dtype), buffers.dtype
    places = (batch.places(buffer, dtype) for buffer in (buffers.target, buffers.source))
    jobs: dict[bool, list[Job]] = {False: [], True: []}
    for matrix, dense, tall, own in zip(matrices, *places, factors, strict=True):
        length, width = matrix.padded
        views = {"dense": dense, "tall": tall, "factors": own}
        fields = {"length": length, "width": width, **matrix._asdict()}
        jobs[matrix.run != matrix.minors].append(
            Job(-(-length // side) * -(-width // side), views, fields)
        )
    for interleaved, alike in jobs.items():
        kernel = _arranging(plan.profile, dtype, inward, interleaved)
        plan.add(kernel, alike, max(plan.profile.piece // side**2, 1))


def _side(profile: Profile, dtype: DType) -> int:
    across = 16 if profile.serial else power_of_two_within(math.isqrt(profile.group_of(256)))
    return across * (2 if dtype.itemsize == 8 else 4)


@lru_cache(64)
def _arranging(profile: Profile, dtype: DType, inward: bool, interleaved: bool) -> Kernel:
    stored, side = C_TYPES[dtype], _side(profile, dtype)
    context = {"stored": stored, "side": side, "inward": inward, "interleaved": interleaved}
    return Kernel(
        "matrices/arrange.cl.j2",
        "make_tall" if inward else "make_dense",
        arithmetic(dtype),
        Shape(profile.group_of(256), 4),
        1,
        (
            Operand("dense", stored, not inward),
            Operand("tall", stored, inward),
            *[Operand("factors", "scalar4")] * inward,
        ),
        ("length", "width", *Matrix._fields),
        context=tuple(context.items()),
        tile_bytes=side * (side + 1) * arithmetic(dtype).itemsize,
    )
