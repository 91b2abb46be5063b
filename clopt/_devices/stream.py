"""A framework's stream as a device, for any vendor whose driver has the calls in `card.py`."""

import ctypes
import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from clopt._devices.card import Card
from clopt._devices.device import Buffer, Bytes, Command, Device, Event, Launch, Outcome, Program
from clopt._errors import DeviceError
from clopt._programs.source import Source

# Bytes. CUDA's driver copies so many at once. A larger upload may wait for the stream.
_MAX_PER_UPLOAD = 2**16
_NO_TIMING, _MAX_GROUP_ATTRIBUTE = 2, 0  # a flag and an attribute, as CUDA numbers them


@dataclass(eq=False)
class Block:
    """A buffer on a stream. Its memory lives as long as `owner`, the framework's own object."""

    address: int
    owner: Any


class _Event:
    handle = 0

    def __init__(self, card: Card) -> None:
        self._destroy = card.driver["destroy_event"]
        self.handle = card.result_of("create_event", _NO_TIMING)

    def __del__(self) -> None:
        if self.handle:
            self._destroy(self.handle)


class Stream(Device):
    """Enqueues on the framework's current stream, whichever that is at each call.

    A subclass for the framework says which stream is current, and provides the memory.
    """

    def __init__(self, card: Card) -> None:
        super().__init__(card.compiler.name, card.compiler.profile, card)
        self._card = card
        # Every launch holds this one object, so changing its value moves them all to that stream.
        self._stream = ctypes.c_void_p()
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._done: _Event | None = None  # follows all that was submitted
        self._captured, self._failure = False, 0

    @abstractmethod
    def _current(self) -> int:
        """The handle of the framework's current stream."""

    @abstractmethod
    def _allocate(self, nbytes: int, stream: int) -> Block:
        """Memory that is free for work on this stream."""

    @abstractmethod
    def _mark_used(self, blocks: Iterable[Block]) -> None:
        """Keep the framework from reusing these, once freed, until the current stream is done."""

    def empty(self, nbytes: int) -> Buffer:
        self._switch_to_current()
        with self._card.side_stream() as side:
            block = self._allocate(max(nbytes, 1), side)
        self._mark_used([block])
        self._blocks.add(block)
        return block

    def zeros(self, nbytes: int) -> Buffer:
        block = self.empty(nbytes)
        with self._card.side_stream() as side:
            self._card.call("fill", block.address, 0, nbytes, side)
        return block

    def upload(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        """The driver has read ordinary host memory by the time that it returns."""
        source, target = data.ctypes.data, buffer.address + offset
        for start in range(0, data.size, _MAX_PER_UPLOAD):
            size = min(data.size - start, _MAX_PER_UPLOAD)
            self._call_on_stream("upload", target + start, source + start, size)

    def download(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        self._call_on_stream("download", data.ctypes.data, buffer.address + offset, data.size)

    def wait(self) -> None:
        self._call_on_stream("wait_for_stream")
        self.check()

    def _call_on_stream(self, name: str, *arguments: int) -> None:
        self.refuse_capture()
        self._switch_to_current()
        with self._card:
            self._card.call(name, *arguments, self._stream)

    def write(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        self._copy_now(after, "upload", buffer.address + offset, data.ctypes.data, data.size)

    def read(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        self._copy_now(after, "download", data.ctypes.data, buffer.address + offset, data.size)
        self.check()

    def _copy_now(self, after: Sequence[Event], name: str, *arguments: int) -> None:
        if after and self._captured:  # No event tells of a graph's replays.
            self.wait()
        with self._card.side_stream() as side:
            for event in filter(None, after):
                self._card.call("wait_for_event", event.handle)
            self._card.call(name, *arguments, side)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with self._card.side_stream(), self._card.compiler.session():
            yield

    def compile(self, source: Source, *flags: str) -> Program:
        return self._card.module(source, *flags)

    def launch(self, program: Program, name: str, groups: int, group: int) -> Launch | None:
        card = self._card
        with card.side_stream():
            function = card.result_of("get_function", program, name.encode())
            limit = card.result_of(
                "get_function_attribute", _MAX_GROUP_ATTRIBUTE, function, kind=ctypes.c_int
            )
        if group > limit:
            return None
        arguments, sizes = _Arguments(self.profile.max_arguments), (groups, 1, 1, group, 1, 1, 0)
        run = partial(
            card.driver["launch"], function, *sizes, self._stream, arguments.pointers, None
        )
        return Launch(arguments.set, [card.enter, run, card.leave])

    def marker(self) -> Command:
        return int  # It returns 0, which is success.

    def capturing(self) -> bool:
        if not (stream := self._current()):  # The default one cannot be captured.
            return False
        self._card.call("is_capturing", stream, status := (ctypes.c_int * 1)())
        return bool(status[0])

    def follow(self, events: Sequence[Event]) -> None:
        self.check()
        self._switch_to_current()
        self._enqueue_waits(events)

    def submit(self, outcomes: Sequence[Outcome]) -> Event:
        self._failure = max(self._failure, *outcomes)
        self.check()
        if self.capturing():
            self._captured = True
            return None
        with self._card:
            self._card.call("record_event", (done := _Event(self._card)).handle, self._stream)
        self._done = done
        return done

    def has_ended(self, event: Event) -> bool:
        return not self._card.driver["query_event"](event.handle)

    def check(self) -> None:
        if self._failure:
            raise DeviceError(
                f"a launch failed on {self.name} ({self._card.error_name(self._failure)}), so the "
                "weights and state cannot be trusted; start again from a checkpoint"
            )

    def _switch_to_current(self) -> None:
        """If the framework has changed streams, go on in the new one, after the old one's work."""
        if (stream := self._current()) != (self._stream.value or 0):
            self._mark_used(list(self._blocks))
            self._enqueue_waits([self._done])
            self._stream.value = stream

    def _enqueue_waits(self, events: Sequence[Event]) -> None:
        if events and not self.capturing():  # A graph cannot wait for what is outside it.
            with self._card:
                for event in filter(None, events):
                    self._card.call("follow_event", self._current(), event.handle, 0)


class _Arguments:
    """A kernel's arguments, as a pointer to each. The driver copies the values at each launch."""

    def __init__(self, most: int) -> None:
        # One allocation, so that the values last as long as the pointers to them.
        pointers, self._values = np.zeros((2, most), np.uint64)
        pointers[:] = self._values.ctypes.data + 8 * np.arange(most, dtype=np.uint64)
        self.pointers = (ctypes.c_void_p * most).from_buffer(pointers.data)

    def set(self, index: int, value: Block | np.generic | None) -> None:
        if isinstance(value, np.generic):
            self._values[index] = int.from_bytes(value.tobytes(), "little")
        else:
            self._values[index] = 0 if value is None else value.address
