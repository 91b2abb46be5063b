"""Commands of a plan that other ranks take part in."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate

from clopt._devices.device import Device, Outcome
from clopt._dtypes import DType
from clopt._errors import Error
from clopt._launch.plan import Plan
from clopt._tensors.shards import Ranks
from clopt._tensors.view import View


def add_once(plan: Plan, action: Callable[[], object]) -> None:
    """Add an action that refuses to be retried after Ctrl-C, as the other ranks would not join."""
    once = _Once(plan.device, action)
    plan.commands += [once.begin, once.end]


class _Once:
    def __init__(self, device: Device, action: Callable[[], object]) -> None:
        self._device, self._action, self._begun = device, action, False

    def begin(self) -> Outcome:
        if self._begun:
            raise Error("a step failed or was interrupted while it exchanged data with other ranks")
        self._begun = True
        self._action()
        return self._device.marker()()

    def end(self) -> Outcome:
        self._begun = False
        return self._device.marker()()


class Totals:
    """Scratch memory for several arrays, which one collective adds up over a group of ranks."""

    def __init__(self, plan: Plan, counts: Sequence[int], dtype: DType) -> None:
        self._plan, self._dtype = plan, dtype
        *starts, self._count = accumulate(counts, initial=0)
        (self._all,) = plan.scratch([max(self._count, 1) * dtype.itemsize])
        self.views = [View(self._all.memory, start * dtype.itemsize) for start in starts]

    def add_up(self, groups: Iterable[Ranks]) -> None:
        for ranks in groups if self._count else ():
            arguments = self._plan.device, self._all.memory[0], self._count, self._dtype
            add_once(self._plan, partial(ranks.add_up, *arguments))
