"""The two things that an adapter gives the core: a source of memory, and an owner of tensors.

The classes here are the right ones for plain arrays. An adapter overrides what it needs.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

from clopt._change import Action
from clopt._devices.device import Buffer, Device
from clopt._dtypes import DType
from clopt._ops.products import Products
from clopt._params.param import Param, StateArray
from clopt._rules.tensor_rule import TensorRule
from clopt._tensors.shards import Shard

# Adds up so many numbers of a dtype in a buffer, in place, over all ranks that share the model.
SumAcross: TypeAlias = Callable[[Device, Buffer, int, DType], None]


class Bucket(NamedTuple):
    """Weights that are updated together, and the copies to make before and after that."""

    indices: Sequence[int]
    before: Action
    after: Action


class Backend:
    """The device that runs the kernels, and where the state's memory comes from.

    `lend`, `reclaim` and a bucket's actions must be safe to repeat after Ctrl-C.
    """

    buckets: Sequence[Bucket] = ()  # Without any, all weights are updated at once.
    products = Products()  # Muon's matrix products

    def __init__(self, device: Device) -> None:
        self.device = device

    def allocate(self, like: StateArray, nbytes: int) -> Buffer:
        """A buffer of zeros, for arrays of state that are like this one."""
        return self.device.zeros(nbytes)

    def allocating(self, nbytes: int) -> AbstractContextManager[None]:
        """Surrounds the calls of `allocate` for one change, which needs so many bytes in all."""
        return nullcontext()

    def lend(self) -> None:
        """Called before the device uses the state and the weights."""

    def reclaim(self) -> None:
        """Called once all of the device's work on them has been enqueued."""

    def around(self, actions: Sequence[Action]) -> list[Action]:
        """The actions, between the copies that all buckets need."""
        return [*[b.before for b in self.buckets], *actions, *[b.after for b in self.buckets]]


class Owner:
    """Whoever owns the weights, and must hear of changes to them.

    The two notices are part of the change that they report, and must be safe to repeat.
    """

    def is_complex(self, index: int) -> bool:
        """Whether this weight's last axis holds the two parts of a complex number."""
        return False

    def shard_of(self, index: int) -> Shard | None:
        """How this weight is divided among ranks, if it is."""
        return None

    def check(self, param: Param, as_matrix: Callable[[], TensorRule]) -> None:
        """Raise if this weight cannot be trained with its rule and formats.

        `as_matrix` returns the rule that the weight would have with two axes or more.
        """

    def weights_changed(self, which: Sequence[object], result: Any) -> None:
        """Kernels that write the weights have been enqueued.

        `which` has None for each weight that was left alone. `result` is a step's `StepResult`,
        or None if the change was not a step.
        """

    def state_changed(self, indices: Sequence[int]) -> None:
        """A load, or a change of format or layout, has given these weights other state."""
