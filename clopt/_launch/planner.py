"""Sharing tensors out among launches and work-groups. Pure arithmetic: no device is needed.

A launch's table is an array of int64. It starts with one uint32 for each work-group: where in
the table its row is. A row is a piece of a tensor, laid out as `Row` in kernels/walk.cl.j2.
The dims of strided operands follow their row.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clopt._launch.kernel import Kernel
from clopt._launch.place import Memory, Place

SLOT_BITS = 8  # A row holds each operand as (offset in bytes << SLOT_BITS) | slot.
_OPENING = 2**24  # elements that keep a fast GPU busy while the host enqueues the next launch


class Job(NamedTuple):
    """One tensor's work for one kernel."""

    count: int  # type: ignore[assignment]  # units of work, usually elements
    places: Sequence[Place]  # one for each operand
    fields: Sequence[int] = ()


@dataclass
class Launch:
    groups: int
    table: NDArray[np.int64]
    buffers: list[list[Memory]]  # for each operand, by slot


class _Draft:
    """A launch that can still take rows."""

    def __init__(self, kernel: Kernel, slots: Sequence[int]) -> None:
        self._kernel, self._slots = kernel, slots
        self._buffers: list[dict[Memory, int]] = [{} for _ in slots]
        self._words: list[int] = []
        self._row_starts: list[int] = []
        self._row_groups: list[int] = []
        self._groups = 0
        self.count = 0

    def has_slots_for(self, memory: Sequence[tuple[Memory, int]]) -> bool:
        return all(
            len(taken) < slots or buffer in taken
            for (buffer, _), taken, slots in zip(memory, self._buffers, self._slots, strict=True)
        )

    def add(self, job: Job, start: int, count: int, memory: Sequence[tuple[Memory, int]]) -> None:
        row = [self._groups, start, count, *job.fields]
        for (buffer, offset), taken in zip(memory, self._buffers, strict=True):
            row.append(offset << SLOT_BITS | taken.setdefault(buffer, len(taken)))
        operands = zip(self._kernel.operands, job.places, strict=True)
        all_dims = [place.dims or ((1, 1),) for operand, place in operands if operand.strided]
        tail: list[int] = []
        row_length = len(row) + len(all_dims)
        for dims in all_dims:
            row.append(row_length + len(tail))
            tail += [len(dims), *chain.from_iterable(dims)]
        groups = -(-count // self._kernel.chunk)
        self._row_starts.append(len(self._words))
        self._row_groups.append(groups)
        self._words += row + tail
        self._groups += groups
        self.count += count

    def finish(self) -> Launch:
        head = -(-self._groups // 2)
        table = np.zeros(head + len(self._words), np.int64)
        rows = np.repeat(np.add(self._row_starts, head), self._row_groups)
        table.view(np.uint32)[: self._groups] = rows
        table[head:] = self._words
        return Launch(self._groups, table, [list(taken) for taken in self._buffers])


def launches(
    kernel: Kernel, slots: Sequence[int], jobs: Iterable[Job], piece: int, max_rows: int
) -> Iterator[Launch]:
    """Cover each unit of each job once, with at most `piece` units and `max_rows` rows a launch."""
    draft, rows = _Draft(kernel, slots), 0
    jobs, opening = _largest_first(list(jobs))
    for job in jobs:
        for start in range(0, job.count, piece):
            count = min(piece, job.count - start)
            memory = [
                place.at(0 if operand.strided else start // operand.per * operand.itemsize)
                for operand, place in zip(kernel.operands, job.places, strict=True)
            ]
            full = rows == max_rows or draft.count + count > piece or draft.count >= opening
            if full or not draft.has_slots_for(memory):
                yield draft.finish()
                draft, rows, opening = _Draft(kernel, slots), 0, math.inf
            draft.add(job, start, count, memory)
            rows += 1
    if rows:
        yield draft.finish()


def _largest_first(jobs: list[Job]) -> tuple[list[Job], float]:
    """The jobs, and after how many units to end the first launch.

    NVIDIA takes 0.5 µs for each buffer of a launch, and the device idles until the first is in.
    """
    if sum(job.count for job in jobs) < 2 * _OPENING:
        return jobs, math.inf
    largest = max(range(len(jobs)), key=lambda k: jobs[k].count)
    return [jobs.pop(largest), *jobs], _OPENING
