"""A framework's stream as a device, on any vendor's `Card`."""

import ctypes
import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from clopt._devices.cards.card import Block, Card
from clopt._devices.device import Buffer, Bytes, Command, Device, Event, Launch, Outcome, Program
from clopt._programs.source import Source


class Stream(Device):
    """Enqueues on the framework's current stream, whichever that is at each call.

    A subclass for the framework says which stream is current, and provides the memory.
    """

    def __init__(self, card: Card) -> None:
        super().__init__(card.name, card.profile, card)
        self._card = card
        # Every launch holds this one object, so changing its value moves them all to that stream.
        self._stream = ctypes.c_void_p()
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._done: Event = None  # follows all that was submitted
        self._captured = False

    @abstractmethod
    def _current(self) -> int:
        """The handle of the framework's current stream."""

    @abstractmethod
    def _allocate(self, nbytes: int, stream: int) -> Block:
        """Memory that is free for work on this stream."""

    @abstractmethod
    def _mark_used(self, blocks: Iterable[Block], stream: int | None = None) -> None:
        """Keep the framework from reusing these, once freed, until a stream is done with them.

        By default, that is the current one.
        """

    def empty(self, nbytes: int) -> Buffer:
        self._switch_to_current()
        with self._card.side_stream() as side:
            block = self._allocate(max(nbytes, 1), side)
        for stream in (None, *(self.lanes.streams if self.lanes else ())):
            self._mark_used([block], stream)
        self._blocks.add(block)
        return block

    def zeros(self, nbytes: int) -> Buffer:
        block = self.empty(nbytes)
        with self._card.side_stream() as side:
            self._card.clear(block.address, max(nbytes, 1), side)
        return block

    def upload(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        if buffer.on_host:
            self.wait()
            ctypes.memmove(buffer.address + offset, data.ctypes.data, data.size)
        else:
            self._card.staging.upload(buffer.address + offset, data, self._outside_capture())

    def download(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        if buffer.on_host:
            self.wait()
            ctypes.memmove(data.ctypes.data, buffer.address + offset, data.size)
        else:
            stream = self._outside_capture()
            self._card.download(data.ctypes.data, buffer.address + offset, data.size, stream)

    def wait(self) -> None:
        stream = self._outside_capture()
        if self.lanes:
            self.lanes.join()
        self._card.wait_for_stream(stream)

    def _outside_capture(self) -> int:
        self.refuse_capture()
        return self._switch_to_current()

    def write(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        with self._side_stream_after(after) as side:
            self._card.upload(buffer.address + offset, data.ctypes.data, data.size, side)

    def read(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        with self._side_stream_after(after) as side:
            self._card.download(data.ctypes.data, buffer.address + offset, data.size, side)

    @contextmanager
    def _side_stream_after(self, events: Sequence[Event]) -> Iterator[int]:
        if events and self._captured:  # No event tells of a graph's replays.
            self.wait()
        with self._card.side_stream() as side:
            for event in filter(None, events):
                self._card.wait_for_event(event)
            yield side

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with self._card.side_stream(), self._card.compiler.session():
            yield

    def compile(self, source: Source, *flags: str) -> Program:
        return self._card.program(source, *flags)

    def launch(self, program: Program, name: str, groups: int, group: int) -> Launch | None:
        return self._card.launch(program, name, groups, group, self._stream)

    def marker(self) -> Command:
        return int  # any call that does nothing

    def capturing(self) -> bool:
        return self._card.is_capturing(self._current())

    def follow(self, events: Sequence[Event]) -> None:
        self._switch_to_current()
        self._enqueue_waits(events)

    def submit(self, outcomes: Sequence[Outcome]) -> Event:
        if self.capturing():
            self._captured = True
            return None
        self._done = self._card.record(self._stream.value or 0)
        return self._done

    def has_ended(self, event: Event) -> bool:
        return self._card.has_ended(event)

    def check(self) -> None:
        """There is nothing to do: a launch that fails raises at once."""

    def _switch_to_current(self) -> int:
        """If the framework has changed streams, go on in the new one, after the old one's work."""
        if (stream := self._current()) != (self._stream.value or 0):
            self._mark_used(list(self._blocks))
            self._enqueue_waits([self._done])
            self._stream.value = stream
        return stream

    def _enqueue_waits(self, events: Sequence[Event]) -> None:
        if events and not self.capturing():  # A graph cannot wait for what is outside it.
            for event in filter(None, events):
                self._card.follow(event, self._current())
