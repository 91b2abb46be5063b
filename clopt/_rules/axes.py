"""The geometry of sums along one of a tensor's last two axes, whatever its layout.

Seen from one axis, dense memory is [outer, length, inner], and the sums are [outer, inner].
"""

import math
from typing import NamedTuple

from clopt._rules.declare import Level
from clopt._tensors.layout import Layout, dense_strides

LINES: tuple[Level, ...] = ("row", "column", "matrix")
MOST_ELEMENTS = 2**31  # These kernels divide indices, which is slow in 64 bits.
_LEAST_RUN = 32


class Axis(NamedTuple):
    length: int
    inner: int
    lines: int  # how many sums there are

    def parts(self, width: int) -> int:
        """Into how many partial sums a line is cut. Adding those takes as long as making one."""
        loads = -(-self.length // width) if self.inner == 1 else self.length
        return -(-loads // max(_LEAST_RUN, math.isqrt(loads)))

    def tasks(self, width: int) -> int:
        """A task makes one partial sum, or one for each of a vector of adjacent lines."""
        return self.lines // self.inner * -(-self.inner // width) * self.parts(width)


def shape_per(level: Level, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of an array with one number for each element, row, column or matrix."""
    if level in ("element", "tensor"):
        return shape if level == "element" else ()
    *batch, rows, columns = shape
    return (*batch, rows if level == "row" else 1, columns if level == "column" else 1)


def axis_of(level: Level, layout: Layout) -> Axis:
    """What is summed to get one number per row, column or matrix. A matrix sums its rows."""
    shape = shape_per("row" if level == "matrix" else "element", layout.shape)
    axis = -1 if level == "row" else -2
    lines = math.prod(shape_per(level, layout.shape))
    return Axis(shape[axis], dense_strides(shape, layout.order)[axis], lines)
