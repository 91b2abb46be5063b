"""Where an operand is on the device, and moving its bytes to and from the host."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clopt._launch.layout import Dims
from clopt._launch.stream import Stream

# A buffer, or the number of one that each call brings anew.
Memory: TypeAlias = cl.MemoryObjectHolder | int


class Place(NamedTuple):
    buffers: tuple[Memory, ...]  # several when the device's largest buffer is too small
    offset: int = 0  # bytes
    span: int = 0  # bytes in each of several buffers
    dims: Dims | None = None  # for elements that do not follow one another

    def at(self, byte: int) -> tuple[Memory, int]:
        if self.span:
            return self.buffers[byte // self.span], byte % self.span
        return self.buffers[0], self.offset + byte


NOWHERE = Place(())


def raw(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes of a C-contiguous array. Python's buffer protocol has no bfloat16."""
    return array.reshape(-1).view(np.uint8)


def parts(place: Place, array: NDArray[Any]) -> Iterator[tuple[Any, int, NDArray[np.uint8]]]:
    """Each buffer and offset of the place, with the bytes of the array that belong there."""
    data = raw(array)
    span = place.span or max(data.size, 1)
    for start in range(0, data.size, span):
        yield *place.at(start), data[start : start + span]


def download(stream: Stream, pairs: Iterable[tuple[Place, NDArray[Any]]]) -> None:
    """Fill each C-contiguous array from its place, after all that is enqueued."""
    _copy(stream, pairs, to_device=False)


def upload(stream: Stream, pairs: Iterable[tuple[Place, NDArray[Any]]]) -> None:
    """Fill each place from its C-contiguous array, after all that is enqueued."""
    _copy(stream, pairs, to_device=True)


def _copy(stream: Stream, pairs: Iterable[tuple[Place, NDArray[Any]]], to_device: bool) -> None:
    stream.fence()
    queue = stream.queue
    copies = [
        cl.enqueue_copy(queue, buffer, data, dst_offset=offset, is_blocking=False)
        if to_device
        else cl.enqueue_copy(queue, data, buffer, src_offset=offset, is_blocking=False)
        for place, array in pairs
        for buffer, offset, data in parts(place, array)
    ]
    if copies:
        cl.wait_for_events(copies)
    stream.check()
