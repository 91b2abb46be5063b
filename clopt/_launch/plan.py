"""Kernels that are bound once and enqueued many times."""

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from clopt._dtypes import DType
from clopt._errors import DeviceError
from clopt._launch import arena, planner
from clopt._launch.batch import Batch
from clopt._launch.host import Transfer
from clopt._launch.kernel import Kernel, local_bytes, source_of
from clopt._launch.place import Place
from clopt._launch.planner import Job
from clopt._launch.result import Cell
from clopt._launch.stream import Stream
from clopt._runtime import programs
from clopt._runtime.profile import Profile, fits
from clopt._runtime.source import Source

_LONGEST_ROW = 1024  # bytes, with room to spare: bounds the table of a launch


class _TooLargeError(Exception):
    """The device cannot run this kernel in groups of its size."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel


def planned(stream: Stream, fill: Callable[["Plan"], object], dry: bool = False) -> "Plan":
    """The plan that `fill` makes, in the largest groups with which all its kernels fit."""
    profile = stream.profile
    while True:
        try:
            fill(plan := Plan(stream, profile, dry))
            return plan
        except _TooLargeError as error:
            kernel = error.kernel
        if kernel.shape.group == 1:
            raise DeviceError(
                f"{stream.queue.device.name} has no room for the kernel {kernel.name}"
            )
        profile = replace(profile, max_group=kernel.shape.group // 2)


class Plan:
    """Kernels are to be declared for its `profile`. A `dry` plan only lists their sources."""

    def __init__(self, stream: Stream, profile: Profile, dry: bool) -> None:
        self.stream, self.profile, self._dry = stream, profile, dry
        self.sources: list[Source] = []
        self.result: DType | None = None  # what a kernel writes to the argument `result`
        self.started = False  # whether the last run got as far as enqueueing
        self.cell: Cell | None = None  # the last run's result
        self._commands: list[Callable[[], cl.Event]] = []
        self._kept: list[object] = []  # A kernel does not keep its buffers alive.
        self._moving: list[tuple[cl.Kernel, int, int]] = []  # argument, and the batch's buffer
        self._bound: Callable[[], Batch | None] = lambda: None
        self._arguments: dict[str, list[tuple[cl.Kernel, int, Any]]] = defaultdict(list)
        self._numbers: dict[str, object] = {}

    def scratch(self, sizes: Sequence[int], alignment: int = arena.ALIGNMENT) -> list[Place]:
        """Memory that lives as long as the plan."""
        stream = self.stream
        return arena.pack(sizes, stream.allocate, stream.profile.max_buffer, alignment=alignment)

    def add(self, kernel: Kernel, jobs: Iterable[Job], piece: int = 0) -> None:
        """Append the launches that do these jobs, each of at most `piece` units."""
        stream, profile = self.stream, self.profile
        self.sources.append(source := source_of(kernel, profile))
        if local_bytes(kernel, source) > profile.local_memory:  # It might not even compile.
            raise _TooLargeError(kernel)
        if self._dry:
            return
        program = programs.program(stream.queue, source, *kernel.flags(profile))
        slots = kernel.slots(profile)
        max_rows = max(1, profile.max_buffer // _LONGEST_ROW)
        for launch in planner.launches(kernel, slots, jobs, piece or profile.piece, max_rows):
            bound = programs.kernel(program, kernel.name)
            if not fits(bound, stream.queue.device, kernel.shape.group):
                raise _TooLargeError(kernel)
            buffers: list[Any] = [stream.constant(launch.table)]
            for used, available in zip(launch.buffers, slots, strict=True):
                buffers += used + [None] * (available - len(used))
            for index, buffer in enumerate(buffers):
                if isinstance(buffer, int):
                    self._moving.append((bound, index, buffer))
                else:
                    bound.set_arg(index, buffer)
            for index, argument in enumerate(kernel.arguments, len(buffers)):
                number = kernel.arithmetic.type if argument.ctype == "scalar" else np.int64
                self._arguments[argument.name].append(
                    (bound, index, None if argument.buffer else number)
                )
            self._kept.append(buffers)
            group = kernel.shape.group
            sizes = (launch.groups * group,), (group,)
            self.then(partial(cl.enqueue_nd_range_kernel, stream.queue, bound, *sizes))

    def then(self, command: Callable[[], Any]) -> None:
        """Append a command. The last of a plan must return its event."""
        self._commands.append(command)
        if not self.stream.in_order:
            self._commands.append(partial(cl.enqueue_barrier, self.stream.queue))

    def run(self, batch: Batch, arguments: Mapping[str, Any], *beside: Batch) -> Cell | None:
        """Enqueue everything, and wait only if the host's own memory is involved.

        `batch` brings the numbered buffers. The batches `beside` it are in the plan already.
        """
        self.started = False
        stream, queue, batches = self.stream, self.stream.queue, (batch, *beside)
        stream.check()
        self.cell = cell = None if self.result is None else Cell(stream, self.result)
        self._bind(batch, {**arguments, "result": cell.buffer} if cell else arguments)
        if foreign := [event for each in batches for event in each.events.foreign(queue)]:
            stream.watch([cl.enqueue_barrier(queue, wait_for=foreign)])
        transfers = [transfer for each in batches for transfer in each.transfers]
        on_host = any(each.on_host for each in batches)
        stream.fence()
        if transfers:
            for transfer in transfers:
                transfer.send()
            stream.fence()
        events: list[cl.Event] = []
        try:
            # No bytecode runs inside this call, so Ctrl-C cannot leave half of a step enqueued.
            events.extend(map(operator.call, self._commands))
        finally:
            self.started = events != [] or not self._commands  # A call would let Ctrl-C in first.
            try:
                done = events[-1] if events and events[-1] else cl.enqueue_marker(queue)
                stream.watch(filter(None, events))
                if cell:
                    cell.written = done
                queue.flush()
                for each in batches:
                    each.events.record(done)
            finally:
                if on_host:
                    self._bring_home(transfers if events else [])
        return cell

    def _bring_home(self, transfers: Sequence[Transfer]) -> None:
        try:
            for transfer in transfers:
                transfer.fetch()
        finally:  # Kernels must be done with the host's memory before its owner can free it.
            self.stream.wait()
        for transfer in transfers:
            transfer.finish()

    def _bind(self, batch: Batch, arguments: Mapping[str, Any]) -> None:
        if self._bound() is not batch:
            self._bound = lambda: None
            buffers: list[Any] = batch.buffers
            for kernel, index, number in self._moving:
                kernel.set_arg(index, buffers[number])
            self._bound = weakref.ref(batch)
        for name, uses in self._arguments.items():
            value = arguments[name]
            if uses[0][2] is None:
                for kernel, index, _ in uses:
                    kernel.set_arg(index, value)
            elif self._numbers.get(name) != value:
                self._numbers.pop(name, None)
                with np.errstate(over="ignore"):  # A limit beyond float32 is no limit.
                    for kernel, index, number_type in uses:
                        kernel.set_arg(index, number_type(value))
                self._numbers[name] = value
