"""A card as all streams on it share it: a vendor's driver, and a compiler.

Adding a vendor means writing these two, as `hip.py` and `comgr.py` do. `stream.py` does the rest.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from clopt._devices import compiler as opencl_compiler
from clopt._devices.cards.compiler import Compiler
from clopt._devices.cards.staging import Staging
from clopt._devices.cards.unavailable import UnavailableError
from clopt._devices.device import Command, Event, Launch, Program
from clopt._devices.profile import Profile
from clopt._errors import DeviceError
from clopt._programs.source import Source


@dataclass(eq=False)
class Block:
    """A buffer on a card. Its memory lives as long as `owner`, the framework's own object."""

    address: int
    owner: Any
    on_host: bool = False  # It is pinned host memory, which the card reaches over the bus.


class Card(ABC):
    """Streams and addresses are integers. A call that fails raises DeviceError."""

    def __init__(self, name: str, driver_version: str, compiler: Compiler, profile: Profile):
        self.name, self.compiler, self.profile = name, compiler, profile
        # What a bug report needs. A change in any of these calls for a new self-check.
        self.facts = {"device": name, "driver": driver_version, "compiler": compiler.description}
        self.staging = Staging(self)
        self._programs: dict[tuple[str, tuple[str, ...]], Program] = {}

    def program(self, source: Source, *flags: str) -> Program:
        if (key := (source.text, flags)) in self._programs:
            opencl_compiler.count("memory_hits")
            return self._programs[key]
        with self.side_stream():
            binary = self.compiler.compile(source, *flags)
            try:
                return self._programs.setdefault(key, self.load(binary, flags))
            except DeviceError as error:
                raise UnavailableError(f"the driver did not load a kernel ({error})") from None

    @abstractmethod
    def load(self, binary: bytes, flags: Sequence[str]) -> Program: ...

    @abstractmethod
    def launch(
        self, program: Program, name: str, groups: int, group: int, stream: ctypes.c_void_p
    ) -> Launch | None:
        """As `Device.launch`. Each run goes to the stream that `stream` holds at that time."""

    @abstractmethod
    def side_stream(self) -> AbstractContextManager[int]:
        """A stream for work that must not queue behind the user's, or be captured with it.

        The end of the block waits for that work.
        """

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> int:
        """Host memory that the card can read while the host goes on."""

    @abstractmethod
    def free_pinned(self, address: int) -> None:
        """The caller must have waited for all work that uses it."""

    @abstractmethod
    def clear(self, address: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def download(self, target: int, source: int, nbytes: int, stream: int) -> None: ...

    @abstractmethod
    def wait_for_stream(self, stream: int) -> None: ...

    @abstractmethod
    def is_capturing(self, stream: int) -> bool: ...

    @abstractmethod
    def record(self, stream: int) -> Event:
        """An event for the end of all that is now on the stream."""

    @abstractmethod
    def follow(self, event: Event, stream: int) -> None:
        """Make the stream's later work wait for the event."""

    @abstractmethod
    def has_ended(self, event: Event) -> bool: ...

    @abstractmethod
    def wait_for_event(self, event: Event) -> None: ...

    def _launcher(
        self, results: Iterator[Hashable], success: Hashable, reason: Callable[[Any], str]
    ) -> Command:
        """A command that launches by taking the next of `results`, and raises if that failed.

        It is built of C's callables alone. In a Python function, Ctrl-C could come between the
        launch and the return, and the kernel would then be launched twice.
        """

        def fail(result: Hashable) -> DeviceError:
            return DeviceError(
                f"a kernel could not be launched on {self.name} ({reason(result)}). If that "
                "happens again after a restart, pass offload=True and a CPU's OpenCL queue, and "
                "report it with the output of `clopt check`"
            )

        return partial(next, map(_Successes(success, fail).__getitem__, results))


class _Successes(dict[Hashable, int]):
    """Looking up any result but `success` raises."""

    def __init__(self, success: Hashable, fail: Callable[[Hashable], Exception]) -> None:
        super().__init__({success: 0})
        self._fail = fail

    def __missing__(self, result: Hashable) -> int:
        raise self._fail(result)
