"""Each weight with its state, and the arenas that hold that state."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from clopt._dtypes import INT64, DType
from clopt._launch import arena
from clopt._launch.layout import Layout, Order
from clopt._launch.place import Place
from clopt._launch.tensors import Tensor
from clopt._optim.declare import Level
from clopt._optim.recipe import Kept, Recipe
from clopt._runtime.profile import Profile

# `Counter` of kernels/step/uniforms.cl.j2. `held` has a bit for each state that holds a value.
COUNTER = np.dtype([("step", INT64), ("held", INT64), ("held_before", INT64)])
RESIDUAL = "p_residual"


class Stored(NamedTuple):
    """One array of a tensor's state, under its key in checkpoints."""

    key: str
    dtype: DType
    shape: tuple[int, ...]
    order: Order
    per: int = 0  # for what is cut into pieces with the weight: elements for each entry

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def shape_per(level: Level, shape: tuple[int, ...]) -> tuple[int, ...]:
    if level == "element":
        return shape
    if level == "tensor":
        return ()
    *batch, rows, columns = shape
    return (*batch, rows if level == "row" else 1, columns if level == "column" else 1)


def arrays_of(kept: Kept, layout: Layout) -> Iterator[Stored]:
    shape = shape_per(kept.per, layout.shape)
    for plane in kept.format.planes:
        key = kept.name + plane.suffix
        if plane.per > 1:
            yield Stored(key, plane.dtype, (-(-layout.size // plane.per),), (0,), plane.per)
        else:
            order = layout.order if shape else ()
            yield Stored(key, plane.dtype, shape, order, int(kept.per == "element"))


@dataclass(frozen=True)
class Member:
    weight: Tensor
    name: str | None
    group: int
    stream: int  # which sequence of random bits is its own
    recipe: Recipe
    # State stays when an edit makes it unused, as in torch, so this may exceed the recipe's.
    states: dict[str, Kept] = field(default_factory=dict)
    places: dict[str, tuple[Stored, Place]] = field(default_factory=dict)

    def wanted(self) -> Iterator[Stored]:
        layout = self.weight.layout
        yield Stored("counter", COUNTER, (), ())
        for plane in self.recipe.weight.planes[1:]:
            yield Stored(RESIDUAL, plane.dtype, layout.shape, layout.order, 1)
        for kept in self.states.values():
            yield from arrays_of(kept, layout)

    def place(self, key: str) -> Place:
        return self.places[key][1]


def allocate(members: Iterable[Member], new_buffer: arena.Allocate, profile: Profile) -> None:
    """Give members the memory that they lack. Alike arrays of many tensors share an arena."""
    lacking: dict[tuple[str, DType, int], list[tuple[Member, Stored]]] = defaultdict(list)
    for member in members:
        had = dict(member.places)
        member.places.clear()
        for stored in member.wanted():
            if stored.key in had and had[stored.key][0] == stored:
                member.places[stored.key] = had[stored.key]
            else:
                lacking[stored.key, stored.dtype, stored.per].append((member, stored))
    for (_, dtype, per), requests in lacking.items():
        places = arena.pack(
            [stored.nbytes for _, stored in requests],
            new_buffer,
            profile.max_buffer,
            alignment=dtype.itemsize * (16 if per <= 1 and dtype != COUNTER else 1),
            span=per and profile.piece // per * dtype.itemsize,
        )
        for (member, stored), place in zip(requests, places, strict=True):
            member.places[stored.key] = stored, place


def state_nbytes(members: Sequence[Member]) -> int:
    return sum(
        stored.nbytes for m in members for stored, _ in m.places.values() if stored.dtype != COUNTER
    )
