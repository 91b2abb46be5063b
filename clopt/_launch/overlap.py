"""Finding tensors that share memory, on which work-groups would race."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from clopt._launch.tensors import Tensor


class Extent(NamedTuple):
    memory: int  # which buffer; 0 is the host
    low: int
    high: int
    written: bool
    tensor: Tensor


def extents(tensors: Iterable[Tensor], written: bool) -> list[Extent]:
    return [
        Extent(
            t.buffer.int_ptr if t.buffer else 0,
            t.start + t.layout.low,
            t.start + t.layout.high,
            written,
            t,
        )
        for t in tensors
        if t.layout.size
    ]


def same_elements(a: Tensor, b: Tensor) -> bool:
    return a.layout is b.layout and (a.buffer, a.start) == (b.buffer, b.start)


def refuse_overlap(found: list[Extent], remedy: str) -> None:
    """Raise if anything that is written shares memory with anything else."""
    reaching: tuple[list[Extent], list[Extent]] = ([], [])  # the read, and the written
    for extent in sorted(found, key=lambda e: e[:2]):
        memory, low, _, written, tensor = extent
        for others in reaching if written else reaching[1:]:
            others[:] = [other for other in others if other.memory == memory and other.high > low]
            for other in others:
                _refuse_sharing(other.tensor, tensor, remedy)
        reaching[written].append(extent)


class Occupied:
    """Dense tensors that share no memory, indexed to check others against them quickly."""

    def __init__(self, tensors: Iterable[Tensor] = (), remedy: str = "") -> None:
        found = extents(tensors, written=True)
        refuse_overlap(found, remedy)
        self._extents = sorted(found, key=lambda e: e[:2])
        self._starts = [extent[:2] for extent in self._extents]
        self.buffers = {extent.memory for extent in found}
        on_host = [(e.low, e.high) for e in found if not e.memory]
        self._host = np.array(on_host, np.uint64).reshape(-1, 2).T

    def has_room(self, addresses: Sequence[int], sizes: Sequence[int]) -> bool:
        """Whether these stretches of host memory are clear of the tensors, and of each other."""
        starts = np.array(addresses, np.uint64)
        lows = np.sort(np.concatenate([self._host[0], starts]))
        highs = np.sort(np.concatenate([self._host[1], starts + np.array(sizes, np.uint64)]))
        return bool((highs[:-1] <= lows[1:]).all() and (lows[:-1] < lows[1:]).all())

    def refuse(self, tensors: Iterable[Tensor], remedy: str) -> None:
        for memory, low, high, _, tensor in extents(tensors, written=False):
            for index in reversed(range(bisect_left(self._starts, (memory, high)))):
                other = self._extents[index]
                if other.memory != memory or other.high <= low:
                    break
                _refuse_sharing(other.tensor, tensor, remedy)


def _refuse_sharing(a: Tensor, b: Tensor, remedy: str) -> None:
    if _share(a, b):
        raise ValueError(f"{a.label} and {b.label} overlap in memory; {remedy}")


def _share(a: Tensor, b: Tensor) -> bool:
    """Whether tensors whose spans overlap share a byte: a matrix's columns do not."""
    if a.layout.dense and b.layout.dense:
        return True
    anchor = np.empty(1, np.uint8)

    def stand_in(tensor: Tensor) -> NDArray[Any]:  # Only addresses are compared; none is read.
        layout = tensor.layout
        first = as_strided(anchor, (2,), (tensor.start - a.start,))[1:]
        return as_strided(first, (*layout.shape, layout.dtype.itemsize), (*layout.strides, 1))

    return np.shares_memory(stand_in(a), stand_in(b))
