"""Sparse gradients: sorting their lookups, and summing the values of equal rows in a fixed order.

A plan does not know how many lookups a step will have. Its kernels take three buffers:

    tables        for each sparse gradient, the integers of a `_Table`
    all_entries   for each lookup, its row and its place in the gradient. Sorting needs two *sides*
    all_sums      for each sorted entry, a row. That of a row's first entry ends as its gradient
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from clopt._devices.device import Buffer, Device, raw
from clopt._devices.profile import Profile, Shape
from clopt._dtypes import C_TYPES, FLOAT32, DType
from clopt._launch.kernel import Argument, Kernel, Operand
from clopt._launch.plan import Plan
from clopt._launch.planner import Job
from clopt._ops import elementwise
from clopt._tensors import arena
from clopt._tensors.view import View

# Kernels keep rows and places in 32 bits, and need one row more for indices that are out of range.
MOST_ROWS, MOST_LOOKUPS = 2**32 - 1, 2**31 - 1
NOTE = np.dtype([(name, np.int64) for name in ("found", "weight", "place", "rows")])

# A row's values are summed over stretches of so many entries, and then those sums in the same way.
# So no work-item adds up many, even for a row that takes most of the lookups.
_REACHES = 16, 1024, 2**31
_ENTRY_BYTES = 8
_ARGUMENTS = (
    Argument("tables", "const long", buffer=True),
    Argument("all_entries", "uint2", buffer=True),
    Argument("all_sums", "uchar", buffer=True),
)


class _Table(NamedTuple):
    lookups: int
    first_entry: int
    sums_at: int  # bytes
    rows: int
    weight: int  # its index
    values_at: int  # bytes
    indices_at: int


class Lookups(NamedTuple):
    """What a step needs to know of one sparse gradient, beside its arrays."""

    length: int  # of its indices
    row: tuple[int, ...]  # the shape: some of the weight's last axes
    is_checked: bool  # The host has seen that all indices are in range.
    # Of the values and the indices in their buffers. These tend to change with the length.
    offsets: tuple[int, int] = 0, 0


class Table(NamedTuple):
    """What a plan knows of a weight that has a sparse gradient."""

    weight: int  # its index
    rows: int
    width: int  # elements of a row
    arithmetic: DType


class Sparse(NamedTuple):
    """A sparse gradient in a plan. Its views have the layouts of one lookup, and no offset."""

    table: Table
    values: View
    indices: View
    slot: int  # among the step's sparse gradients
    slots: int

    def fields(self, profile: Profile, sorting: bool = False) -> dict[str, int]:
        """With enough work-groups to fill a device. To sort, each reads all the others' counts."""
        most = max(profile.compute_units, 2) * (1 if sorting else 16)
        groups = -(-most // min(self.slots, 16))
        return {"slot": self.slot, "width": self.table.width, "groups": groups}

    def job(self, profile: Profile, sorting: bool = False, **fields: int) -> Job:
        views = {"values": self.values, "indices": self.indices}
        return Job(1, views, self.fields(profile, sorting) | fields)


class Scratch:
    """The three buffers. They grow with the number of lookups, and all plans share them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[str, tuple[Buffer, int]] = {}
        self._sent: list[_Table] | None = None

    def arguments(self, tables: Sequence[Table], lookups: Iterable[Lookups]) -> dict[str, Any]:
        """Make room for these lookups in these tables, and tell the device where that is."""
        placed, entries, sums = [], 0, 0
        for table, (count, _, _, offsets) in zip(tables, lookups, strict=True):
            placed.append(_Table(count, entries, sums, table.rows, table.weight, *offsets))
            entries += 2 * count
            sums += count * table.width * table.arithmetic.itemsize
            sums += -sums % arena.ALIGNMENT
        if placed != self._sent:
            self._sent, words = None, np.array(placed, np.int64)
            self._reserve("all_entries", entries * _ENTRY_BYTES)
            self._reserve("all_sums", sums)
            # Nothing can be reading new memory, and this way a graph does not record the copy.
            is_new = self._reserve("tables", words.nbytes)
            send = self._device.write if is_new else self._device.upload
            send(self._buffers["tables"][0], 0, raw(words))
            self._sent = placed
        return {name: buffer for name, (buffer, _) in self._buffers.items()}

    def _reserve(self, name: str, nbytes: int) -> bool:
        """Returns whether the buffer is new. It has some room to spare, so that this is rare."""
        if name in self._buffers and self._buffers[name][1] >= nbytes:
            return False
        self._buffers.pop(name, None)
        size = max(min(nbytes + nbytes // 8, self._device.profile.max_buffer), nbytes)
        self._buffers[name] = self._device.empty(size), size
        return True


def add_sums(plan: Plan, grads: Sequence[Sparse]) -> None:
    """Sort the lookups, and sum the values of equal rows."""
    profile = plan.profile
    _add_sorting(plan, grads)
    elementwise.add_all(
        plan, ((_adding(profile, g), g.job(profile, reach=_REACHES[0])) for g in grads)
    )
    for span, reach in pairwise(_REACHES):
        kernels = (
            _kernel(profile, "carry", g.table.arithmetic, (), "span", "reach") for g in grads
        )
        jobs = (g.job(profile, span=span, reach=reach) for g in grads)
        elementwise.add_all(plan, zip(kernels, jobs, strict=True))


def _add_sorting(plan: Plan, grads: Sequence[Sparse]) -> None:
    profile = plan.profile
    shifts = range(0, max(grad.table.rows for grad in grads).bit_length(), 8)
    side = len(shifts) % 2  # So the last pass ends on side 0.
    work = []
    for grad in grads:
        indices = _users("indices", grad.indices)
        kernel = _kernel(profile, "entries", FLOAT32, (indices,), "side")
        work.append((kernel, grad.job(profile, side=side)))
    elementwise.add_all(plan, work)
    jobs = [grad.job(profile, sorting=True) for grad in grads]
    for job, view in zip(
        jobs, plan.scratch([1024 * j.fields["groups"] for j in jobs]), strict=True
    ):
        job.views["tallies"] = view
    for number, shift in enumerate(shifts):
        fields = {"shift": shift, "side": (side + number) % 2}
        for name in ("tally", "scatter"):
            own = (job._replace(fields=job.fields | fields) for job in jobs)
            plan.add(_sorting(profile, name), own)


def norm_work(profile: Profile, grad: Sparse, arithmetic: DType) -> tuple[Kernel, Job]:
    """The work for `elementwise.add_reducing` that takes this gradient's norm."""
    kernel = _kernel(profile, "norm", arithmetic, (Operand("partials", "scalar4", True),))
    summed = C_TYPES[grad.table.arithmetic]
    context = (*kernel.context, ("summed_type", summed), ("also_moves", summed))
    return replace(kernel, context=context), grad.job(profile)


def add_zeroing(plan: Plan, grads: Sequence[Sparse]) -> None:
    for grad in grads:  # In a launch of its own, as two weights may share a gradient.
        values = replace(_users("values", grad.values), writes=True)
        plan.add(_kernel(plan.profile, "zero", FLOAT32, (values,)), [grad.job(plan.profile)])


def add_stray_search(plan: Plan, grads: Sequence[Sparse], note: Buffer) -> None:
    """After `add_sums`: fill in the `NOTE`, if an index was out of range."""
    kernel = _kernel(plan.profile, "strays", FLOAT32, (Operand("note", "long", True),))
    kernel = replace(kernel, shape=Shape(1, 4), fields=("slots",), own_groups=False)
    plan.add(kernel, [Job(1, {"note": View((note,))}, {"slots": len(grads)})])


def walking(kernel: Kernel, profile: Profile, every_row: bool = False) -> Kernel:
    """An elementwise kernel as one for rows/walker.cl.j2. Its jobs need `Sparse.fields`."""
    shape, block = replace(kernel.shape, turns=1), dict(kernel.context)["block"]
    if profile.serial:  # The dense shape takes more blocks at a time than most rows have.
        assert isinstance(block, int)
        shape = replace(shape, vectors=max(block // shape.width, 1))
    return replace(
        kernel,
        name=f"{kernel.name}_rows",
        shape=shape,
        fields=(*kernel.fields, "slot", "width", "groups"),
        arguments=kernel.arguments + (() if every_row else _ARGUMENTS),
        context=(
            *kernel.context,
            *_context(kernel.arithmetic),
            ("walker", "rows/walker.cl.j2"),
            ("every_row", every_row),
        ),
        own_groups=True,
    )


def _users(name: str, view: View) -> Operand:
    return Operand(name, C_TYPES[view.layout.dtype], scattered=True)


def _context(arithmetic: DType) -> tuple[tuple[str, object], ...]:
    return ("table_fields", _Table._fields), ("also_moves", C_TYPES[arithmetic])


def _adding(profile: Profile, grad: Sparse) -> Kernel:
    values = _users("values", grad.values)
    kernel = _kernel(profile, "add", grad.table.arithmetic, (values,), "reach")
    return replace(kernel, context=(*kernel.context, ("dtype", grad.values.layout.dtype)))


def _sorting(profile: Profile, name: str) -> Kernel:
    tallies = Operand("tallies", "uint", writes=name == "tally")
    kernel = _kernel(profile, "sort", FLOAT32, (tallies,), "shift", "side")
    return replace(kernel, name=name, shape=Shape(profile.group_of(256), 4), tile_bytes=2048)


@lru_cache(256)
def _kernel(
    profile: Profile, name: str, arithmetic: DType, operands: tuple[Operand, ...], *fields: str
) -> Kernel:
    return Kernel(
        f"rows/{name}.cl.j2",
        f"{name}_rows",
        arithmetic,
        profile.shape(arithmetic.itemsize),
        1,
        operands,
        ("slot", "width", "groups", *fields),
        _ARGUMENTS,
        _context(arithmetic),
        own_groups=True,
    )
