"""Kernels that are bound once and enqueued many times."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from clopt._devices.cards.lanes import Lanes
from clopt._devices.device import Buffer, Command, Device, Launch, Program
from clopt._devices.profile import Profile, power_of_two_within
from clopt._dtypes import DType
from clopt._errors import DeviceError
from clopt._launch import planner
from clopt._launch.kernel import Argument, Kernel, local_bytes, source_of
from clopt._launch.planner import Job
from clopt._programs.source import Source
from clopt._tensors import arena
from clopt._tensors.bindings import Bindings
from clopt._tensors.view import View

_LONGEST_PIECE = 1024  # bytes, with room to spare: bounds the table of a launch
_ADDRESSES = Argument("addresses", "const ulong", buffer=True)

_Setter = Callable[[int, Any], None]


class _Use(NamedTuple):
    """Where one launch takes a named argument."""

    set_argument: _Setter
    position: int
    number_type: Any  # None for a buffer


class _TooLargeError(Exception):
    """The device cannot run this kernel in work-groups of the size that it was declared with."""


def planned(device: Device, fill: Callable[["Plan"], object], dry: bool = False) -> "Plan":
    """The plan that `fill` makes. If a kernel does not fit, it tries smaller work-groups."""
    profile = device.profile
    while True:
        try:
            with device.compiling():
                fill(plan := Plan(device, profile, dry))
        except _TooLargeError as error:
            (kernel,) = error.args
            if kernel.shape.group == 1:
                raise DeviceError(f"{device.name} has no room for {kernel.name}") from None
            profile = replace(profile, max_group=kernel.shape.group // 2)
        else:
            if len(plan.commands) == plan.scratch_only:  # A run needs an event to end on.
                plan.commands.append(device.marker())
            return plan


class Plan:
    """A list of launches, of kernels declared for `profile`. A `dry` plan only lists sources."""

    def __init__(self, device: Device, profile: Profile, dry: bool) -> None:
        self.device, self.profile, self._dry = device, profile, dry
        self.sources: list[tuple[Source, tuple[str, ...]]] = []  # each with its compiler's flags
        self.commands: list[Command] = []
        self.scratch_only = 0  # how many commands at the start write nothing but scratch memory
        self.result: DType | None = None  # what a kernel writes to the argument `result`
        self.nbytes = 0  # of tables and scratch memory
        self._kept: list[object] = []  # A kernel does not keep its buffers alive.
        self._slots: list[tuple[_Setter, int, int]] = []  # argument, and the bindings' buffer
        self._bound: Callable[[], Bindings | None] = lambda: None
        self._arguments: dict[str, list[_Use]] = defaultdict(list)
        self._values: dict[str, object] = {}
        self._address_buffer: Buffer | None = None
        self._addresses: object = None  # that it holds
        self._lanes: Lanes | None = None  # inside `on_lanes`

    def scratch(self, sizes: Sequence[int], alignment: int = arena.ALIGNMENT) -> list[View]:
        """Memory that lives as long as the plan."""
        self.nbytes += sum(sizes)
        return arena.pack(sizes, self.device.zeros, self.profile.max_buffer, alignment=alignment)

    def add(self, kernel: Kernel, jobs: Iterable[Job], piece: int = 0) -> None:
        """Append the launches that do these jobs, each of at most `piece` units."""
        names = [operand.name for operand in kernel.operands]
        kinds: dict[frozenset[str], list[Job]] = defaultdict(list)
        for job in jobs:
            if job.units:
                kinds[frozenset([name for name in names if job.views[name].by_address])].append(job)
        for by_address, alike in kinds.items():
            arguments = kernel.arguments + (_ADDRESSES,) * bool(by_address)
            own = replace(kernel, by_address=by_address, arguments=arguments)
            self._add_launches(own, alike, piece or self.profile.piece)

    def _add_launches(self, kernel: Kernel, jobs: list[Job], piece: int) -> None:
        device, profile = self.device, self.profile
        source, flags = source_of(kernel, profile), kernel.flags(profile)
        self.sources.append((source, flags))
        if local_bytes(kernel, source) > profile.local_memory:  # It might not even compile.
            raise _TooLargeError(kernel)
        if self._dry:
            return
        program, slots = device.compile(source, *flags), kernel.slots(profile)
        max_pieces = max(1, profile.max_buffer // _LONGEST_PIECE)
        remote, lanes = self._remote(kernel, jobs), self._lanes
        if lanes and remote:
            unit_bytes = sum(kernel.operands[k].itemsize / kernel.operands[k].per for k in remote)
            fitting = power_of_two_within(int(lanes.nbytes / unit_bytes))
            piece = min(piece, max(fitting, kernel.chunk))
            self.commands.append(lanes.fork)
        for table in planner.tables(kernel, slots, jobs, piece, max_pieces, remote):
            self._add_launch(kernel, program, slots, table)

    def _remote(self, kernel: Kernel, jobs: list[Job]) -> list[int]:
        """The places of the operands that are walked in host memory, and so go through lanes."""
        if not (lanes := self._lanes):
            return []
        return [
            k
            for k, o in enumerate(kernel.operands)
            if o.itemsize and all(lanes.is_remote(job.views[o.name].memory[0]) for job in jobs)
        ]

    def _add_launch(
        self, kernel: Kernel, program: Program, slots: Sequence[int], table: planner.Table
    ) -> None:
        launch, copies = self._launch(kernel, program, table)
        buffers: list[Any] = []
        for k, (used, available) in enumerate(zip(table.buffers, slots, strict=True)):
            buffers += [copies.get(k, each) for each in used] + [None] * (available - len(used))
        for index, buffer in enumerate(buffers):
            if isinstance(buffer, int):
                self._slots.append((launch.set_argument, index, buffer))
            else:
                launch.set_argument(index, buffer)
        for index, argument in enumerate(kernel.arguments, len(buffers)):
            number = kernel.arithmetic.type if argument.ctype == "scalar" else np.int64
            use = _Use(launch.set_argument, index, None if argument.buffer else number)
            self._arguments[argument.name].append(use)
        words = table.words()
        self._kept += [buffers, table.windows, on_device := self.device.constant(words)]
        launch.set_argument(len(buffers) + len(kernel.arguments), on_device)
        self.nbytes += words.nbytes
        self.commands += launch.commands

    def _launch(
        self, kernel: Kernel, program: Program, table: planner.Table
    ) -> tuple[Launch, dict[int, Buffer]]:
        """The launch, and by an operand's place, the buffer that takes its window's copy."""
        device, sizes = self.device, (table.groups, kernel.shape.group)
        if self._lanes and table.windows:
            windows = list(table.windows.values())
            if made := self._lanes.launch(program, kernel.name, sizes, windows, device.empty):
                return made[0], dict(zip(table.windows, made[1], strict=True))
        elif launch := device.launch(program, kernel.name, *sizes):
            return launch, {}
        raise _TooLargeError(kernel)

    @contextmanager
    def on_lanes(self) -> Iterator[None]:
        """Launches on offloaded state that are added inside run beside the device's later work.

        Whoever runs the plan must join the lanes before anything uses what those write.
        """
        self._lanes = self.device.lanes
        yield
        self._lanes = None

    def bind(self, bindings: Bindings, arguments: Mapping[str, Any]) -> None:
        """Set the kernel arguments that have changed since the last run."""
        if self._bound() is not bindings:
            self._bound = lambda: None
            for set_argument, index, buffer in self._slots:
                set_argument(index, bindings.buffers[buffer])
            if _ADDRESSES.name in self._arguments and bindings.addresses != self._addresses:
                self._send_addresses(bindings)
            self._bound = weakref.ref(bindings)
        for name, uses in self._arguments.items():
            value = self._address_buffer if name == _ADDRESSES.name else arguments[name]
            if uses[0].number_type is None:
                for set_argument, index, _ in uses:
                    set_argument(index, value)
            elif self._values.get(name) != value:
                self._values.pop(name, None)
                with np.errstate(over="ignore"):  # A limit beyond float32 is no limit.
                    for set_argument, index, number in uses:
                        set_argument(index, number(value))
                self._values[name] = value

    def _send_addresses(self, bindings: Bindings) -> None:
        self._addresses, data = None, np.frombuffer(bindings.addresses, np.uint8)
        if self._address_buffer is None:
            self._address_buffer = self.device.constant(data)
        else:
            start = bindings.inherited * bindings.addresses.itemsize  # Those never change.
            self.device.upload(self._address_buffer, start, data[start:])
        self._addresses = bindings.addresses
