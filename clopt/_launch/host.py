"""NumPy arrays as kernel operands: in place where the device allows it, else by copies."""

import ctypes
from typing import Any

import pyopencl as cl
from numpy.typing import NDArray

from clopt._launch.place import Place, parts
from clopt._launch.stream import Stream

_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
_ADDRESS_SPACE = memoryview((ctypes.c_char * (2**63 - 1)).from_address(1))


def memory_at(address: int, nbytes: int) -> memoryview:
    """Host memory by its address, without keeping its owner alive."""
    return _ADDRESS_SPACE[address - 1 : address - 1 + nbytes]


def wrap(stream: Stream, address: int, nbytes: int) -> cl.Buffer:
    return cl.Buffer(stream.context, _IN_PLACE, hostbuf=memory_at(address, nbytes))


def buffers_for(stream: Stream, address: int, nbytes: int, span: int) -> tuple[cl.Buffer, ...]:
    """Buffers of `span` bytes (or one, for 0) that stand for this host memory."""
    if not span:
        direct = stream.profile.uses_host_memory
        return (wrap(stream, address, nbytes) if direct else stream.reserve(nbytes),)
    return tuple(
        buffers_for(stream, address + start, min(span, nbytes - start), 0)[0]
        for start in range(0, nbytes, span)
    )


class Transfer:
    """Keeps an array and its buffers alike, around each launch.

    `packed` is what the buffers stand for: the array itself, or else a contiguous copy.
    """

    def __init__(
        self, stream: Stream, array: NDArray[Any], packed: NDArray[Any], place: Place
    ) -> None:
        self._stream, self._array, self._packed = stream, array, packed
        self._parts = [] if stream.profile.uses_host_memory else list(parts(place, packed))
        self.reads = self.writes = False

    def send(self) -> None:
        if not self.reads:
            return
        if self._packed is not self._array:
            self._packed[...] = self._array
        for buffer, _, data in self._parts:
            self._copy(buffer, data)

    def fetch(self) -> None:
        for buffer, _, data in self._parts if self.writes else ():
            self._copy(data, buffer)

    def finish(self) -> None:
        """Call once the queue has finished the fetch."""
        if self.writes and self._packed is not self._array:
            self._array[...] = self._packed

    def _copy(self, target: Any, source: Any) -> None:
        self._stream.watch([cl.enqueue_copy(self._stream.queue, target, source, is_blocking=False)])
