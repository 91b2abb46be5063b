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
        self.buffers: dict[Buffer, list[Tensor]] = {}  # The host's are under None.
        self._host_bounds: NDArray[np.uint64] | None = None

    def add(self, tensors: Iterable[Tensor]) -> None:
        """They must have been checked. Adding one again changes nothing."""
        self._host_bounds = None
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

    def has_room(self, addresses: Sequence[int], sizes: Sequence[int]) -> bool:
        """Whether these stretches of host memory are clear of the tensors, and of each other."""
        if self._host_bounds is None:
            bounds = [(_low(tensor), _high(tensor)) for tensor in self.buffers.get(None, ())]
            self._host_bounds = np.array(bounds, np.uint64).reshape(-1, 2).T
        starts = np.array(addresses, np.uint64)
        lows = np.sort(np.concatenate([self._host_bounds[0], starts]))
        highs = np.sort(np.concatenate([self._host_bounds[1], starts + np.array(sizes, np.uint64)]))
        return bool((highs[:-1] <= lows[1:]).all() and (lows[:-1] < lows[1:]).all())


def _refuse_sharing(a: Tensor, b: Tensor, remedy: str) -> None:
    """Their spans overlap, but they may still share no byte, as a matrix's columns do not."""
    anchor = np.empty(1, np.uint8)

    def stand_in(tensor: Tensor) -> NDArray[Any]:  # Only addresses are compared; none is read.
        layout = tensor.layout
        first = as_strided(anchor, (2,), (tensor.start - a.start,))[1:]
        return as_strided(first, (*layout.shape, layout.dtype.itemsize), (*layout.strides, 1))

    if (a.layout.dense and b.layout.dense) or np.shares_memory(stand_in(a), stand_in(b)):
        raise ValueError(f"{a.label} and {b.label} overlap in memory; {remedy}")
