"""Recognizing fresh arrays that are just like those of an earlier call.

Most backward passes make new gradients. If all that the checks looked at is the same, they need
not be made again one tensor at a time, which takes as long as the step itself on a fast GPU.
"""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from pyopencl.array import Array

from clopt._launch import host
from clopt._launch.batch import Batch
from clopt._launch.overlap import Occupied

_OF_DEVICE_ARRAY = attrgetter("shape", "strides", "dtype", "offset", "context")
_OF_BUFFER = attrgetter("size", "flags")
_OF_HOST_ARRAY = attrgetter("shape", "strides", "dtype", "flags.writeable", "flags.aligned")


class Fresh(NamedTuple):
    """Arrays that are all on the device or all on the host, and clear of the occupied memory."""

    signature: Hashable
    arrays: list[Any]
    handles: list[int]  # of each one's buffer, or its address


def host_facts(arrays: Sequence[object]) -> tuple[Any, ...]:
    """All of which NumPy lets its user change in place."""
    return tuple([_OF_HOST_ARRAY(array) for array in arrays if isinstance(array, np.ndarray)])


def glance(arrays: Sequence[object], occupied: Occupied) -> Fresh | None:
    present: list[Any] = [array for array in arrays if array is not None]
    gaps = tuple([array is None for array in arrays])
    kinds = set(map(type, present))
    if kinds == {Array}:
        buffers = [array.base_data for array in present]
        try:
            handles = [buffer.int_ptr for buffer in buffers]
        except AttributeError:  # An empty array has no buffer.
            return None
        if any(b.associated_memobject for b in buffers) or not occupied.buffers.isdisjoint(handles):
            return None
        last_use = dict(zip(handles, range(len(handles)), strict=True))
        facts = (
            *map(_OF_DEVICE_ARRAY, present),
            *map(_OF_BUFFER, buffers),
            *map(last_use.get, handles),
        )
    elif kinds == {np.ndarray}:
        handles = [array.ctypes.data for array in present]
        if not occupied.has_room(handles, [array.nbytes for array in present]):
            return None
        facts = host_facts(present)
    else:
        return None
    return Fresh((gaps, facts), present, handles)


class Pattern:
    """How a batch without transfers was made from its arrays, so that others can be."""

    def __init__(self, batch: Batch, fresh: Fresh) -> None:
        self._stream, self._placed, self._on_host = batch.stream, batch.placed, batch.on_host
        index = {handle: k for k, handle in enumerate(fresh.handles)}
        handles = batch.addresses if batch.on_host else [b.int_ptr for b in batch.buffers]
        self._sources = [index[handle] for handle in handles]

    def batch_for(self, fresh: Fresh) -> Batch:
        batch, arrays = Batch(self._stream), fresh.arrays
        batch.placed, batch.on_host = self._placed, self._on_host
        if self._on_host:
            stream, addresses = self._stream, fresh.handles
            batch.buffers = [
                host.wrap(stream, addresses[k], arrays[k].nbytes) for k in self._sources
            ]
        elif self._sources:
            batch.buffers = [arrays[k].base_data for k in self._sources]
            batch.events.lists = [array.events for array in arrays]
        return batch
