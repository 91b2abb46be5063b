"""A card as all streams on it share it: a vendor's driver, and a compiler.

Adding a vendor means writing these two, as `cuda.py` does. `stream.py` does the rest.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from ctypes import c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import partial
from typing import Any, TypeAlias

from clopt._devices.compiler import count_memory_hit
from clopt._devices.device import Program
from clopt._devices.profile import Profile
from clopt._errors import DeviceError
from clopt._programs.source import Source

_P = c_void_p  # a handle, an address, or the place for a result

# The calls that a stream needs, with their arguments in the order of CUDA's driver API. Each
# returns 0 for success, and writes any result through a pointer among its arguments.
CALLS: dict[str, tuple[Any, ...]] = {
    "push_context": (_P,),
    "pop_context": (_P,),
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
    "fill": (_P, c_ubyte, c_size_t, _P),
    "upload": (_P, _P, c_size_t, _P),
    "download": (_P, _P, c_size_t, _P),
    "load_module": (_P, _P),
    "get_function": (_P, _P, _P),
    "get_function_attribute": (_P, c_int, _P),
    "launch": (_P, *[c_uint] * 7, _P, _P, _P),
}
_NON_BLOCKING, _RELAXED_CAPTURE = 1, 2  # flags, as CUDA numbers them

Driver: TypeAlias = Mapping[str, Callable[..., int]]  # a function for each of the CALLS


class UnavailableError(DeviceError):
    """Kernels cannot run on the framework's own stream, for this reason."""

    def __str__(self) -> str:
        return f"{self.args[0]}; pass offload=True to step through host memory"


def driver_in(library: ctypes.CDLL, symbols: Mapping[str, str]) -> Driver:
    """The library's functions, given its name for each of the `CALLS`.

    They are called with no wrapper, in which Ctrl-C could hide that a kernel had been launched.
    """
    return {
        name: ctypes.CFUNCTYPE(c_int, *types)((symbols[name], library))
        for name, types in CALLS.items()
    }


class Compiler(ABC):
    """Turns OpenCL C into the binaries that one card's driver loads."""

    name: str  # of the card
    profile: Profile

    @abstractmethod
    def compile(self, source: Source, *flags: str) -> bytes: ...

    @abstractmethod
    def session(self) -> AbstractContextManager[object]:
        """Compilations inside this block share whatever is costly to set up."""


class Card:
    """Inside `with card`, its context is current. A thread may have none, or another card's."""

    def __init__(self, driver: Driver, compiler: Compiler, context: int) -> None:
        self.driver, self.compiler = driver, compiler
        self.enter = partial(driver["push_context"], context)
        self.leave = partial(driver["pop_context"], None)
        self._modules: dict[tuple[str, tuple[str, ...]], Program] = {}
        with self:
            self._side_stream = self.result_of("create_stream", _NON_BLOCKING)

    def __enter__(self) -> None:
        if status := self.enter():
            raise self._failure("push_context", status)

    def __exit__(self, *_: object) -> None:
        self.leave()

    def call(self, name: str, *arguments: Any) -> None:
        """Call the driver. Raises DeviceError if that fails."""
        if status := self.driver[name](*arguments):
            raise self._failure(name, status)

    def result_of(self, name: str, *arguments: Any, kind: Any = c_void_p) -> int:
        self.call(name, result := (kind * 1)(), *arguments)
        return int(result[0])

    def error_name(self, status: int) -> str:
        self.driver["error_name"](status, name := (ctypes.c_char_p * 1)())
        return name[0].decode() if name[0] else f"error {status}"

    def _failure(self, name: str, status: int) -> DeviceError:
        return DeviceError(f"{name} failed on {self.compiler.name}: {self.error_name(status)}")

    @contextmanager
    def side_stream(self) -> Iterator[int]:
        """A stream for work that must not queue behind the user's, or be captured with it.

        The end of the block waits for that work.
        """
        with self:
            self.call("exchange_capture_mode", mode := (c_int * 1)(_RELAXED_CAPTURE))
            try:
                yield self._side_stream
                self.call("wait_for_stream", self._side_stream)
            finally:
                self.driver["exchange_capture_mode"](mode)

    def module(self, source: Source, *flags: str) -> Program:
        if (key := (source.text, flags)) in self._modules:
            count_memory_hit()
            return self._modules[key]
        with self.side_stream():
            binary = self.compiler.compile(source, *flags)
            try:
                return self._modules.setdefault(key, self.result_of("load_module", binary))
            except DeviceError as error:
                raise UnavailableError(f"the driver did not load a kernel ({error})") from None
