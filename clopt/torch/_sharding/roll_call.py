"""Making sure that all ranks take a step, or none does.

A rank that raised alone would leave the others waiting in the step's collectives. So once a rank
has checked everything, and before it changes anything, it tells the others how that went.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Self

import torch

from clopt._errors import Error
from clopt.torch._sharding.groups import Group
from clopt.torch._sharding.tensors import mesh_groups

# The groups to tell, and for each, whether its ranks hold parts of the same weights.
Peers = Mapping[Group, bool]

_READY, _DIFFERS, _REFUSED = range(3)


def sharing(weights: Iterable[torch.Tensor]) -> dict[Group, bool]:
    """The ranks that hold other parts, or copies, of those weights that are sharded DTensors."""
    sharded = [weight for weight in weights if mesh_groups(weight, replicated=False)]
    groups = dict.fromkeys(
        g for w in sharded for kind in (False, True) for g in mesh_groups(w, kind)
    )
    # Each module may have its own process group of the same ranks. One roll call serves them all.
    by_ranks = {tuple(group.members): group for group in groups}
    return {group: True for ranks, group in by_ranks.items() if len(ranks) > 1}


class RollCall:
    """A `with` block that ends in `answer`. If it raises before that, so do the other ranks."""

    def __init__(self, peers: Callable[[], Peers], at_least: Peers) -> None:
        # The peers from before the step take precedence, as an edit may be this rank's alone.
        self._peers, self._at_first, self._answered = peers, at_least or peers(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not self._answered:
            _worst(self._at_first or self._peers(), _REFUSED, 0)

    def answer(self, signature: Callable[[], int] = int) -> None:
        """Raises if another rank has. Ranks with the same weights must have the same signature."""
        self._answered = True
        peers = self._at_first or self._peers()
        worst = _worst(peers, _READY, signature()) if peers else _READY
        if worst == _REFUSED:
            raise Error(
                "another rank refused this step, so this one has stopped too; see that rank's error"
            )
        if worst == _DIFFERS:
            raise Error(
                "the ranks differ in their options, or in which weights have a gradient, so none "
                "takes this step; make them the same on every rank"
            )


def _worst(peers: Peers, status: int, signature: int) -> int:
    for group, alike in peers.items():
        own = signature if alike else 0
        status, greatest, negative_least = group.greatest([status, own, -own])
        if greatest != -negative_least:
            status = max(status, _DIFFERS)
    return status
