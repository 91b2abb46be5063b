"""What an optimizer asks of whoever owns its tensors. These answers are for plain arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from clopt._change import Action
from clopt._devices.arrays import FrameworkArray
from clopt._devices.device import Buffer, Device
from clopt._dtypes import DType
from clopt._ops.products import Products
from clopt._params.param import Param, StateArray
from clopt._rules.tensor_rule import TensorRule

SumAcross: TypeAlias = Callable[[Device, Buffer, int, DType], None]  # and so many of this type


class Bucket(NamedTuple):
    """Weights that are updated together, and what must happen around that."""

    indices: Sequence[int]
    before: Action
    after: Action


class Framework:
    """`lend`, `reclaim`, a bucket's actions and the two notices must be safe to repeat."""

    whole_model = True  # Otherwise it may pass only some of a model's tensors, or none.
    watches_arrays = False  # For a tensor that has changed, it passes another array.
    owns_groups = False  # Users edit the framework's, and never the core's.
    buckets: Sequence[Bucket] = ()  # Without any, all weights are updated at once.
    most_buckets = 1  # that it hands over one by one. Each one's plan is kept.
    keeps_norms = False  # It frees the gradients, so a step notes the norm of each.
    # Adds up the numbers in this buffer, in place and in the device's order of work, over all
    # ranks that share out the weights.
    sum_across: SumAcross | None = None
    products = Products()
    rates: Mapping[int, FrameworkArray] = {}  # by group, those that are to be read on the device

    def allocate(self, device: Device, like: StateArray, nbytes: int) -> Buffer:
        """Zeros, for arrays of state that are like this one."""
        return device.zeros(nbytes)

    def name_of(self, index: int) -> str | None:
        """For errors and checkpoints, of a weight that came without a name."""
        return None

    def check(self, param: Param, as_matrix: Callable[[], TensorRule]) -> None:
        """Raise if this weight cannot be trained with its rule and formats.

        `as_matrix` gives the rule that it would have with two axes or more.
        """

    def lend(self) -> None:
        """The device is about to use the state and the weights."""

    def reclaim(self) -> None:
        """All that it does with them has been enqueued."""

    def weights_changed(self, which: Sequence[object], result: Any) -> None:
        """A step, which has a `StepResult`, or a change of mode has been enqueued.

        `which` has None for each weight that was left alone.
        """

    def state_changed(self, indices: Sequence[int]) -> None:
        """Any other change has been made, which gave these weights other state."""
