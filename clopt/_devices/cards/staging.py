"""Uploads that do not wait.

An asynchronous copy from ordinary memory may wait for the stream, as HIP's does, or may read that
memory after it has returned. So the bytes first go into a ring of pinned memory.
"""

import ctypes
import threading
from collections import deque
from typing import TYPE_CHECKING

from clopt._devices.device import Bytes, Event

if TYPE_CHECKING:
    from clopt._devices.cards.card import Card

RING_BYTES = 2**22
_PARTS = 4  # A large upload fills one part of the ring while the card reads another.
_MOST_UPLOADS = 4096  # in the ring at once. Each keeps an event.


class Staging:
    def __init__(self, card: "Card") -> None:
        self._card, self._lock = card, threading.Lock()
        self._ring = card.allocate_pinned(RING_BYTES)  # Once, as pinning may wait for the card.
        self._position = 0  # It counts on through every lap of the ring.
        self._unread: deque[tuple[int, Event]] = deque()  # each copy's position, and its end

    def upload(self, target: int, data: Bytes, stream: int) -> None:
        """Enqueue a copy of `data` as it is now. It waits only if the ring is full."""
        most = RING_BYTES // _PARTS
        for start in range(0, data.size, most):
            size = min(data.size - start, most)
            with self._lock:
                position = self._reserve(size)
                pinned = self._ring + position % RING_BYTES
                ctypes.memmove(pinned, data.ctypes.data + start, size)
                self._card.upload(target + start, pinned, size, stream)
                self._unread.append((position, self._card.record(stream)))

    def _reserve(self, size: int) -> int:
        """The position of so many bytes that no copy still has to read."""
        position, unread = self._position, self._unread
        if size > (rest := -position % RING_BYTES):
            position += rest
        if unread and unread[0][0] < (reused := position + size - RING_BYTES):
            # It frees a whole part, so that this is rare. Waiting for an event outside the side
            # stream's block would spoil a graph that another thread is capturing.
            with self._card.side_stream():
                while unread and unread[0][0] < reused + RING_BYTES // _PARTS:
                    self._card.wait_for_event(unread[0][1])
                    unread.popleft()
        self._position = position + size + -size % (RING_BYTES // _MOST_UPLOADS or 1)
        return position
