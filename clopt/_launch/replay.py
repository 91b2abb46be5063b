"""Doing as little as possible for a call that resembles an earlier one.

The very same arrays only enqueue. Others of the same layouts are checked and bound. Only new
layouts are planned.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence

from clopt._launch.batch import Batch
from clopt._launch.plan import Plan
from clopt._launch.stream import Stream
from clopt._lru import LRU


class Replay:
    """Hold `lock` from `find` until the plan has run: kernels are not thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.lock = threading.RLock()
        self._capacity = capacity
        self._plans: LRU[Plan] = LRU(capacity)
        self._calls: dict[Hashable, tuple[Batch, Plan, object]] = {}

    def find(
        self,
        purpose: Hashable,
        arrays: Sequence[object],
        gather: Callable[[], Batch],
        build: Callable[[Batch], Plan],
    ) -> tuple[Batch, Plan]:
        """`gather` checks the arrays. `build` must depend on the purpose and the batch alone."""
        identity = (purpose, *map(id, arrays))
        if call := self._calls.get(identity):
            return call[:2]
        batch = gather()
        plan = self._plans.get((purpose, batch.key), lambda: build(batch))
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
        if len(self._calls) >= self._capacity:
            self._calls.clear()
        self._calls[identity] = batch, plan, watchers


_shared: LRU[Replay] = LRU(16)


def shared_replay(stream: Stream) -> Replay:
    """For the functions, which have no object of their own to keep plans in."""
    return _shared.get(stream, lambda: Replay(64))
