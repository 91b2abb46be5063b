"""What clopt needs of a device. Nothing above this package knows how it is done."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clopt._devices.profile import Profile
from clopt._programs.source import Source

# Handles that only their device looks into.
Buffer: TypeAlias = Any
Program: TypeAlias = Any
Event: TypeAlias = Any

# Enqueues work, and returns its event. If it runs no bytecode, Ctrl-C cannot fall inside it.
Command: TypeAlias = Callable[[], Event]
Bytes: TypeAlias = NDArray[np.uint8]


class Launch(NamedTuple):
    """A kernel with its own arguments and sizes."""

    set_argument: Callable[[int, Any], None]
    commands: Sequence[Command]


class Device(ABC):
    """Work runs in the order in which it is enqueued."""

    def __init__(self, name: str, profile: Profile) -> None:
        self.name, self.profile = name, profile
        # Small buffers for results. Allocating one for each step would cost more than a launch.
        self.spare_buffers: deque[Buffer] = deque(maxlen=64)

    @abstractmethod
    def empty(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def zeros(self, nbytes: int) -> Buffer:
        """If memory is short, it is this that raises, and not a later launch."""

    @abstractmethod
    def wrap(self, data: Bytes) -> Buffer:
        """The host's own memory as a buffer, where the profile says that it can be used."""

    @abstractmethod
    def upload(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        """Enqueue a copy. The data is kept until it has been read, and must not change."""

    @abstractmethod
    def download(self, buffer: Buffer, offset: int, data: Bytes) -> None:
        """Enqueue a copy. The data is there after `wait`."""

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        """Copy at once, waiting for these events and for no other work."""

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, data: Bytes, after: Sequence[Event] = ()) -> None:
        """Copy at once, waiting for these events and for no other work."""

    @abstractmethod
    def compile(self, source: Source, *flags: str) -> Program: ...

    @abstractmethod
    def launch(self, program: Program, name: str, groups: int, group: int) -> Launch | None:
        """None if the built kernel does not fit in work-groups of this size."""

    @abstractmethod
    def marker(self) -> Command:
        """A command that does nothing."""

    @abstractmethod
    def follow(self, events: Sequence[Event]) -> None:
        """Have what is enqueued next wait for these events too."""

    @abstractmethod
    def submit(self, events: Sequence[Event]) -> None:
        """Start the commands that gave these events, look out for their failure, and check."""

    @abstractmethod
    def check(self) -> None:
        """Raise if a command has failed, now and ever after: what it left in memory is unknown."""

    @abstractmethod
    def wait(self) -> None:
        """Until all that is enqueued has ended, and then check."""

    def constant(self, values: NDArray[Any]) -> Buffer:
        """A buffer that holds these contiguous values."""
        self.write(buffer := self.empty(values.nbytes), 0, raw(values))
        return buffer


def raw(array: NDArray[Any]) -> Bytes:
    """The bytes of a C-contiguous array. Python's buffer protocol has no bfloat16."""
    return array.reshape(-1).view(np.uint8)
