"""`offload=True` on a card: the state is in pinned host memory, and the card's kernels step it."""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from clopt._devices.cards import lanes
from clopt._devices.cards.card import Block, Card
from clopt._devices.device import Buffer, Device, Event
from clopt._errors import DeviceError
from clopt._known_answers import Pairs
from clopt._params.param import StateArray
from clopt.torch._backends import self_check
from clopt.torch._backends.stream import OnStream, OutOfMemoryError
from clopt.torch._backends.vendors import VENDORS

# Buckets of gradient release that may wait for the bus, before the backward pass waits for them.
WAITING_BUCKETS = 2


class Pinned(OnStream):
    def __init__(self, where: torch.device) -> None:
        super().__init__(where, None)
        vendor = VENDORS[where.type]
        streams = [vendor.urgent_stream(where) for _ in range(lanes.COUNT)]
        current = partial(vendor.current_stream, where)
        self._lanes = self.device.lanes = lanes.Lanes(self._card, streams, current)
        # For each bucket whose update may be under way: its gradients, and events for its start.
        self._waiting: deque[tuple[object, list[Event]]] = deque()

    @classmethod
    def checked(cls, where: torch.device) -> "Pinned":
        """Raises UnavailableError if a card of an untried kind steps such state wrongly."""

        def steps(_: Device, where: torch.device) -> Pairs:
            trial = cls(where)
            return self_check.steps(trial.device, where, trial)

        backend = cls(where)
        self_check.require_pass(backend._card, backend.device, where, {"offloaded steps": steps})
        return backend

    def allocate(self, like: StateArray, nbytes: int) -> Buffer:
        arena = _pinned_zeros(self._card, self.where, nbytes)
        self.arenas[block := Block(arena.data_ptr(), arena, on_host=True)] = arena
        self._lanes.pinned_bytes = sum(each.nbytes for each in self.arenas.values())
        return block

    @contextmanager
    def allocating(self, nbytes: int) -> Iterator[None]:
        before = set(self.arenas)
        try:
            yield
        except DeviceError as error:
            for block in self.arenas.keys() - before:
                del self.arenas[block], block.owner  # The traceback still refers to the block.
            raise OutOfMemoryError(
                f"the host could not pin {nbytes / 2**20:,.1f} MiB for offloaded state ({error}). "
                "Free some of its memory, or keep less state with state_dtype and master_bits"
            ) from None

    def start_bucket(self, grads: object) -> None:
        self._waiting.append((grads, self._lanes.ends()))
        if len(self._waiting) > WAITING_BUCKETS:
            self._lanes.join(self._waiting[1][1])  # A bucket ends where the next one starts.
            self._waiting.popleft()

    def join_buckets(self) -> None:
        if self._waiting:
            self.device.follow(())
            self._lanes.join()
            self.device.submit(())  # A step on another stream then waits for the lanes too.
            self._waiting.clear()

    def settle_state(self) -> None:
        self.device.wait()


def _pinned_zeros(card: Card, where: torch.device, nbytes: int) -> torch.Tensor:
    """torch's own `pin_memory` would round the size up to a power of two."""
    address, wait = card.allocate_pinned(nbytes), partial(VENDORS[where.type].synchronize, where)
    memory = (ctypes.c_ubyte * nbytes).from_address(address)
    weakref.finalize(memory, _free, card, wait, address, os.getpid()).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8).zero_()


def _free(card: Card, wait: Callable[[], None], address: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not call the driver.
        wait()
        card.free_pinned(address)
