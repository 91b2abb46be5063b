"""How a tensor's elements lie in memory."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from clopt._dtypes import DType

Order: TypeAlias = tuple[int, ...]  # axes, from the one that varies slowest
Dims: TypeAlias = tuple[tuple[int, int], ...]  # (length, stride in elements), the fastest first

_KEPT = 2**14


@dataclass(frozen=True, eq=False)
class Layout:
    """Made by `layout_of`, which returns the same object for the same arguments."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    dtype: DType
    size: int
    order: Order
    low: int  # the bytes that it spans, counted from its first element
    high: int
    repeats: bool  # elements may share memory, as in a broadcast

    @property
    def dense(self) -> bool:
        return not self.repeats and self.high - self.low == self.size * self.dtype.itemsize


@lru_cache(_KEPT)
def layout_of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Layout:
    shape, strides = tuple(map(int, shape)), tuple(map(int, strides))
    size = math.prod(shape)
    if size == 0:
        return Layout(shape, strides, dtype, 0, c_order(shape), 0, 0, False)
    # The stride of an axis of length 1 is arbitrary, so such an axis keeps its place.
    long_axes = sorted((a for a, n in enumerate(shape) if n > 1), key=lambda a: -abs(strides[a]))
    by_stride = iter(long_axes)
    order = tuple(next(by_stride) if n > 1 else a for a, n in enumerate(shape))
    low, high, repeats = 0, dtype.itemsize, False
    for axis in reversed(long_axes):
        repeats |= abs(strides[axis]) < high - low
        reach = strides[axis] * (shape[axis] - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return Layout(shape, strides, dtype, size, order, low, high, repeats)


def c_order(shape: tuple[int, ...]) -> Order:
    return tuple(range(len(shape)))


def dense_strides(shape: tuple[int, ...], order: Order, itemsize: int = 1) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def c_layout(shape: tuple[int, ...], dtype: DType) -> Layout:
    """The layout of a contiguous tensor in C order."""
    return layout_of(shape, dense_strides(shape, c_order(shape), dtype.itemsize), dtype)


@lru_cache(_KEPT)
def dims_of(layout: Layout, order: Order) -> Dims | None:
    """How to visit the elements in this order, or None if they then follow one another."""
    dims: list[tuple[int, int]] = []
    for axis in reversed(order):
        length, stride = layout.shape[axis], layout.strides[axis] / layout.dtype.itemsize
        if length == 1:
            continue
        if dims and stride == dims[-1][0] * dims[-1][1]:
            dims[-1] = (dims[-1][0] * length, dims[-1][1])
        else:
            # Only a host array can have a fraction here, and any dims at all have it copied.
            dims.append((length, int(stride) if stride.is_integer() else 0))
    return None if layout.size <= 1 or dims == [(layout.size, 1)] else tuple(dims)
