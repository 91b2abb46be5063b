"""The memory that one call brings to a plan."""

from array import ArrayType
from collections.abc import Sequence

import numpy as np

from clopt._devices.arrays import AddressedArray, EventLists
from clopt._devices.device import Buffer, Device
from clopt._tensors.layout import Order, dims_of
from clopt._tensors.staging import Staging
from clopt._tensors.tensor import Tensor
from clopt._tensors.view import View


class Bindings:
    """Views name buffers and addresses by index, so calls with equal views can share a plan.

    It keeps no array alive but those that it stages or that were made as views.
    """

    def __init__(self, device: Device, addresses: Sequence[int] = ()) -> None:
        """`addresses` are those of other bindings, whose views the same plan will use."""
        self.device = device
        self.views: list[View] = []
        self.buffers: list[Buffer] = []
        self.addresses, self.inherited = ArrayType("Q", addresses), len(addresses)
        self.events = EventLists()
        self.staged: list[Staging] = []
        self.viewed: list[object] = []
        self._indices: dict[Buffer, int] = {}
        self._on_host: dict[tuple[int, int], tuple[View, Staging | None]] = {}

    def add(
        self,
        tensor: Tensor,
        order: Order | None = None,
        *,
        reads: bool = True,
        writes: bool = False,
        piece: int = 0,
    ) -> View:
        """Add a tensor whose elements kernels will visit in `order`, by default its own.

        A host array that no buffer can hold is cut every `piece` elements.
        """
        layout = tensor.layout
        order = layout.order if order is None else order
        if tensor.viewed:
            self.viewed.append(tensor.array)
        if isinstance(tensor.array, AddressedArray):  # Each takes an entry, even if it is empty.
            view = View((len(self.addresses),), 0, 0, layout, dims_of(layout, order), True)
            self.addresses.append(tensor.start)
        elif layout.size == 0:
            view = View(layout=layout)
        elif tensor.buffer is not None:
            self.events.lists.append(tensor.array.events)
            memory = (self._index(tensor.buffer),)
            view = View(memory, tensor.start, 0, layout, dims_of(layout, order))
        else:
            view, staging = self._from_host(tensor, order, piece or self.device.profile.piece)
            view = view if view.layout is layout else view._replace(layout=layout)
            if staging:
                staging.reads |= reads
                staging.writes |= writes
        self.views.append(view)
        return view

    def fixed(self, view: View) -> View:
        """The view with the buffers themselves, for bindings that outlive their plans."""
        if view.by_address:
            return view
        return view._replace(memory=tuple(self.buffers[index] for index in view.memory))

    def _index(self, buffer: Buffer) -> int:
        index = self._indices.setdefault(buffer, len(self.buffers))
        if index == len(self.buffers):
            self.buffers.append(buffer)
        return index

    def _from_host(self, tensor: Tensor, order: Order, piece: int) -> tuple[View, Staging | None]:
        layout, address = tensor.layout, tensor.start
        itemsize, direct = layout.dtype.itemsize, self.device.profile.uses_host_memory
        contiguous = dims_of(layout, order) is None and address % itemsize == 0
        if contiguous and (known := self._on_host.get((address, layout.size * itemsize))):
            return known
        staging = None
        if not (direct and contiguous):
            array = np.asarray(tensor.array).transpose(order)
            self.staged.append(staging := Staging(self.device, array, contiguous, piece * itemsize))
            address = staging.packed.ctypes.data
        if staging and not direct:
            view = staging.view._replace(memory=tuple(map(self._index, staging.view.memory)))
        else:
            view = View((len(self.addresses),), layout=layout, by_address=True)
            self.addresses.append(address)
        self._on_host[address, layout.size * itemsize] = view, staging
        return view, staging
