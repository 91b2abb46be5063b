"""An OpenCL queue as a device."""

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from clopt._devices import compiler
from clopt._devices.device import Buffer, Bytes, Command, Device, Event, Launch, Program
from clopt._devices.driver import guard
from clopt._devices.profile import Profile, fits, profile_of
from clopt._errors import DeviceError
from clopt._programs.source import Source

Queue: TypeAlias = cl.CommandQueue

_COMPLETE = cl.command_execution_status.COMPLETE
# Bytes. NVIDIA faults on filling 4 GiB with a short pattern, so only a last part may get one.
_MAX_PER_FILL = 2**30
_MOST_AHEAD = 8192  # commands. Each holds a kilobyte or two of the driver's memory.


def clear(queue: Queue, buffer: Buffer) -> None:
    """Zero a new buffer, and wait: NVIDIA allocates at first use, and only then runs out."""
    for start in range(0, buffer.size, _MAX_PER_FILL):
        size = min(buffer.size - start, _MAX_PER_FILL)
        word = np.zeros(1, np.uint8 if size % 4 else np.uint32)
        cl.enqueue_fill_buffer(queue, buffer, word, start, size).wait()


class OpenCLDevice(Device):
    context: cl.Context

    def __init__(self, queue: Queue, profile: Profile) -> None:
        super().__init__(queue.device.name, profile, queue.context)
        self.queue = queue
        out_of_order = queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self._fence = [partial(cl.enqueue_barrier, queue)] if out_of_order else []
        # For waits that must not stand behind the user's work, or behind later steps.
        self._side = cl.CommandQueue(self.context, queue.device)
        # Events not yet seen to end. Dropping that of a copy would wait for it.
        self._unchecked: deque[cl.Event] = deque()
        self._checking, self._failed = threading.RLock(), False
        _alive.add(self)

    def empty(self, nbytes: int) -> Buffer:
        if nbytes > self.profile.max_buffer:
            raise DeviceError(
                f"{nbytes} bytes are needed in one buffer, and the largest that "
                f"{self.name} allows is {self.profile.max_buffer}; split the tensor"
            )
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def zeros(self, nbytes: int) -> Buffer:
        clear(self._side, buffer := self.empty(nbytes))
        return buffer

    def array(
        self, buffer: Buffer, shape: Any, dtype: Any, offset: int = 0, strides: Any = None
    ) -> Any:
        return Array(self.queue, shape, dtype, data=buffer, offset=offset, strides=strides)

    def wrap(self, data: Bytes) -> Buffer:
        """The host's own memory as a buffer, where the profile says that it can be used."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=data)

    def upload(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        self._copy(buffer, data, dst_offset=offset)

    def download(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        self._copy(data, buffer, src_offset=offset)

    def _copy(self, target: Any, source: Any, **offset: Any) -> None:
        self.follow(())
        self._unchecked.append(
            cl.enqueue_copy(self.queue, target, source, is_blocking=False, **offset)
        )

    def write(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        cl.enqueue_copy(self._side, buffer, data, dst_offset=offset, wait_for=after)

    def read(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        cl.enqueue_copy(self._side, data, buffer, src_offset=offset, wait_for=after)
        self.check()

    def compile(self, source: Source, *flags: str) -> Program:
        return compiler.program(self.queue, source, *flags)

    def launch(self, program: Program, name: str, groups: int, group: int) -> Launch | None:
        kernel = compiler.kernel(program, name)
        if not fits(kernel, self.queue.device, group):
            return None
        run = partial(cl.enqueue_nd_range_kernel, self.queue, kernel, (groups * group,), (group,))
        return Launch(kernel.set_arg, [run, *self._fence])

    def marker(self) -> Command:
        return partial(cl.enqueue_marker, self.queue)

    def capturing(self) -> bool:
        return False

    def follow(self, events: Sequence[Event]) -> None:
        if self._failed:
            self.check()
        for barrier in self._fence:
            barrier()
        if events and (foreign := [e for e in events if e.command_queue != self.queue]):
            for queue in {event.command_queue for event in foreign} - {None}:  # None: a user event
                queue.flush()  # Waiting for a command that was never submitted would hang.
            self._unchecked.append(cl.enqueue_barrier(self.queue, wait_for=foreign))

    def submit(self, outcomes: Sequence[Event]) -> Event:
        self.queue.flush()
        self._unchecked.extend(outcomes)
        self.check()  # Here, while the device is busy, it costs a step no time.
        return outcomes[-1]

    def has_ended(self, event: Event) -> bool:
        return bool(event.command_execution_status <= _COMPLETE)

    def check(self) -> None:
        unchecked = self._unchecked
        with self._checking:
            if len(unchecked) > _MOST_AHEAD:
                unchecked[-_MOST_AHEAD // 2].wait()
            while unchecked and (status := unchecked[0].command_execution_status) <= _COMPLETE:
                if status != _COMPLETE:
                    self._failed = True
                    raise DeviceError(
                        f"a command failed on {self.name} (status {status}), so the weights and "
                        "state on its queue cannot be trusted; start again from a checkpoint"
                    )
                unchecked.popleft()

    def wait(self) -> None:
        # rusticl's finish() returns at once if every command has been flushed already.
        cl.enqueue_marker(self.queue)
        self.queue.finish()  # This alone would hide a failure.
        self.check()


_alive: weakref.WeakSet[OpenCLDevice] = weakref.WeakSet()


@lru_cache(16)  # It is bounded, because a device keeps its context alive.
def _place_for_device(queue: Queue) -> list[OpenCLDevice]:
    return []


def device_of(queue: Queue, profile: Profile | None = None) -> OpenCLDevice:
    """The device for this queue. A queue that is new to clopt may be given another profile."""
    with guard:
        if not (place := _place_for_device(queue)):
            place.append(OpenCLDevice(queue, profile or profile_of(queue.device)))
        return place[0]


def another_queue(like: Queue, profile: Profile) -> Queue:
    """A queue on the same device, for which kernels are made as this profile says."""
    with guard:
        return device_of(cl.CommandQueue(like.context, like.device), profile).queue


def _abandon() -> None:
    """Leak each device in a forked child. To free its events would wait for absent threads."""
    for device in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)
