"""Sharing tensors out among launches and work-groups. Pure arithmetic: no device is needed.

A launch's table is an array of int64. It starts with one uint32 for each work-group: where in
the table its piece of a tensor is, laid out as `Piece` in kernels/walk.cl.j2. The dims of strided
operands follow their piece.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clopt._devices.cards.lanes import Window
from clopt._launch.kernel import SLOT_BITS, Kernel
from clopt._tensors.arena import state_alignment
from clopt._tensors.view import Memory, View

_FIRST_LAUNCH = 2**24  # elements that keep a fast GPU busy while the host enqueues the next launch


class Job(NamedTuple):
    """One tensor's work. The kernel takes from it the operands and fields that it names."""

    units: int  # of work, usually elements
    views: dict[str, View]
    fields: dict[str, int]


class Table:
    """The pieces of one launch."""

    def __init__(self, kernel: Kernel, slots: Sequence[int], remote: Sequence[int] = ()) -> None:
        """Each `remote` operand gets one window, and its offsets count from that window's start."""
        self._kernel, self._slots, self._remote = kernel, slots, remote
        self.windows: dict[int, Window] = {}  # by the operand's place
        self.buffers: list[dict[Memory, int]] = [{} for _ in slots]  # each operand's, with slots
        self.groups = self.units = 0
        self.piece_groups: list[int] = []
        self._piece_starts: list[int] = []
        self._words: list[int] = []

    def has_slots_for(self, memory: Sequence[tuple[Memory, int]]) -> bool:
        return all(
            len(taken) < slots or not slots or buffer in taken
            for (buffer, _), taken, slots in zip(memory, self.buffers, self._slots, strict=True)
        )

    def adjoins(self, memory: Sequence[tuple[Memory, int]]) -> bool:
        """Whether only padding lies between each window and this piece.

        Another tensor's state must stay out of a window, since another lane may be updating it.
        """
        for k, window in self.windows.items():
            operand, (buffer, offset) = self._kernel.operands[k], memory[k]
            gap = offset - window.start - window.nbytes
            is_padding = 0 <= gap < state_alignment(operand.itemsize, operand.per)
            if buffer != window.buffer or not is_padding:
                return False
        return True

    def add(self, job: Job, start: int, units: int, memory: list[tuple[Memory, int]]) -> None:
        kernel = self._kernel
        for k in self._remote:
            operand, (buffer, offset) = kernel.operands[k], memory[k]
            first = self.windows[k].start if k in self.windows else offset
            end = offset + -(-units // operand.per) * operand.itemsize
            self.windows[k] = Window(buffer, first, end - first, operand.writes)
            memory[k] = buffer, offset - first
        piece = [self.groups, start, units, *map(job.fields.__getitem__, kernel.fields)]
        for (buffer, offset), taken, slots in zip(memory, self.buffers, self._slots, strict=True):
            slot = taken.setdefault(buffer, len(taken)) if slots else buffer
            piece.append(offset << SLOT_BITS | slot)
        all_dims = [job.views[o.name].dims or ((1, 1),) for o in kernel.operands if o.strided]
        tail: list[int] = []
        length = len(piece) + len(all_dims)
        for dims in all_dims:
            piece.append(length + len(tail))
            tail += [len(dims), *chain.from_iterable(dims)]
        self._piece_starts.append(len(self._words))
        self.piece_groups.append(groups_of(kernel, job, units))
        self._words += piece + tail
        self.groups += self.piece_groups[-1]
        self.units += 0 if kernel.own_groups else units  # Such work does not follow the units.

    def words(self) -> NDArray[np.int64]:
        head = -(-self.groups // 2)
        table = np.zeros(head + len(self._words), np.int64)
        starts = np.repeat(np.add(self._piece_starts, head), self.piece_groups)
        table.view(np.uint32)[: self.groups] = starts
        table[head:] = self._words
        return table


def groups_of(kernel: Kernel, job: Job, units: int) -> int:
    """The work-groups for so many units of this job."""
    return job.fields["groups"] if kernel.own_groups else -(-units // kernel.chunk)


def tables(
    kernel: Kernel,
    slots: Sequence[int],
    jobs: list[Job],
    piece: int,
    max_pieces: int,
    remote: Sequence[int] = (),
) -> Iterator[Table]:
    """Cover each unit of each job once, with at most `piece` units and `max_pieces` a launch."""
    table = Table(kernel, slots, remote)
    jobs, opening = (
        _largest_first(jobs) if max(slots, default=0) > 1 and not remote else (jobs, math.inf)
    )
    for job in jobs:
        for start in range(0, job.units, piece):
            units = min(piece, job.units - start)
            memory = [
                job.views[o.name].at(0 if o.strided else start // o.per * o.itemsize)
                for o in kernel.operands
            ]
            full = table.units + units > piece or table.units >= opening
            fits = table.has_slots_for(memory) and table.adjoins(memory)
            if full or len(table.piece_groups) == max_pieces or not fits:
                yield table
                table, opening = Table(kernel, slots, remote), math.inf
            table.add(job, start, units, memory)
    if table.groups:
        yield table


def _largest_first(jobs: list[Job]) -> tuple[list[Job], float]:
    """The jobs with the largest first, and after how many units to end the first launch.

    NVIDIA takes 0.5 µs for each buffer of a launch, and the device idles until the first is in.
    """
    if sum(job.units for job in jobs) < 2 * _FIRST_LAUNCH:
        return jobs, math.inf
    largest = max(range(len(jobs)), key=lambda k: jobs[k].units)
    return [jobs[largest], *jobs[:largest], *jobs[largest + 1 :]], _FIRST_LAUNCH
