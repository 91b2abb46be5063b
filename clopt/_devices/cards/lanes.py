"""Updating state that lives in pinned host memory, beside the backward pass.

In an ordinary step, kernels use that memory directly, which is fastest. But they hold the card's
cores while they wait for the bus, and a backward pass needs those. So there, each launch takes a
lane: a stream that copies a window of the state to the card, runs the kernel, and copies the window
back. With several lanes, the bus works in both directions at once.
"""

from collections.abc import Callable, Sequence
from ctypes import c_void_p
from functools import partial
from itertools import accumulate, cycle, product
from typing import NamedTuple

from clopt._devices.cards.card import Block, Card
from clopt._devices.device import Buffer, Command, Event, Launch, Program
from clopt._devices.profile import power_of_two_within

COUNT = 4
LEAST_BYTES, MOST_BYTES = 2**20, 2**25  # that a lane takes of the card
_SHARE = 16  # Between those, a lane takes this fraction of the state.
_ALIGNMENT = 256


class Window(NamedTuple):
    """The part of a buffer that one launch uses."""

    buffer: Buffer
    start: int
    nbytes: int
    is_written: bool


class Lanes:
    def __init__(self, card: Card, streams: Sequence[int], current: Callable[[], int]) -> None:
        """`current` gives the framework's current stream."""
        self._card, self.streams, self._current = card, streams, current
        self._turns = cycle(streams)
        self._memory: dict[int, tuple[Block, int]] = {}  # by stream, with its bytes
        self._origins: set[int] = set()  # the streams whose work the lanes have followed
        self.pinned_bytes = 0

    @property
    def nbytes(self) -> int:
        """How large the windows of one launch should be, in all."""
        return power_of_two_within(min(max(self.pinned_bytes // _SHARE, LEAST_BYTES), MOST_BYTES))

    def is_remote(self, buffer: Buffer) -> bool:
        return isinstance(buffer, Block) and buffer.on_host

    def launch(
        self,
        program: Program,
        name: str,
        sizes: tuple[int, int],
        windows: Sequence[Window],
        empty: Callable[[int], Buffer],
    ) -> tuple[Launch, list[Buffer]] | None:
        """As `Device.launch`, on the next lane. It also returns a buffer for each window's copy."""
        stream = next(self._turns)
        if (launch := self._card.launch(program, name, *sizes, c_void_p(stream))) is None:
            return None
        *offsets, size = accumulate((w.nbytes + -w.nbytes % _ALIGNMENT for w in windows), initial=0)
        if stream not in self._memory or self._memory[stream][1] < size:
            self._memory[stream] = empty(room := max(size, self.nbytes)), room
        memory, _ = self._memory[stream]
        copies = [Block(memory.address + offset, memory) for offset in offsets]
        before: list[Command] = []
        after: list[Command] = []
        for window, copy in zip(windows, copies, strict=True):
            home, nbytes = window.buffer.address + window.start, window.nbytes
            before.append(partial(self._card.upload, copy.address, home, nbytes, stream))
            if window.is_written:
                after.append(partial(self._card.download, home, copy.address, nbytes, stream))
        return launch._replace(commands=[*before, *launch.commands, *after]), [*copies]

    def fork(self) -> None:
        """Make the lanes wait for all that is enqueued on the current stream."""
        self._origins.add(origin := self._current())
        event = self._card.record(origin)
        for stream in self.streams:
            self._card.follow(event, stream)

    def join(self, ends: Sequence[Event] = ()) -> None:
        """Make later work wait for the lanes, or with `ends`, only for those events."""
        # The gradients' memory goes back to the stream that made them, which need not be this one.
        for event, stream in product(ends or self.ends(), {self._current(), *self._origins}):
            self._card.follow(event, stream)
        self._origins = self._origins if ends else set()

    def ends(self) -> list[Event]:
        """Events for the end of all that is now on the lanes."""
        return [self._card.record(stream) for stream in self.streams]
