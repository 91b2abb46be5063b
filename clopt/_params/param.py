"""One weight with its state, and the arenas that hold that state."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from clopt._devices.device import Buffer
from clopt._devices.profile import Profile
from clopt._dtypes import FLOAT32, INT64, DType
from clopt._rules.axes import shape_per
from clopt._rules.tensor_rule import StoredState, TensorRule
from clopt._tensors import arena
from clopt._tensors.layout import Layout, Order
from clopt._tensors.shards import Cuts, Shard
from clopt._tensors.tensor import Tensor
from clopt._tensors.view import View

# `Counter` of kernels/step/uniforms.cl.j2. `held` has a bit for each state that holds a value.
COUNTER = np.dtype([("step", INT64), ("held", INT64), ("held_before", INT64)])
RESIDUAL = "p_residual"
LAYOUT = "_layout"  # Beside packed state: the weight's shape, and its axes, slowest first.
# An adapter's stand-in for a weight that is not trained yet, and may be of any kind.
FROZEN = np.empty(0, FLOAT32)


class StateArray(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    order: Order
    per: int = 0  # for what is cut into pieces with the weight: elements for each entry
    cast_from: DType | None = None  # its plane's

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def arrays_of(state: StoredState, layout: Layout) -> Iterator[tuple[str, StateArray]]:
    """Each array of this state, with the key that it has in checkpoints."""
    shape = shape_per(state.per, layout.shape)
    for plane in state.format.planes:
        if plane.per > 1:
            array = StateArray(plane.dtype, (-(-layout.size // plane.per),), (0,), plane.per)
        else:
            order = layout.order if shape else ()
            per = int(state.per == "element")
            array = StateArray(plane.dtype, shape, order, per, plane.cast_from)
        yield state.name + plane.suffix, array


@dataclass(frozen=True)
class Param:
    weight: Tensor
    name: str | None
    index: int  # among all the optimizer's weights
    group: int
    random_stream: int  # which sequence of random bits is its own
    rule: TensorRule
    shard: Shard | None  # for a weight that is one rank's part of a larger one
    # State stays when an edit makes it unused, as in torch, so this may exceed the rule's.
    states: dict[str, StoredState] = field(default_factory=dict)
    arrays: dict[str, tuple[StateArray, View]] = field(default_factory=dict)

    @property
    def frozen(self) -> bool:
        return self.weight.array is FROZEN

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shard.shape if self.shard else self.weight.layout.shape

    @property
    def is_gathered(self) -> bool:
        """Whether its parts have to come together on one rank, to be orthogonalized."""
        shard, rule = self.shard, self.rule
        if not (shard and rule.iteration and math.prod(shard.shape)):
            return False
        has_whole_matrices = rule.stacked and all(cut.axis < -2 for cut in shard.cuts)
        # Sums are exchanged batch by batch, and only gathered batches are the same on all ranks.
        return not has_whole_matrices or rule.sums_after_iteration

    @property
    def cuts(self) -> Cuts:
        """Its shard's, if its update needs the other ranks."""
        return self.shard.cuts if self.shard and (self.rule.sums or self.is_gathered) else ()

    def is_packed(self, keys: Iterable[str]) -> bool:
        return any(key in self.states and self.states[key].format.packed for key in keys)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array, _ in self.arrays.values() if array.dtype != COUNTER)

    def wanted(self) -> Iterator[tuple[str, StateArray]]:
        layout = self.weight.layout
        yield "counter", StateArray(COUNTER, (), ())
        for plane in self.rule.weight.planes[1:]:
            yield RESIDUAL, StateArray(plane.dtype, layout.shape, layout.order, 1)
        for state in self.states.values():
            yield from arrays_of(state, layout)


def allocate(
    params: Iterable[Param],
    zeros: Callable[[StateArray, int], Buffer],
    profile: Profile,
    allocating: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Give params the memory that they lack. Alike arrays of many tensors share an arena.

    `zeros` and `allocating` are as a `Backend`'s `allocate` and `allocating`.

    tinygrad's own checkpoints hold the arenas as they are, so their order and padding are fixed.
    """
    lacking: dict[tuple[str, DType, int], list[tuple[Param, StateArray]]] = defaultdict(list)
    for param in params:
        had = dict(param.arrays)
        param.arrays.clear()
        for key, array in param.wanted():
            if key in had and had[key][0] == array:
                param.arrays[key] = had[key]
            else:
                lacking[key, array.dtype, array.per].append((param, array))
    with allocating(sum(array.nbytes for requests in lacking.values() for _, array in requests)):
        for (key, dtype, per), requests in lacking.items():
            size = dtype.itemsize
            views = arena.pack(
                [array.nbytes for _, array in requests],
                partial(zeros, requests[0][1]),
                profile.max_buffer,
                alignment=size if dtype == COUNTER else arena.state_alignment(size, per),
                span=per and profile.piece // per * size,
            )
            for (param, array), view in zip(requests, views, strict=True):
                param.arrays[key] = array, view
