"""The tensors of one call, made reachable by kernels."""

from typing import NamedTuple

import numpy as np
import pyopencl as cl

from clopt._launch import host
from clopt._launch.events import EventLists
from clopt._launch.layout import Layout, Order, dims_of
from clopt._launch.place import NOWHERE, Place
from clopt._launch.stream import Stream
from clopt._launch.tensors import Tensor

_PAGE = 2**20  # the grain of the index of wrapped host memory


class Placed(NamedTuple):
    layout: Layout
    place: Place


class Batch:
    """Places name buffers by number, so that equal `key`s can share a plan.

    A batch keeps no array alive but those of its `transfers`, and 0-d ones.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.placed: list[Placed | None] = []
        self.buffers: list[cl.MemoryObjectHolder] = []
        self.events = EventLists()
        self.transfers: list[host.Transfer] = []
        self.on_host = False
        self.addresses: list[int] = []  # of the host memory that was given buffers
        self._temporaries: list[object] = []
        self._numbers: dict[cl.MemoryObjectHolder, int] = {}
        self._wrapped: dict[tuple[int, int], tuple[Place, host.Transfer | None]] = {}
        self._pages: dict[int, list[tuple[int, int]]] = {}

    @property
    def key(self) -> tuple[Placed | None, ...]:
        return tuple(self.placed)

    @property
    def present(self) -> list[Placed]:
        return [placed for placed in self.placed if placed]

    def skip(self) -> None:
        self.placed.append(None)

    def add(
        self,
        tensor: Tensor,
        order: Order | None = None,
        *,
        reads: bool = True,
        writes: bool = False,
        piece: int = 0,
    ) -> Placed:
        """Add a tensor whose elements kernels will visit in `order`, by default its own.

        A host array that no buffer can hold is cut every `piece` elements.
        """
        layout = tensor.layout
        order = layout.order if order is None else order
        if layout.size == 0:
            place = NOWHERE
        elif tensor.buffer is None:
            place = self._from_host(tensor, order, reads, writes, piece)
        else:
            self.events.lists.append(tensor.array.events)
            place = Place((self._number(tensor.buffer),), tensor.start, 0, dims_of(layout, order))
        placed = Placed(layout, place)
        self.placed.append(placed)
        return placed

    def fixed(self, place: Place) -> Place:
        """The place with the buffers themselves, for a batch that outlives its plans."""
        return place._replace(
            buffers=tuple(self.buffers[b] if isinstance(b, int) else b for b in place.buffers)
        )

    def _number(self, buffer: cl.MemoryObjectHolder) -> int:
        number = self._numbers.setdefault(buffer, len(self.buffers))
        if number == len(self.buffers):
            self.buffers.append(buffer)
        return number

    def _from_host(
        self, tensor: Tensor, order: Order, reads: bool, writes: bool, piece: int
    ) -> Place:
        self.on_host = True
        layout, profile, address = tensor.layout, self.stream.profile, tensor.start
        itemsize = layout.dtype.itemsize
        nbytes = layout.size * itemsize
        contiguous = dims_of(layout, order) is None and address % itemsize == 0
        if contiguous and (address, nbytes) in self._wrapped:
            place, transfer = self._wrapped[address, nbytes]
        else:
            in_place = contiguous and self._claim(address, address + nbytes)
            direct = in_place and profile.uses_host_memory
            if not layout.shape and tensor.array.base is None:  # It may stand in for a scalar.
                self._temporaries.append(tensor.array)
            if not direct:
                array = np.asarray(tensor.array).transpose(order)
                packed = array if in_place else np.empty(array.shape, array.dtype)
                address = packed.ctypes.data
            span = (piece or profile.piece) * itemsize if nbytes > profile.max_buffer else 0
            buffers = host.buffers_for(self.stream, address, nbytes, span)
            place, transfer = Place(tuple(map(self._number, buffers)), 0, span), None
            if not direct:
                transfer = host.Transfer(self.stream, array, packed, Place(buffers, 0, span))
                self.transfers.append(transfer)
            self._wrapped[address, nbytes] = place, transfer
            self.addresses.append(address)
        if transfer:
            transfer.reads |= reads
            transfer.writes |= writes
        return place

    def _claim(self, low: int, high: int) -> bool:
        """Buffers over host memory that overlaps are undefined, so each byte is wrapped once."""
        pages = [self._pages.setdefault(n, []) for n in range(low // _PAGE, high // _PAGE + 1)]
        for page in pages:
            for start, end in page:
                if start < high and low < end:
                    return False
        for page in pages:
            page.append((low, high))
        return True
