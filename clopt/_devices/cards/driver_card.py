"""A card whose driver has the calls of CUDA's. HIP's has them too, under other names."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from clopt._devices.cards.card import Block, Card
from clopt._devices.cards.compiler import Compiler
from clopt._devices.device import Event, Launch, Program
from clopt._devices.profile import Profile
from clopt._errors import DeviceError

_P = c_void_p  # a handle, an address, or the place for a result

# Each call's arguments. It returns 0 for success, and writes any result through a pointer.
CALLS: dict[str, tuple[Any, ...]] = {
    "exchange_capture_mode": (_P,),
    "error_name": (c_int, _P),
    "create_stream": (_P, c_uint),
    "wait_for_stream": (_P,),
    "is_capturing": (_P, _P),
    "follow_event": (_P, _P, c_uint),
    "create_event": (_P, c_uint),
    "destroy_event": (_P,),
    "record_event": (_P, _P),
    "query_event": (_P,),
    "wait_for_event": (_P,),
    "allocate_pinned": (_P, c_size_t, c_uint),
    "free_pinned": (_P,),
    "fill": (_P, c_ubyte, c_size_t, _P),
    "upload": (_P, _P, c_size_t, _P),
    "download": (_P, _P, c_size_t, _P),
    "load_module": (_P, _P),
    "get_function": (_P, _P, _P),
    "get_function_attribute": (_P, c_int, _P),
    "launch": (_P, *[c_uint] * 7, _P, _P, _P),
}
# Flags and an attribute, which both drivers number alike.
NON_BLOCKING, RELAXED_CAPTURE, NO_TIMING, MAX_GROUP_ATTRIBUTE = 1, 2, 2, 0
MOST_BYTES = 2**38  # Neither has a largest buffer. This is what an offset in a table can reach.

Call = Callable[..., int]


class Visit(NamedTuple):
    """The calls that make a card the thread's current one, and the one that undoes them."""

    enter: Sequence[Call]
    leave: Call


def functions_in(
    library: ctypes.CDLL, symbols: Mapping[str, str], arguments: Mapping[str, Sequence[Any]]
) -> dict[str, Call]:
    """The library's functions, given each one's symbol and the types of its arguments."""
    functions: dict[str, Any] = {name: library[symbol] for name, symbol in symbols.items()}
    for name, function in functions.items():
        function.argtypes = arguments[name]
    return functions


class _Event:
    def __init__(self, handle: int, destroy: Call) -> None:
        self.handle, self._destroy = handle, destroy

    def __del__(self) -> None:
        self._destroy(self.handle)


class DriverCard(Card):
    def __init__(
        self,
        driver: Mapping[str, Call],
        visit: Callable[[], Visit],
        name: str,
        driver_version: str,
        compiler: Compiler,
        profile: Profile,
    ) -> None:
        """`driver` has a function for each of the `CALLS`."""
        self._driver, self._visit, self.name = driver, visit, name
        self._side = self._result_of("create_stream", NON_BLOCKING)
        super().__init__(name, driver_version, compiler, profile)

    def load(self, binary: bytes, flags: Sequence[str]) -> Program:
        # HIP may read the binary only when a kernel is first used, so it stays with the module.
        return self._result_of("load_module", binary), binary

    def launch(
        self, program: Program, name: str, groups: int, group: int, stream: c_void_p
    ) -> Launch | None:
        with self.side_stream():
            function = self._result_of("get_function", program[0], name.encode())
            if group > self._result_of(
                "get_function_attribute", MAX_GROUP_ATTRIBUTE, function, kind=c_int
            ):
                return None
        arguments, sizes = _Arguments(self.profile.max_arguments), (groups, 1, 1, group, 1, 1, 0)
        run = partial(self._driver["launch"], function, *sizes, stream, arguments.pointers, None)
        enter, leave = self._visit()
        calls: list[Call] = [*enter, run, leave]
        statuses = zip(*(iter(call, None) for call in calls), strict=False)
        command = self._launcher(statuses, (0,) * len(calls), lambda s: self._error_name(max(s)))
        return Launch(arguments.set, [command])

    @contextmanager
    def side_stream(self) -> Iterator[int]:
        self._call("exchange_capture_mode", mode := (c_int * 1)(RELAXED_CAPTURE))
        try:
            yield self._side
            self.wait_for_stream(self._side)
        finally:
            self._call("exchange_capture_mode", mode)

    def allocate_pinned(self, nbytes: int) -> int:
        with self.side_stream():  # This would otherwise spoil a capture on another thread.
            return self._result_of("allocate_pinned", nbytes, 0)

    def free_pinned(self, address: int) -> None:
        with self.side_stream():
            self._call("free_pinned", address)

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        self._call("fill", address, 0, nbytes, stream)

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call("upload", target, source, nbytes, stream)

    def download(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self._call("download", target, source, nbytes, stream)

    def wait_for_stream(self, stream: int) -> None:
        self._call("wait_for_stream", stream)

    def is_capturing(self, stream: int) -> bool:
        if not stream:  # The default one cannot be captured.
            return False
        self._check("is_capturing", self._driver["is_capturing"](stream, status := (c_int * 1)()))
        return bool(status[0])

    def record(self, stream: int) -> Event:
        event = _Event(self._result_of("create_event", NO_TIMING), self._driver["destroy_event"])
        self._call("record_event", event.handle, stream)
        return event

    def follow(self, event: Event, stream: int) -> None:
        self._call("follow_event", stream, event.handle, 0)

    def has_ended(self, event: Event) -> bool:
        return not self._driver["query_event"](event.handle)

    def wait_for_event(self, event: Event) -> None:
        self._call("wait_for_event", event.handle)

    def _call(self, name: str, *arguments: Any) -> None:
        """Call the driver with this card current. A thread may have none, or another."""
        enter, leave = self._visit()
        for call in enter:
            self._check(name, call())
        try:
            status = self._driver[name](*arguments)
        finally:
            leave()
        self._check(name, status)

    def _result_of(self, name: str, *arguments: Any, kind: Any = c_void_p) -> int:
        self._call(name, result := (kind * 1)(), *arguments)
        return int(result[0])

    def _check(self, name: str, status: int) -> None:
        if status:
            raise DeviceError(f"{name} failed on {self.name}: {self._error_name(status)}")

    def _error_name(self, status: int) -> str:
        self._driver["error_name"](status, name := (ctypes.c_char_p * 1)())
        return name[0].decode() if name[0] else f"error {status}"


class _Arguments:
    """A kernel's arguments, as a pointer to each. The driver copies the values at each launch."""

    def __init__(self, most: int) -> None:
        # One allocation, so that the values last as long as the pointers to them.
        pointers, self._values = np.zeros((2, most), np.uint64)
        pointers[:] = self._values.ctypes.data + 8 * np.arange(most, dtype=np.uint64)
        self.pointers = (c_void_p * most).from_buffer(pointers.data)

    def set(self, index: int, value: Block | np.generic | None) -> None:
        if isinstance(value, np.generic):
            self._values[index] = int.from_bytes(value.tobytes(), "little")
        else:
            self._values[index] = 0 if value is None else value.address
