"""The matrix products of Newton and Schulz's iteration, as templates for each kind of device."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clopt._devices.device import Buffer, Device
from clopt._devices.profile import Profile, Shape, power_of_two_within
from clopt._dtypes import BFLOAT16, C_TYPES, FLOAT32, DType, arithmetic
from clopt._launch.kernel import Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._tensors.view import View

# Multiply-adds in one launch. Windows resets a GPU that is busy for 2 s, and a laptop's does so
# many in a third of one. Tensor cores are over 32 times as fast.
_MAX_PER_LAUNCH = 2**35
# Rows that one work-group sums. A longer matrix is shared out, as its few tiles would fill no GPU.
_RUN = 4096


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


class Products:
    """A framework that has faster products than these overrides all three methods."""

    def dtype(self, profile: Profile, wide: DType) -> DType:
        """The dtype in which to keep the matrices of a rule whose arithmetic is `wide`."""
        fits = profile.max_group >= 128 and not profile.serial
        return BFLOAT16 if profile.tensor_cores and fits and wide == FLOAT32 else wide

    def allocate(self, device: Device, nbytes: int) -> Buffer:
        return device.zeros(nbytes)

    def add(
        self, plan: Plan, stacks: Sequence[Stack], buffers: Buffers, coefficients: Sequence[float]
    ) -> None:
        """One iteration: target = X (a + b A + c A A), where A = X' X."""
        tile = _tile(plan.profile, buffers.dtype)
        gram, polynomial, apply = _kernels(plan.profile, buffers.dtype)
        abc = View((plan.device.constant(np.array(coefficients, gram.arithmetic)),))
        grams, sums, polynomials, applies = [], [], [], []
        for count, length, width, tall_at, square_at in stacks:
            source, target, a, b = (
                View((buffer,), at * buffers.dtype.itemsize)
                for buffer, at in zip(buffers[1:], [tall_at] * 2 + [square_at] * 2, strict=True)
            )
            run = max(_RUN, 2 * width)  # So the parts' results fit in the target, which is free.
            parts = -(-length // run)
            tall = {"length": length, "width": width, "run": run, "parts": parts}
            down, across = (-(-side // tile.side) for side in (length, width))
            triangle = count * across * (across + 1) // 2
            views = {"left": source, "out": target if parts > 1 else a}
            grams.append(Job(triangle * parts, views, tall))
            sums.append(Job(count * width**2 * (parts > 1), {"left": target, "out": a}, tall))
            views = {"left": a, "out": b, "coefficients": abc}
            polynomials.append(Job(triangle, views, tall | {"length": width, "parts": 1}))
            views = {"left": source, "right": b, "out": target}
            applies.append(Job(count * down * across, views, tall))
        widest = max(stack.width for stack in stacks)
        deepest = max(min(job.fields["length"], job.fields["run"]) for job in grams)
        plan.add(gram, grams, _tiles_per_launch(tile, deepest))
        plan.add(_adding(plan.profile, buffers.dtype), sums)
        plan.add(polynomial, polynomials, _tiles_per_launch(tile, widest))
        plan.add(apply, applies, _tiles_per_launch(tile, widest))


class _Tile(NamedTuple):
    template: str
    shape: Shape
    side: int
    depth: int  # of the operands in local memory
    nbytes: int
    stages: int = 1


def _tile(profile: Profile, dtype: DType) -> _Tile:
    size = dtype.itemsize
    if dtype == BFLOAT16:
        # Three stages of 32 would be all of 48 KiB, and NVIDIA's OpenCL keeps a few bytes of that.
        return _Tile("tensor_cores", Shape(128, 4), 128, 16, 5 * 2 * 128 * 16 * size, stages=5)
    if profile.serial:
        side, depth = 256 // size, 32  # All within the 32 KiB that every device has.
        shape = Shape(1, profile.register_lanes)
        return _Tile("vector", shape, side, depth, side * (side + 2 * depth) * size)
    across = power_of_two_within(math.isqrt(profile.group_of(256)))
    side, depth = 8 * across, min(64 // size, 8 * across)
    return _Tile("portable", Shape(across**2, 4), side, depth, (2 * side + 4) * depth * size)


@lru_cache(64)
def _kernels(profile: Profile, dtype: DType) -> tuple[Kernel, Kernel, Kernel]:
    tile, stored = _tile(profile, dtype), C_TYPES[dtype]
    context = {"stored": stored, "tile": tile.side, "depth": tile.depth, "stages": tile.stages}

    def kernel(name: str, *more: Operand) -> Kernel:
        return Kernel(
            f"matrices/{tile.template}.cl.j2",
            name,
            arithmetic(dtype),
            tile.shape,
            1,
            (Operand("left", stored), *more, Operand("out", stored, writes=True)),
            ("length", "width", "run", "parts"),
            context=(*context.items(), ("symmetric", name != "apply")),
            tile_bytes=tile.nbytes,
        )

    return (
        kernel("gram"),
        kernel("polynomial", Operand("coefficients", "scalar")),
        kernel("apply", Operand("right", stored)),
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
        context=(("stored", stored),),
    )


def _tiles_per_launch(tile: _Tile, depth: int) -> int:
    most = _MAX_PER_LAUNCH * (32 if tile.template == "tensor_cores" else 1)
    return max(most // (tile.side**2 * depth), 1)
