"""A framework's CUDA stream as a device. It runs what NVIDIA's OpenCL compiler made."""

import ctypes
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from clopt._devices.cuda_driver import call, card_at, cu, require_success
from clopt._devices.device import Buffer, Bytes, Command, Device, Event, Launch, Outcome, Program
from clopt._errors import DeviceError
from clopt._programs.source import Source

# Bytes. The driver takes so many into the command itself, and with more may wait for the stream.
_MOST_AN_UPLOAD = 2**16


@dataclass(eq=False)
class Block:
    """A buffer: memory that lives as long as its owner."""

    address: int
    owner: Any


class _Event:
    def __init__(self) -> None:
        self.handle = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._destroy = cu.cuEventDestroy

    def __del__(self) -> None:
        if hasattr(self, "_destroy"):
            self._destroy(self.handle)


class CudaStream(Device):
    """Whichever stream is current. A subclass says which that is, and provides the memory."""

    def __init__(self, index: int, make_room: Callable[[], None]) -> None:
        """`make_room` has the framework give back memory that it does not use."""
        self._card = card = card_at(index, make_room)
        super().__init__(card.compiler.name, card.compiler.profile, card)
        # Every launch holds this one handle, so that changing it moves them all.
        self._stream = ctypes.c_void_p()
        self._handle = 0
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
    def _share(self, blocks: Iterable[Block]) -> None:
        """Once freed, these are not to be reused before the current stream is done with them."""

    def empty(self, nbytes: int) -> Buffer:
        self._move()
        with self._card.aside() as side:
            block = self._allocate(max(nbytes, 1), side)
        self._share([block])
        self._blocks.add(block)
        return block

    def zeros(self, nbytes: int) -> Buffer:
        block = self.empty(nbytes)
        with self._card.aside() as side:
            call(cu.cuMemsetD8Async, block.address, 0, nbytes, side)
        return block

    def upload(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        """The driver has read ordinary host memory by the time that it returns."""
        self._move_uncaptured()
        source, target = data.ctypes.data, buffer.address + offset
        with self._card:
            for start in range(0, data.size, _MOST_AN_UPLOAD):
                size = min(data.size - start, _MOST_AN_UPLOAD)
                status = self._card.upload(target + start, source + start, size, self._stream)
                require_success(status, "a copy to the card")

    def download(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        self._move_uncaptured()
        with self._card:
            source = buffer.address + offset
            call(cu.cuMemcpyDtoHAsync, data.ctypes.data, source, data.size, self._handle)

    def write(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        self._copy(cu.cuMemcpyHtoDAsync, buffer.address + offset, data.ctypes.data, data, after)

    def read(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        self._copy(cu.cuMemcpyDtoHAsync, data.ctypes.data, buffer.address + offset, data, after)
        self.check()

    def _copy(
        self, copy: Any, target: int, source: int, data: Bytes, after: Sequence[Event]
    ) -> None:
        if after and self._captured:  # No event tells of a graph's replays.
            self.wait()
        with self._card.aside() as side:
            for event in filter(None, after):
                call(cu.cuEventSynchronize, event.handle)
            call(copy, target, source, data.size, side)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with self._card.aside(), self._card.compiler.holding():
            yield

    def compile(self, source: Source, *flags: str) -> Program:
        return self._card.module(source, *flags)

    def launch(self, program: Program, name: str, groups: int, group: int) -> Launch | None:
        with self._card.aside():
            function = call(cu.cuModuleGetFunction, program, name.encode())
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            if group > call(cu.cuFuncGetAttribute, limit, function):
                return None
        arguments = _Arguments(self.profile.max_arguments)
        sizes = groups, 1, 1, group, 1, 1
        card, rest = self._card, (0, self._stream, arguments.pointers, None)
        run = partial(card.launch, int(function), *sizes, *rest)
        return Launch(arguments.set, [card.enter, run, card.leave])

    def marker(self) -> Command:
        return int  # It returns 0, which is success.

    def capturing(self) -> bool:
        stream = self._current()  # The default one cannot be captured.
        return bool(stream and call(cu.cuStreamIsCapturing, stream))

    def follow(self, events: Sequence[Event]) -> None:
        self.check()
        self._move()
        self._after(events)

    def submit(self, outcomes: Sequence[Outcome]) -> Event:
        self._failure = max(self._failure, *outcomes)
        self.check()
        if self.capturing():
            self._captured = True
            return None
        with self._card:
            call(cu.cuEventRecord, (done := _Event()).handle, self._handle)
        self._done = done
        return done

    def has_ended(self, event: Event) -> bool:
        return not cu.cuEventQuery(event.handle)[0]

    def check(self) -> None:
        if self._failure:
            raise DeviceError(
                f"a launch failed on {self.name} ({cu.CUresult(self._failure).name}), so the "
                "weights and state cannot be trusted; start again from a checkpoint"
            )

    def wait(self) -> None:
        self._move_uncaptured()
        with self._card:
            call(cu.cuStreamSynchronize, self._handle)
        self.check()

    def _move(self) -> None:
        """Go on in the current stream, after what was done in another."""
        if (stream := self._current()) != self._handle:
            self._share(list(self._blocks))
            self._after([self._done])
            self._stream.value = self._handle = stream

    def _after(self, events: Sequence[Event]) -> None:
        if events and not self.capturing():  # A graph cannot wait for what is outside it.
            with self._card:
                for event in filter(None, events):
                    call(cu.cuStreamWaitEvent, self._current(), event.handle, 0)

    def _move_uncaptured(self) -> None:
        self.refuse_capture()
        self._move()


class _Arguments:
    """A kernel's, as CUDA takes them. It copies their values at each launch."""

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
