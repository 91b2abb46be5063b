"""Arrays on a device: whose they are, where their memory is, and the events that they carry."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeAlias

import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from clopt._devices.choice import default_queue
from clopt._devices.device import Buffer, Device, Event
from clopt._devices.opencl import Queue, device_of
from clopt._dtypes import DType

DeviceArray: TypeAlias = Array

_OF_ARRAY = attrgetter("shape", "strides", "dtype", "offset", "context")
_OF_BUFFER = attrgetter("size", "flags")


class AddressedArray:
    """A framework's memory, which the device's kernels reach by its address."""

    def __init__(
        self,
        device: Device,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
    ) -> None:
        self.device, self.context, self.address = device, device.context, address
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.size = math.prod(shape)
        self.events: list[Event] = []


class FrameworkArray(AddressedArray, ABC):
    """An addressed array that can also be copied to and from the host, by its framework."""

    @abstractmethod
    def get(self) -> NDArray[Any]:
        """A copy on the host, for which it waits."""

    @abstractmethod
    def set(self, values: Any) -> None:
        """Enqueue a copy into this array, from another `FrameworkArray` or from the host."""


def device_for(arrays: Iterable[object], queue: Queue | Device | None = None) -> Device:
    """Device arrays bring their queue; otherwise `queue`, or else the default one."""
    if isinstance(queue, Device):  # An adapter has chosen.
        return queue
    if not isinstance(queue, cl.CommandQueue | None):
        raise TypeError(f"queue must be a pyopencl.CommandQueue, not {queue!r}")
    context = None
    for array in arrays:
        if isinstance(array, AddressedArray):
            return array.device
        if isinstance(array, Array):
            if array.queue is None:
                context = array.context
                continue
            if queue is not None and queue.context != array.context:
                raise ValueError(
                    "queue is in another OpenCL context than the arrays; leave it out, "
                    "since device arrays bring their own"
                )
            return device_of(array.queue)
    if queue is None:
        queue = default_queue()
        if context is not None and context != queue.context:
            raise ValueError("the device arrays have no queue; give them one with with_queue()")
    return device_of(queue)


def reaches(device: Device, array: Array | AddressedArray) -> bool:
    return type(array.context) is type(device.context) and array.context == device.context


def locate(label: str, array: Array, low: int, high: int, writes: bool) -> tuple[Buffer, int]:
    """The buffer and offset of an array that spans these bytes around its first element."""
    buffer, start = array.base_data, int(array.offset)
    if not isinstance(buffer, cl.MemoryObjectHolder):
        raise TypeError(
            f"{label} is in shared virtual memory (SVM), which clopt does not use; "
            "allocate it as a buffer, as clopt.to_device does"
        )
    if writes and buffer.flags & cl.mem_flags.READ_ONLY:
        raise ValueError(f"{label} is in a read-only buffer; allocate it as READ_WRITE")
    if start + low < 0 or start + high > buffer.size:
        raise ValueError(f"{label} reaches outside its buffer; check its offset and strides")
    # Sub-buffers that overlap are undefined, so kernels get the parent.
    if parent := buffer.associated_memobject:  # type: ignore[attr-defined]
        return parent, start + buffer.offset
    return buffer, start


def locations(arrays: Sequence[Array]) -> tuple[list[Buffer], list[int]]:
    """What changes when an array is given other memory."""
    return [array.base_data for array in arrays], [array.offset for array in arrays]


def form_key(arrays: Sequence[Array]) -> tuple[Any, ...] | None:
    """A key for everything about the arrays except their buffers. None if one is unusual."""
    buffers: list[Any] = [array.base_data for array in arrays]
    if not all(hasattr(b, "associated_memobject") and not b.associated_memobject for b in buffers):
        return None
    last_use = dict(zip(buffers, range(len(buffers)), strict=True))
    return (*map(_OF_ARRAY, arrays), *map(_OF_BUFFER, buffers), *map(last_use.get, buffers))


class EventLists:
    """Honours `Array.events` for the arrays of one call, thousands in a few microseconds."""

    def __init__(self, arrays: Iterable[Array] = ()) -> None:
        self.lists: list[list[Event]] = [array.events for array in arrays]
        self._as_left: list[list[Event]] = []
        self._untouched = False

    def added(self) -> Sequence[Event]:
        """The events that others have put there since `record`."""
        self._untouched = self.lists == self._as_left
        if self._untouched:
            return ()
        return list({id(event): event for event in chain.from_iterable(self.lists)}.values())

    def record(self, done: Event) -> None:
        """Replace each list by `done`, which follows all of it. `Array.add_event` would block."""
        if self._untouched:
            for events in self.lists:
                events[0] = done
        else:
            for events in self.lists:
                events[:] = [*filter(_is_unfinished_copy, events), done]
        self._as_left = [[done]] * len(self.lists)


def _is_unfinished_copy(event: Event) -> bool:
    """Whether it is a copy still under way. pyopencl would wait if its event were dropped."""
    complete = cl.command_execution_status.COMPLETE
    return isinstance(event, cl.NannyEvent) and event.command_execution_status > complete
