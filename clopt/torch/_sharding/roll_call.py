"""Making sure that all ranks take a step, or none does.

A rank that raised alone would leave the others waiting in the step's collectives. So once a rank
has checked everything, and before it changes anything, it tells the others how that went.
"""

from collections.abc import Callable, Mapping
from typing import Self

import torch
import torch.distributed as dist

from clopt._errors import Error
from clopt.torch._sharding.groups import Group

# The groups to tell, and for each, whether its ranks hold parts of the same weights.
Peers = Mapping[Group, bool]

_READY, _DIFFERS, _REFUSED = range(3)


class RollCall:
    """A `with` block that ends in `answer`. If it raises before that, so do the other ranks."""

    def __init__(self, peers: Callable[[], Peers]) -> None:
        # An edit that this step takes up may add peers. One that drops them may be this rank's own.
        self._peers, self._at_first, self._answered = peers, peers(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not self._answered:
            _worst(self._peers() or self._at_first, _REFUSED, 0)

    def answer(self, signature: Callable[[], int] = int) -> None:
        """Raises if another rank has. Ranks with the same weights must have the same signature."""
        self._answered = True
        peers = self._peers() or self._at_first
        worst = _worst(peers, _READY, signature() % 2**62) if peers else _READY
        if worst == _REFUSED:
            raise Error("another rank refused this step, so none takes it; see that rank's error")
        if worst == _DIFFERS:
            raise Error(
                "the ranks differ in their options, or in which weights have a gradient, so none "
                "takes this step; make them the same on every rank"
            )


def _worst(peers: Peers, status: int, signature: int) -> int:
    for group, alike in peers.items():
        own = signature if alike else 0
        told = torch.tensor([status, own, -own], device=group.nearest_device)
        dist.all_reduce(told, dist.ReduceOp.MAX, group.group)
        status, greatest, negative_least = told.tolist()
        if greatest != -negative_least:
            status = max(status, _DIFFERS)
    return status
