"""Doing as little as possible for a call that resembles an earlier one.

The very same arrays only enqueue. Fresh ones that are plainly alike are only bound. Others are
checked one by one, and only new layouts are planned.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from clopt._launch.batch import Batch
from clopt._launch.fresh import Pattern, glance, host_facts
from clopt._launch.overlap import Occupied
from clopt._launch.plan import Plan, planned
from clopt._launch.stream import Stream
from clopt._lru import LRU


class Replay:
    """Hold `lock` from `find` until the plan has run: kernels are not thread-safe."""

    def __init__(self, capacity: int, occupied: Occupied | None = None) -> None:
        """`occupied` is memory that the calls' checks keep their arrays out of."""
        self._occupied = occupied or Occupied()
        self._alike: dict[Hashable, tuple[Pattern, Plan]] = {}
        self.lock = threading.RLock()
        self._capacity = capacity
        self._plans: LRU[Plan] = LRU(capacity)
        self._calls: dict[Hashable, tuple[Batch, Plan, object, object]] = {}

    def find(
        self,
        purpose: Hashable,
        arrays: Sequence[object],
        gather: Callable[[], Batch],
        fill: Callable[[Plan, Batch], None],
    ) -> tuple[Batch, Plan]:
        """`gather` checks the arrays. `fill` must depend on the purpose and the batch alone."""
        identity = (purpose, *map(id, arrays))
        call = self._calls.get(identity)
        if call and (not call[0].on_host or call[2] == host_facts(arrays)):
            return call[:2]
        fresh = glance(arrays, self._occupied)
        if fresh and (alike := self._alike.get((purpose, fresh.signature))):
            batch, plan = alike[0].batch_for(fresh), alike[1]
        else:
            batch = gather()
            plan = self._plans.get(
                (purpose, batch.key), lambda: planned(batch.stream, lambda new: fill(new, batch))
            )
            if fresh and not batch.transfers and not any(p.place.span for p in batch.present):
                self._keep(self._alike, (purpose, fresh.signature), (Pattern(batch, fresh), plan))
        if not batch.transfers:
            self._remember(identity, arrays, batch, plan)
        return batch, plan

    def _remember(
        self, identity: Hashable, arrays: Sequence[object], batch: Batch, plan: Plan
    ) -> None:
        """Keep the call until one of its arrays dies: that frees memory, and an id for reuse."""
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if replay := owner():
                replay._calls.pop(identity, None)

        try:
            watchers = [weakref.ref(array, forget) for array in arrays if array is not None]
        except TypeError:  # A NumPy scalar cannot be watched.
            return
        self._keep(
            self._calls, identity, (batch, plan, batch.on_host and host_facts(arrays), watchers)
        )

    def _keep(self, shortcuts: dict[Hashable, Any], key: Hashable, value: object) -> None:
        if len(shortcuts) >= self._capacity:
            shortcuts.clear()
        shortcuts[key] = value


_shared: LRU[Replay] = LRU(16)


def shared_replay(stream: Stream) -> Replay:
    """For the functions, which have no object of their own to keep plans in."""
    return _shared.get(stream, lambda: Replay(64))
