"""Stepping a card's tensors where they are, in the order of torch's own work, without waiting."""

from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

import torch

from clopt._devices.arrays import AddressedArray
from clopt._devices.cards.card import Block, Card
from clopt._devices.cards.stream import Stream
from clopt._devices.cards.unavailable import UnavailableError
from clopt._devices.device import Buffer, Device
from clopt._devices.opencl import Queue
from clopt._errors import DeviceError
from clopt._optim.step import Stepper
from clopt._params.param import StateArray
from clopt.torch import _views as views
from clopt.torch._backends import self_check
from clopt.torch._backends.array import TensorArray
from clopt.torch._backends.base import TorchBackend
from clopt.torch._backends.products import TorchProducts
from clopt.torch._backends.vendors import VENDORS
from clopt.torch._gradients import Gradients


class OutOfMemoryError(DeviceError, torch.OutOfMemoryError):
    """Programs catch either clopt's error or torch's."""


class TorchStream(Stream):
    """torch's current stream, with memory from torch's allocator."""

    def __init__(self, card: Card, where: torch.device) -> None:
        self._where, self._vendor = where, VENDORS[where.type]
        super().__init__(card)

    def array(
        self, buffer: Buffer, shape: Any, dtype: Any, offset: int = 0, strides: Any = None
    ) -> TensorArray:
        memory = self._where if buffer is None else buffer.owner[offset:]
        return TensorArray.over(self, memory, shape, dtype, strides)

    def _current(self) -> int:
        return self._vendor.current_stream(self._where)

    def _allocate(self, nbytes: int, stream: int) -> Block:
        module = self._vendor.module
        try:
            with module.stream(module.get_stream_from_external(stream, self._where)):
                memory = torch.empty(nbytes, dtype=torch.uint8, device=self._where)
        except torch.OutOfMemoryError as error:
            remedy = "Free some, or keep less state with state_dtype, master_bits or offload."
            raise OutOfMemoryError(f"{error}\n{remedy}") from None
        return Block(memory.data_ptr(), memory)

    def _mark_used(self, blocks: Iterable[Block], stream: int | None = None) -> None:
        module, where = self._vendor.module, self._where
        user = (
            module.get_stream_from_external(stream, where)
            if stream
            else module.current_stream(where)
        )
        for block in blocks:
            block.owner.record_stream(user)


@cache
def card_at(where: torch.device) -> Card:
    """The card, whether or not it would pass its self-check."""
    try:
        return VENDORS[where.type].open(where)
    except DeviceError as error:
        raise UnavailableError(error.args[0]) from None


@cache
def _checked_card_at(where: torch.device) -> Card:
    card = card_at(where)
    self_check.require_pass(card, TorchStream(card, where), where, self_check.FAMILIES)
    return card


@lru_cache(16)
def _stream_for(where: torch.device, handle: int) -> Device:
    """One for each of torch's streams, as calls on two of them may run at once."""
    return TorchStream(_checked_card_at(where), where)


class OnStream(TorchBackend):
    runs_ahead = True

    def __init__(self, where: torch.device, queue: Queue | None) -> None:
        if queue is not None:
            raise ValueError(
                "tensors on a card choose their own device; leave out queue, or pass offload=True"
            )
        self._card = _checked_card_at(where)
        super().__init__(TorchStream(self._card, where), where)
        self.products = TorchProducts(where)

    @staticmethod
    def shared_device(where: torch.device) -> Device:
        return _stream_for(where, VENDORS[where.type].current_stream(where))

    @staticmethod
    def array(device: Device, tensor: torch.Tensor) -> Any:
        form = views.layout(tensor)
        return AddressedArray(device, tensor.data_ptr(), form.shape, form.strides, form.dtype)

    def allocate(self, like: StateArray, nbytes: int) -> Buffer:
        block = self.device.zeros(nbytes)
        self.arenas[block] = block.owner
        return block

    def weight_arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        return {index: TensorArray(self.device, weight) for index, weight in weights.items()}

    def gradients(self, found: Gradients, stepper: Stepper) -> tuple[Any, object]:
        return found.by_address(stepper.params.occupied, on_host=False)

    def rate_array(self, lr: object) -> TensorArray | None:
        if not (isinstance(lr, torch.Tensor) and lr.device == self.where and lr.numel() == 1):
            return None
        return TensorArray(self.device, lr.reshape(())) if lr.dtype in views.NUMPY_DTYPES else None
