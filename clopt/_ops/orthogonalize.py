"""Orthogonalizing many matrices, a batch at a time, in a workspace of bounded size.

The caller writes each weight's values densely, as that weight lies in memory, and reads the result
in the same form. In between each matrix is tall and padded, which is all that products need.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from clopt._devices.device import Buffer, Device
from clopt._devices.profile import Profile, Shape, power_of_two_within
from clopt._dtypes import C_TYPES, DType, arithmetic
from clopt._launch.kernel import Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops import iteration, norm
from clopt._ops.iteration import Triple
from clopt._ops.norm import Partials
from clopt._ops.products import Buffers, Products, Stack
from clopt._tensors.layout import Layout, dense_strides, dims_of, layout_of
from clopt._tensors.view import View

_MAX_PER_BATCH = 2**25  # elements, unless one weight has more
_MAX_PER_MATRIX = 2**31  # Kernels index it in 32 bits.


class Settings(NamedTuple):
    triples: tuple[Triple, ...]  # the coefficients of each iteration
    eps: float


class Matrix(NamedTuple):
    """Where a matrix's elements are in a weight, as `majors` lines of `minors` numbers.

    Neither transposing a matrix nor reordering its columns changes what becomes of an element.
    """

    majors: int
    minors: int
    pitch: int  # elements from one line to the next
    run: int  # elements of a line that are adjacent
    jump: int  # elements from one such run to the next

    @property
    def padded(self) -> tuple[int, int]:
        """Its length and width when it is tall. cuBLAS is six times slower on other sizes."""
        width, length = sorted(side + -side % 8 for side in (self.majors, self.minors))
        return length, width

    @property
    def is_long(self) -> bool:
        return iteration.gains_by_runs(*self.padded)


class Matrices(NamedTuple):
    """The matrices of one weight. They have one shape, and go through the products together."""

    each: Matrix
    starts: tuple[int, ...]  # of each, in elements from the weight's start

    @classmethod
    def of(cls, layout: Layout, stacked: bool) -> "Matrices":
        """If `stacked`, the last two axes are matrices. Else axes after the first are flattened."""
        shape, strides = layout.shape, dense_strides(layout.shape, layout.order)
        if stacked and len(shape) > 2:
            axes = sorted(zip(strides[-2:], shape[-2:], strict=True))
            (step, minors), (pitch, majors) = axes
            starts = np.tensordot(strides[:-2], np.indices(shape[:-2]), 1).ravel().tolist()
            return cls(Matrix(majors, minors, pitch, minors if step == 1 else 1, step), (*starts,))
        first, run, rest = shape[0], strides[0], layout.size // shape[0]
        if run == 1:
            return cls(Matrix(rest, first, first, first, 0), (0,))
        return cls(Matrix(first, rest, run, run, first * run), (0,))

    @property
    def sizes(self) -> tuple[int, int]:
        """The elements of their tall forms, and of their Gram matrices."""
        length, width = self.each.padded
        return len(self.starts) * length * width, len(self.starts) * width**2

    @property
    def is_tall(self) -> bool:
        """Whether the weight already lies as the products take it, and so as they leave it."""
        majors, minors, pitch, run, _ = self.each
        in_turn = self.starts == tuple(range(0, self.sizes[0], majors * minors))
        return self.each.padded == (majors, minors) and pitch == run == minors and in_turn

    def dtype_of_runs(self, products: Products, dtype: DType) -> DType | None:
        """The dtype in which they iterate on their Gram matrices, or None if they do not."""
        return products.dtype_of_runs(dtype) if self.each.is_long else None

    def work(self, products: Products, dtype: DType, settings: Settings) -> int:
        """About how many multiply-adds they take."""
        runs = iteration.runs(settings.triples, self.dtype_of_runs(products, dtype))
        return self.sizes[0] + len(self.starts) * iteration.multiply_adds(*self.each.padded, runs)

    def within(self, weight: View, dtype: DType) -> list[View]:
        """Where each starts, in a dense copy of the weight."""
        return [View(weight.memory, weight.offset + at * dtype.itemsize) for at in self.starts]


def require_room(label: str, matrices: Matrices, dtype: DType, profile: Profile) -> None:
    if matrices.sizes[0] > (most := _most_elements(dtype, profile)):
        raise ValueError(
            f"{label} is too large to orthogonalize, which needs it in one buffer, of at most "
            f"{most} elements; split it, or with Muon give its group use_muon=False"
        )


def _most_elements(dtype: DType, profile: Profile) -> int:
    return min(profile.max_buffer // dtype.itemsize, _MAX_PER_MATRIX)


class Batch(NamedTuple):
    """The weights that are in the workspace at one time, with those of one shape together."""

    members: list[int]  # their indices
    weights: list[Matrices]

    @property
    def sizes(self) -> tuple[int, int]:
        """The elements of its tall matrices, and of its square ones."""
        return sum(w.sizes[0] for w in self.weights), sum(w.sizes[1] for w in self.weights)

    @property
    def stacks(self) -> list[Stack]:
        stacks, tall, square = [], 0, 0
        for (length, width), alike in groupby(self.weights, lambda weight: weight.each.padded):
            count = sum(len(weight.starts) for weight in alike)
            stacks.append(Stack(count, length, width, tall, square))
            tall, square = tall + count * length * width, square + count * width**2
        return stacks

    def places(self, buffer: object, dtype: DType) -> list[View]:
        """Where each weight starts, in a buffer for tall matrices."""
        *starts, _ = accumulate((weight.sizes[0] for weight in self.weights), initial=0)
        return [View((buffer,), start * dtype.itemsize) for start in starts]


def batches(weights: Sequence[Matrices], room: tuple[int, int], enough: int) -> list[Batch]:
    """Batches that fit in `room`, or hold one weight. Each ends once it has `enough` elements.

    Long matrices take other products than the rest, and so have batches of their own.
    """
    found: list[Batch] = []
    tall = square = 0
    kinds = [(weight.each.is_long, weight.each.padded) for weight in weights]
    for index in sorted(range(len(weights)), key=kinds.__getitem__, reverse=True):
        more_tall, more_square = weights[index].sizes
        fits = tall + more_tall <= room[0] and square + more_square <= room[1]
        alike = found and found[-1].weights[0].each.is_long == weights[index].each.is_long
        if not (alike and fits and tall < enough):
            found.append(Batch([], []))
            tall = square = 0
        found[-1].members.append(index)
        found[-1].weights.append(weights[index])
        tall, square = tall + more_tall, square + more_square
    return found


class Workspace:
    """Memory that all of an optimizer's plans share.

    It is sized for the `weights` that this rank holds, and for any of those that are `gathered`.
    """

    def __init__(
        self, products: Products, weights: Sequence[Matrices], gathered: Sequence[Matrices] = ()
    ) -> None:
        self.products, self.weights, self.gathered = products, weights, gathered
        self._kept: dict[DType, tuple[Buffers, tuple[int, int]]] = {}
        self._mail: dict[int, tuple[Buffer, int]] = {}

    def buffers(self, plan: Plan, dtype: DType) -> tuple[Buffers, tuple[int, int]]:
        """The buffers, and their room for tall and for square matrices."""
        if dtype not in self._kept:
            limit = _most_elements(dtype, plan.profile)
            tall, square = map(max, _room(self.weights, limit), _room(self.gathered, limit))
            sizes = [size * dtype.itemsize for size in (tall, tall, square, square)]
            buffers = (self.products.allocate(plan.device, size) for size in sizes)
            self._kept[dtype] = Buffers(dtype, *buffers), (tall, square)
        return self._kept[dtype]

    def room_for_gathered(self, plan: Plan, dtype: DType) -> tuple[int, int]:
        """Unlike all the room, this is the same on every rank."""
        return _room(self.gathered, _most_elements(dtype, plan.profile))

    def mail(self, device: Device, sizes: Sequence[int]) -> list[Buffer]:
        """Buffers of at least so many bytes, for what goes to and comes from other ranks."""
        for k, size in enumerate(sizes):
            if k not in self._mail or self._mail[k][1] < size:
                self._mail[k] = device.zeros(size), size
        return [self._mail[k][0] for k in range(len(sizes))]


def _room(weights: Sequence[Matrices], limit: int) -> tuple[int, int]:
    """Room for batches of about equal size. A small last one would leave a GPU idle."""
    if not (weights := [weight for weight in weights if weight.sizes[0] <= limit]):
        return 0, 0
    most, total = min(limit, _MAX_PER_BATCH), sum(weight.sizes[0] for weight in weights)
    sizes = [b.sizes for b in batches(weights, (most, most), -(-total // -(-total // most)))]
    return max(tall for tall, _ in sizes), max(square for _, square in sizes)


def add_batch(
    plan: Plan,
    products: Products,
    buffers: Buffers,
    batch: Batch,
    norms: Sequence[Partials],
    settings: Settings,
) -> list[View]:
    """Orthogonalize a batch that is in `buffers.target`. Returns the results' views.

    `norms` are the partial results of each whole weight's norm. The results have the dtype in which
    the batch is iterated.
    """
    dtype, wide = buffers.dtype, arithmetic(buffers.dtype)
    squares = _add_squares(plan, buffers, batch, norms, wide)
    factors = _add_normalizers(plan, squares, wide, settings.eps)
    of_runs = batch.weights[0].dtype_of_runs(products, dtype)
    buffers = buffers._replace(dtype=of_runs or dtype)
    _add_arranging(plan, buffers, dtype, batch, factors, inward=True)
    for run in iteration.runs(settings.triples, of_runs):
        products.add(plan, batch.stacks, buffers, list(iteration.products_of(run)))
        buffers = buffers._replace(source=buffers.target, target=buffers.source)
    _add_arranging(plan, buffers, buffers.dtype, batch, factors, inward=False)
    tall, dense = (batch.places(buffer, dtype) for buffer in (buffers.source, buffers.target))
    return [(tall if weight.is_tall else dense)[k] for k, weight in enumerate(batch.weights)]


def _add_squares(
    plan: Plan, buffers: Buffers, batch: Batch, of_weights: Sequence[Partials], wide: DType
) -> list[Partials]:
    """The partial results of each matrix's norm, given those of each whole weight's.

    A weight that has several matrices is read again, from its place in the target.
    """
    dtype, views = buffers.dtype, []
    for weight, place in zip(batch.weights, batch.places(buffers.target, dtype), strict=True):
        if len(weight.starts) > 1:
            majors, minors, pitch, run, jump = weight.each
            strides = pitch * dtype.itemsize, (jump if run == 1 else 1) * dtype.itemsize
            layout = layout_of((majors, minors), strides, dtype)
            dims = dims_of(layout, (0, 1))
            views += [at._replace(layout=layout, dims=dims) for at in weight.within(place, dtype)]
    own = iter(norm.add_each_norm(plan, views, wide))
    return [
        next(own) if len(weight.starts) > 1 else whole
        for weight, whole in zip(batch.weights, of_weights, strict=True)
        for _ in weight.starts
    ]


def _add_normalizers(
    plan: Plan, partials: Sequence[Partials], wide: DType, eps: float
) -> list[View]:
    """Add the launch that turns each matrix's partial norms into factors. Returns their views."""
    operands = Operand("eps", "scalar"), Operand("into", "scalar4", True)
    group = plan.profile.group_of(256)
    kernel = norm.combining("matrices/normalizer.cl.j2", "normalizer", wide, group, *operands)
    least = View((plan.device.constant(np.array([eps], wide)),))
    factors = plan.scratch([4 * wide.itemsize] * len(partials), 4 * wide.itemsize)
    jobs = (
        Job(1, {"partials": view, "eps": least, "into": into}, {"partials_count": count})
        for (view, count), into in zip(partials, factors, strict=True)
    )
    plan.add(kernel, jobs)
    return factors


