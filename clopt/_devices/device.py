"""What clopt needs of a device. Nothing above this package knows how it is done."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clopt._devices.profile import Profile
from clopt._errors import Error
from clopt._programs.source import Source

if TYPE_CHECKING:
    from clopt._devices.cards.lanes import Lanes

# Handles that only their device looks into.
Buffer: TypeAlias = Any
Program: TypeAlias = Any
Event: TypeAlias = Any
Outcome: TypeAlias = Any  # tells, then or later, whether a command failed

# A call that enqueues work. If it runs no Python bytecode, Ctrl-C cannot interrupt it.
Command: TypeAlias = Callable[[], Outcome]
Bytes: TypeAlias = NDArray[np.uint8]


class Launch(NamedTuple):
    """A kernel with its own arguments and sizes."""

    set_argument: Callable[[int, Any], None]
    commands: Sequence[Command]


class Device(ABC):
    """Work runs in the order in which it is enqueued."""

    lanes: "Lanes | None" = None  # for an optimizer whose state is offloaded

    def __init__(self, name: str, profile: Profile, context: object) -> None:
        """Devices with the same `context` reach the same memory."""
        self.name, self.profile, self.context = name, profile, context
        # Small buffers for results. Allocating one for each step would cost more than a launch.
        self.spare_buffers: deque[Buffer] = deque(maxlen=64)

    @abstractmethod
    def empty(self, nbytes: int) -> Buffer: ...

    @abstractmethod
    def zeros(self, nbytes: int) -> Buffer:
        """A buffer of zeros. If memory is short, this call raises, and not a later launch."""

    @abstractmethod
    def array(
        self, buffer: Buffer, shape: Any, dtype: Any, offset: int = 0, strides: Any = None
    ) -> Any:
        """A view of the buffer as the users' kind of array. With no buffer, new memory."""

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
        """Prepare a launch. Returns None if the kernel does not fit in groups of this size."""

    @abstractmethod
    def marker(self) -> Command:
        """A command that does nothing."""

    @abstractmethod
    def follow(self, events: Sequence[Event]) -> None:
        """Make the commands that are enqueued next wait for these events."""

    @abstractmethod
    def submit(self, outcomes: Sequence[Outcome]) -> Event:
        """Start the commands that returned these outcomes. Returns an event for their end."""

    @abstractmethod
    def has_ended(self, event: Event) -> bool: ...

    @abstractmethod
    def check(self) -> None:
        """Raise DeviceError if any command has ever failed, since memory may then be corrupt."""

    @abstractmethod
    def wait(self) -> None:
        """Wait until every enqueued command has ended, and then `check`."""

    @abstractmethod
    def capturing(self) -> bool:
        """Whether commands are being recorded in a graph, to be run later and many times."""

    def compiling(self) -> AbstractContextManager[object]:
        """A block in which several compilations share the cost of starting the compiler."""
        return nullcontext()

    def refuse_capture(self) -> None:
        if self.capturing():
            raise Error(
                "only a step or a loss can be captured in a CUDA graph; do all else outside it"
            )

    def constant(self, values: NDArray[Any]) -> Buffer:
        """A buffer that holds these contiguous values."""
        self.write(buffer := self.empty(values.nbytes), 0, raw(values))
        return buffer


def raw(array: NDArray[Any]) -> Bytes:
    """The bytes of a C-contiguous array. Python's buffer protocol has no bfloat16."""
    return array.reshape(-1).view(np.uint8)
