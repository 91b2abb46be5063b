"""The matrix products of Newton and Schulz's iteration, as templates for each kind of device."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clopt._devices.device import Buffer, Device
from clopt._devices.profile import Profile, Shape, power_of_two_within
from clopt._dtypes import BFLOAT16, C_TYPES, FLOAT16, FLOAT32, DType, arithmetic
from clopt._launch.kernel import Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops.iteration import Place, Product
from clopt._tensors.view import View

# Multiply-adds in one launch. Windows resets a GPU that is busy for 2 s, and a laptop's does so
# many in a third of one. Tensor cores are over 32 times as fast.
_MAX_PER_LAUNCH = 2**35
# Rows that one work-group sums. A longer matrix is shared out, as its few tiles would fill no GPU.
_PART = 4096


class Stack(NamedTuple):
    """Tall matrices of one shape, one after another. Both sides are multiples of 8."""

    matrices: int
    length: int
    width: int
    tall_at: int  # elements before it, in a buffer for tall matrices
    square_at: int  # and in one for their Gram matrices


class Buffers(NamedTuple):
    dtype: DType
    source: Buffer  # X
    target: Buffer
    gram: Buffer
    polynomial: Buffer

    def at(self, place: Place, stack: Stack) -> tuple[Buffer, int]:
        """The buffer that has this stack's matrices of a place, and how many elements precede."""
        return {
            "source": (self.source, stack.tall_at),
            "target": (self.target, stack.tall_at),
            "gram": (self.gram, stack.square_at),
            "polynomial": (self.polynomial, stack.square_at),
            "spare": (self.target, stack.tall_at),
            "second_spare": (self.target, stack.tall_at + stack.matrices * stack.width**2),
        }[place]


class Products:
    """A framework that has faster products than these overrides the public methods."""

    def dtype(self, profile: Profile, wide: DType) -> DType:
        """The dtype in which to keep the matrices of a rule whose arithmetic is `wide`."""
        fits = profile.max_group >= 128 and not profile.serial
        return BFLOAT16 if profile.tensor_cores and fits and wide == FLOAT32 else wide

    def dtype_of_runs(self, dtype: DType) -> DType | None:
        """The dtype, of the same size, for runs of several iterations. bfloat16 is too coarse."""
        return FLOAT16 if dtype == BFLOAT16 else dtype

    def allocate(self, device: Device, nbytes: int) -> Buffer:
        return device.zeros(nbytes)

    def add(
        self, plan: Plan, stacks: Sequence[Stack], buffers: Buffers, products: Sequence[Product]
    ) -> None:
        """Add these products for every matrix of the stacks."""
        for product in products:
            _add_product(plan, stacks, buffers, product)


def _add_product(plan: Plan, stacks: Sequence[Stack], buffers: Buffers, product: Product) -> None:
    kind, tile = product.kind, _tile(plan.profile, buffers.dtype)
    kernel, constants = _kernel(plan.profile, buffers.dtype, kind), {}
    if product.coefficients:
        numbers = np.array(product.coefficients, kernel.arithmetic)
        constants["coefficients"] = View((plan.device.constant(numbers),))
    jobs, sums, deepest = [], [], 0
    for stack in stacks:
        count, width = stack.matrices, stack.width
        places: tuple[Place, ...] = product.left, product.right, product.out, "target"
        left, right, out, target = (_view(buffers, place, stack) for place in places)
        length = stack.length if product.left == "source" else width
        part = max(_PART, 2 * width)  # So the parts' results fit in the target, which is free.
        parts = -(-length // part) if kind == "gram" else 1
        fields = {"length": length, "width": width, "part": part, "parts": parts}
        down, across = (-(-side // tile.side) for side in (length, width))
        tiles = down * across if kind == "apply" else parts * across * (across + 1) // 2
        views = {"left": left, "right": right, "out": target if parts > 1 else out, **constants}
        jobs.append(Job(count * tiles, views, fields))
        if parts > 1:
            sums.append(Job(count * width**2, {"left": target, "out": out}, fields))
        deepest = max(deepest, min(length, part) if kind == "gram" else width)
    plan.add(kernel, jobs, _tiles_per_launch(tile, deepest))
    plan.add(_adding(plan.profile, buffers.dtype), sums)


def _view(buffers: Buffers, place: Place, stack: Stack) -> View:
    buffer, start = buffers.at(place, stack)
    return View((buffer,), start * buffers.dtype.itemsize)


class _Tile(NamedTuple):
    template: str
    shape: Shape
    side: int
    depth: int  # of the operands in local memory
    nbytes: int
    stages: int = 1


def _tile(profile: Profile, dtype: DType) -> _Tile:
    size = dtype.itemsize
    if size == 2:
        # Three stages of 32 would be all of 48 KiB, and NVIDIA's OpenCL keeps a few bytes of that.
        return _Tile("tensor_cores", Shape(128, 4), 128, 16, 5 * 2 * 128 * 16 * size, stages=5)
    if profile.serial:
        side, depth = 256 // size, 32  # All within the 32 KiB that every device has.
        shape = Shape(1, profile.register_lanes)
        return _Tile("vector", shape, side, depth, side * (side + 2 * depth) * size)
    across = power_of_two_within(math.isqrt(profile.group_of(256)))
    side, depth = 8 * across, min(64 // size, 8 * across)
    return _Tile("portable", Shape(across**2, 4), side, depth, (2 * side + 4) * depth * size)


@lru_cache(256)
def _kernel(profile: Profile, dtype: DType, kind: str) -> Kernel:
    tile, stored = _tile(profile, dtype), C_TYPES[dtype]
    operands = [Operand("left", stored), Operand("out", stored, writes=True)]
    if kind == "polynomial":
        operands.append(Operand("coefficients", "scalar"))
    elif kind != "gram":
        operands.append(Operand("right", stored))
    context = {"stored": dtype, "tile": tile.side, "depth": tile.depth, "stages": tile.stages}
    return Kernel(
        f"matrices/{tile.template}.cl.j2",
        kind,
        arithmetic(dtype),
        tile.shape,
        1,
        tuple(operands),
        ("length", "width", "part", "parts"),
        context=(*context.items(), ("symmetric", kind != "apply")),
        tile_bytes=tile.nbytes,
    )


def _adding(profile: Profile, dtype: DType) -> Kernel:
    stored, group = C_TYPES[dtype], profile.group_of(profile.group)
    return Kernel(
        "matrices/add_parts.cl.j2",
        "add_parts",
        arithmetic(dtype),
        Shape(group, 4),
        1024,
        (Operand("left", stored), Operand("out", stored, writes=True)),
        ("width", "parts"),
        context=(("stored", dtype),),
    )


def _tiles_per_launch(tile: _Tile, depth: int) -> int:
    most = _MAX_PER_LAUNCH * (32 if tile.template == "tensor_cores" else 1)
    return max(most // (tile.side**2 * depth), 1)