def _add_arranging(
    plan: Plan, buffers: Buffers, dtype: DType, batch: Batch, factors: Sequence[View], inward: bool
) -> None:
    """`dtype` is that of the dense forms."""
    side = _side(plan.profile, dtype)
    jobs: dict[bool, list[Job]] = {False: [], True: []}
    tall_at, remaining_factors = 0, iter(factors)
    for weight, place in zip(batch.weights, batch.places(buffers.target, dtype), strict=True):
        matrix, (length, width) = weight.each, weight.each.padded
        fields = {"length": length, "width": width, **matrix._asdict()}
        tiles = -(-length // side) * -(-width // side)
        for dense in weight.within(place, dtype):
            tall = View((buffers.source,), tall_at * dtype.itemsize)
            views = {"dense": dense, "tall": tall, "factors": next(remaining_factors)}
            if inward or not weight.is_tall:
                jobs[matrix.run != matrix.minors].append(Job(tiles, views, fields))
            tall_at += length * width
    for interleaved, alike in jobs.items():
        kernel = _arranging(plan.profile, dtype, buffers.dtype, inward, interleaved)
        plan.add(kernel, alike, max(plan.profile.piece // side**2, 1))


def _side(profile: Profile, dtype: DType) -> int:
    across = 16 if profile.serial else power_of_two_within(math.isqrt(profile.group_of(256)))
    return across * (2 if dtype.itemsize == 8 else 4)


@lru_cache(64)
def _arranging(
    profile: Profile, dtype: DType, tall: DType, inward: bool, interleaved: bool
) -> Kernel:
    stored, side = C_TYPES[dtype], _side(profile, dtype)
    context: dict[str, object] = {"side": side, "inward": inward, "interleaved": interleaved}
    context |= {"read": dtype if inward else tall, "stored": tall if inward else dtype}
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
