"""Honouring `Array.events`, for thousands of arrays in a few microseconds."""

from collections import deque
from itertools import chain, repeat
from operator import setitem

import pyopencl as cl


def unfinished(event: cl.Event) -> bool:
    return event.command_execution_status > cl.command_execution_status.COMPLETE


class EventLists:
    """The event lists of the arrays in one call."""

    def __init__(self) -> None:
        self.lists: list[list[cl.Event]] = []
        self._as_left: list[list[cl.Event]] = []
        self._untouched = False

    def foreign(self, queue: cl.CommandQueue) -> list[cl.Event]:
        """The events that the order of this queue does not already wait for."""
        self._untouched = self.lists == self._as_left
        if self._untouched:
            return []
        found = []
        for event in {id(event): event for event in chain.from_iterable(self.lists)}.values():
            other = event.command_queue
            if other != queue:
                found.append(event)
                if other is not None:  # A user event has no queue.
                    other.flush()  # Waiting for a command that was never submitted would hang.
        return found

    def record(self, done: cl.Event) -> None:
        """Replace each list by `done`, which follows all of it. `Array.add_event` would block."""
        if self._untouched:
            deque(map(setitem, self.lists, repeat(0), repeat(done)), maxlen=0)
        else:
            for events in self.lists:
                # Dropping the event of an unfinished copy from the host would wait for it.
                copies = [e for e in events if isinstance(e, cl.NannyEvent) and unfinished(e)]
                events[:] = [*copies, done]
        self._as_left = [[done]] * len(self.lists)
