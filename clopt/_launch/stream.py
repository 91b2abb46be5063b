"""A user's queue, with what clopt keeps beside it."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from clopt._errors import DeviceError
from clopt._lru import LRU
from clopt._runtime.driver import guard
from clopt._runtime.profile import Profile, profile_of

_COMPLETE = cl.command_execution_status.COMPLETE
_CELL_BYTES = 64
# Bytes. NVIDIA faults on filling 4 GiB with a short pattern, so only a last part may get one.
_MOST_A_FILL = 2**30


def clear(queue: cl.CommandQueue, buffer: cl.Buffer) -> None:
    """Zero a new buffer, and wait: NVIDIA allocates at first use, and only then runs out."""
    for start in range(0, buffer.size, _MOST_A_FILL):
        size = min(buffer.size - start, _MOST_A_FILL)
        word = np.zeros(1, np.uint8 if size % 4 else np.uint32)
        cl.enqueue_fill_buffer(queue, buffer, word, start, size).wait()


class Stream:
    def __init__(self, queue: cl.CommandQueue, profile: Profile) -> None:
        self.queue = queue
        self.context = queue.context
        self.profile = profile
        out_of_order = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.in_order = not queue.properties & out_of_order
        # For waits that must not stand behind the user's work, or behind later steps.
        self.side = cl.CommandQueue(self.context, queue.device)
        # Small buffers for results. Allocating one for each step would cost more than a launch.
        self.free_cells: deque[cl.Buffer] = deque(maxlen=64)
        self._unchecked: deque[cl.Event] = deque()
        self._checking = threading.Lock()

    def allocate(self, nbytes: int) -> cl.Buffer:
        """A buffer of zeros, ready for any queue."""
        buffer = self.reserve(nbytes)
        clear(self.side, buffer)
        return buffer

    def constant(self, values: NDArray[Any]) -> cl.Buffer:
        """A buffer that holds these contiguous values, ready for any queue."""
        buffer = self.reserve(values.nbytes)
        cl.enqueue_copy(self.side, buffer, values)
        return buffer

    def reserve(self, nbytes: int) -> cl.Buffer:
        if nbytes > self.profile.max_buffer:
            raise DeviceError(
                f"{nbytes} bytes are needed in one buffer, and the largest that "
                f"{self.queue.device.name} allows is {self.profile.max_buffer}; split the tensor"
            )
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def cell(self) -> cl.Buffer:
        try:
            return self.free_cells.pop()
        except IndexError:
            return self.reserve(_CELL_BYTES)

    def watch(self, events: Iterable[cl.Event]) -> None:
        """Keep these until `check` has seen them end. Dropping a copy's event would wait for it."""
        self._unchecked.extend(events)

    def check(self) -> None:
        """Raise if a command has failed, now and ever after: what it left in memory is unknown."""
        with self._checking:
            unchecked = self._unchecked
            while unchecked and (status := unchecked[0].command_execution_status) <= _COMPLETE:
                if status != _COMPLETE:
                    raise DeviceError(
                        f"a command failed on {self.queue.device.name} (status {status}), so the "
                        "weights and state on its queue cannot be trusted; start again from a "
                        "checkpoint"
                    )
                unchecked.popleft()

    def wait(self) -> None:
        """Until all that is enqueued has ended. `finish` alone would hide a failure."""
        self.queue.finish()
        self.check()

    def fence(self) -> None:
        """Have what is enqueued next wait for all that came before."""
        if not self.in_order:
            cl.enqueue_barrier(self.queue)


# Bounded, because a stream keeps its context alive. An optimizer holds on to its own.
_streams: LRU[Stream] = LRU(16)


def stream_of(queue: cl.CommandQueue) -> Stream:
    with guard:
        return _streams.get(queue, lambda: Stream(queue, profile_of(queue.device)))


def queue_with(profile: Profile, like: cl.CommandQueue, properties: Any = 0) -> cl.CommandQueue:
    """Another queue on the same device, for which kernels are made as this profile says."""
    with guard:
        queue = cl.CommandQueue(like.context, like.device, properties)
        _streams.get(queue, lambda: Stream(queue, profile))
    return queue
