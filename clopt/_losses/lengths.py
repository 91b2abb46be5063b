"""Letting batches of different lengths share a plan.

The plan is made for a rounder number of rows. Its kernels get the true number as an argument, and
touch nothing beyond it. So this is only for memory that kernels reach by its address.
"""

from collections.abc import Container
from functools import lru_cache

from clopt._tensors.layout import Layout, layout_of
from clopt._tensors.tensor import Addresses

# Beyond the last, its multiples. The large ones are close, since idle work-groups take time too.
_SIZES = 64, 256, 1024, 2048, 4096, 8192, 16384


def rounded_up(arrays: Addresses, by_row: Container[int]) -> Addresses:
    """The arrays, with more rows in those at these places. Unchanged if one cannot have more."""
    layouts = [_longer(each) if k in by_row else each for k, each in enumerate(arrays.layouts)]
    return arrays._replace(layouts=tuple(layouts)) if all(layouts) else arrays


@lru_cache(4096)
def _longer(layout: Layout) -> Layout | None:
    if not (layout.size and layout.shape):
        return None
    (rows, *rest), (stride, *strides) = layout.shape, layout.strides
    row_bytes = layout_of(tuple(rest), tuple(strides), layout.dtype).high
    stride = max(stride, row_bytes) if rows == 1 else stride  # That of a lone row is arbitrary.
    if 0 < stride < row_bytes:  # Further rows would overlap these.
        return None
    rows = next((size for size in _SIZES if rows <= size), rows + -rows % _SIZES[-1])
    return layout_of((rows, *rest), (stride, *strides), layout.dtype)
