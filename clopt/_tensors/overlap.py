"""Finding tensors that share memory, on which work-groups would race."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from clopt._devices.device import Buffer
from clopt._tensors.tensor import Tensor


def _low(tensor: Tensor) -> int:
    return tensor.start + tensor.layout.low


def _high(tensor: Tensor) -> int:
    return tensor.start + tensor.layout.high


def refuse_overlap(written: Iterable[Tensor], read: Iterable[Tensor], remedy: str) -> None:
    """Raise if anything that is written shares memory with anything else."""
    by_buffer: dict[Buffer, list[tuple[Tensor, bool]]] = {}
    for tensors, writes in ((written, True), (read, False)):
        for tensor in tensors:
            if tensor.layout.size:
                by_buffer.setdefault(tensor.buffer, []).append((tensor, writes))
    for neighbours in by_buffer.values():
        reaching: tuple[list[Tensor], list[Tensor]] = ([], [])  # the read, and the written
        for tensor, writes in sorted(neighbours, key=lambda pair: _low(pair[0])):
            for others in reaching if writes else reaching[1:]:
                others[:] = [other for other in others if _high(other) > _low(tensor)]
                for other in others:
                    _refuse_sharing(other, tensor, remedy)
            reaching[writes].append(tensor)


class Occupied:
    """Dense tensors that share no memory, in order, so that others are quickly checked."""

    def __init__(self) -> None:
        self.buffers: dict[Buffer, list[Tensor]] = {}  # Those with an address are under None.
        self._bounds: NDArray[np.uint64] | None = None

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Add tensors that are known not to overlap. Adding one again changes nothing."""
        self._bounds = None
        for tensor in sorted((t for t in tensors if t.layout.size), key=_low):
            others = self.buffers.setdefault(tensor.buffer, [])
            index = bisect_left(others, _low(tensor), key=_low)
            if index == len(others) or others[index] is not tensor:
                others.insert(index, tensor)

    def refuse(self, tensors: Iterable[Tensor], remedy: str) -> None:
        for tensor in tensors:
            others = self.buffers.get(tensor.buffer, []) if tensor.layout.size else []
            for index in reversed(range(bisect_left(others, _high(tensor), key=_low))):
                if _high(others[index]) <= _low(tensor):
                    break
                _refuse_sharing(others[index], tensor, remedy)

    def touches(self, starts: NDArray[np.uint64], sizes: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Which of these stretches of addresses reach into a tensor."""
        if self._bounds is None:
            bounds = [(_low(tensor), _high(tensor)) for tensor in self.buffers.get(None, ())]
            self._bounds = np.array([*bounds, (2**64 - 1,) * 2], np.uint64).T.copy()
        lows, highs = self._bounds
        touching: NDArray[np.bool_] = lows[highs.searchsorted(starts, "right")] < starts + sizes
        return touching

    def has_room(self, addresses: Sequence[int], nbytes: Sequence[int]) -> bool:
        """Whether these stretches of addresses are clear of the tensors, and of each other."""
        starts, sizes = np.array([addresses, nbytes], np.uint64)[:, np.argsort(addresses)]
        apart = (starts[:-1] + np.maximum(sizes[:-1], 1) <= starts[1:]).all()
        return bool(apart and not self.touches(starts, sizes).any())


def _refuse_sharing(a: Tensor, b: Tensor, remedy: str) -> None:
    """Raise if these two, whose spans overlap, share a byte. Two columns of a matrix do not."""
    anchor = np.empty(1, np.uint8)

    def stand_in(tensor: Tensor) -> NDArray[Any]:  # Only addresses are compared; none is read.
        layout = tensor.layout
        first = as_strided(anchor, (2,), (tensor.start - a.start,))[1:]
        return as_strided(first, (*layout.shape, layout.dtype.itemsize), (*layout.strides, 1))

    if (a.layout.dense and b.layout.dense) or np.shares_memory(stand_in(a), stand_in(b)):
        raise ValueError(f"{a.label} and {b.label} overlap in memory; {remedy}")
