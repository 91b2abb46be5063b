"""Finding the rows that count, so that the others stay out of the products."""

from functools import cached_property

import torch
from torch import Tensor

from clopt.torch._backends import table
from clopt.torch._backends.vendors import VENDORS

Index = slice | Tensor


class Count:
    """How many targets are not ignored. From a card, the number travels while the host goes on."""

    def __init__(self, target: Tensor, ignore_index: int) -> None:
        number, self._arrival = (target.long() != ignore_index).sum(), None
        self._number = number.to("cpu", non_blocking=True)
        if not table.on_host(target.device):
            self._arrival = VENDORS[target.device.type].record_event(target.device)

    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.query())

    def wait(self) -> int:
        if self._arrival:
            self._arrival.synchronize()
        return int(self._number)


def can_count(target: Tensor) -> bool:
    """A graph cannot ask the host what to do, so it takes every row."""
    where = target.device
    if target.is_floating_point() or where.type not in table.IN_PLACE:
        return False
    return table.on_host(where) or not VENDORS[where.type].is_capturing()


class Rows:
    """A batch's rows, in an order that has those that count first."""

    def __init__(self, target: Tensor, ignore_index: int, count: Count | None) -> None:
        """With no `count`, all rows are taken."""
        self._target, self._ignore_index, self._count = target, ignore_index, count
        self.are_all_taken = count is None

    def are_known(self) -> bool:
        return self._count is None or self._count.has_arrived()

    def taken(self, multiple: int) -> int:
        """How many to take: those that count, and ignored ones up to a multiple. This may wait."""
        if self._count is None:
            return len(self._target)
        count = self._count.wait()
        self.are_all_taken = count >= len(self._target)
        return min(count + -count % multiple, len(self._target))

    def index(self, part: slice) -> Index:
        """Where these rows of the order are in the batch."""
        return part if self.are_all_taken else self._order[part]

    @cached_property
    def _order(self) -> Tensor:
        return torch.argsort((self._target.long() == self._ignore_index).byte(), stable=True)
