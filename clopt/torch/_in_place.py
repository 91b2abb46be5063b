"""Stepping CUDA tensors where they are, once they have moved into memory that OpenCL can reach."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from clopt._devices.arrays import array_on
from clopt._devices.borrowed import UnavailableError
from clopt._devices.device import Buffer, Device
from clopt._devices.opencl import Queue
from clopt.torch import _views as views
from clopt.torch._adapter import TorchAdapter
from clopt.torch._cuda import shared_gpu
from clopt.torch._weights import label_of


class InPlace(TorchAdapter):
    """Each weight moves once. Each gradient has a slot, into which it moves when it is made."""

    def __init__(self, optimizer: Any, device: torch.device, *rest: Any) -> None:
        self._gpu = shared_gpu(device)
        self._slots: dict[int, tuple[torch.Tensor, Any]] = {}  # each also as an array
        self._settled: tuple[list[int], views.Watch] | None = None  # on the last step's slots
        self._buffers: dict[int, set[Buffer]] = {}  # of each weight and its slot
        self._in_use: list[Buffer] = []
        self._acquired: list[Buffer] | None = None
        hooks: dict[int, Any] = {}
        self._hooks = hooks
        weakref.finalize(self, lambda: [hook.remove() for hook in hooks.values()])
        super().__init__(optimizer, device, *rest)

    def _queue(self, given: Queue | None) -> Queue:
        if given is not None and given != self._gpu.opencl.queue:
            raise ValueError(
                "CUDA tensors choose their own device; leave out queue, or pass offload=True"
            )
        return self._gpu.opencl.queue

    def _arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        if any(isinstance(self.tensors[index], DTensor) for index in weights):
            raise UnavailableError("sharded weights cannot be moved")
        views.refuse_ties(self._labelled())
        self._move([weight for weight in weights.values() if not self._gpu.locate(weight)])
        dtypes = {k: getattr(w, "grad_dtype", None) or w.dtype for k, w in weights.items()}
        spaces = self._gpu.allocate([w.numel() * dtypes[k].itemsize for k, w in weights.items()])
        arrays = {}
        for (index, weight), space in zip(weights.items(), spaces, strict=True):
            slot = space.view(dtypes[index]).as_strided(weight.shape, weight.stride())
            arrays[index], slot_array = self._shared_array(weight), self._shared_array(slot)
            self._slots[index], self._settled = (slot, slot_array), None
            self._buffers[index] = {a.base_data for a in (arrays[index], slot_array) if a.size}
            if index in self._hooks:
                self._hooks.pop(index).remove()
            if weight.requires_grad:
                settle = partial(_settle, slot, self._gpu)
                self._hooks[index] = weight.register_post_accumulate_grad_hook(settle)
        self._in_use = list(set().union(*self._buffers.values()))
        return arrays

    def _move(self, weights: Sequence[torch.Tensor]) -> None:
        """Weights that share a storage, as an RNN's do, keep their places in it."""
        storages = {
            weight.untyped_storage().data_ptr(): weight.untyped_storage() for weight in weights
        }
        spaces = self._gpu.allocate([storage.nbytes() for storage in storages.values()])
        moved = dict(zip(storages, spaces, strict=True))
        for space in spaces:
            space.untyped_storage().copy_(storages.pop(next(iter(storages))))
        for weight in weights:
            storage = moved[weight.untyped_storage().data_ptr()].untyped_storage()
            weight.data = weight.new_empty(0).set_(
                storage, weight.storage_offset(), weight.shape, weight.stride()
            )
        torch.cuda.empty_cache()  # Or torch would hold the old copy's memory for itself.

    def _shared_array(self, tensor: torch.Tensor) -> Any:
        layout = views.layout(tensor)
        buffer, offset = self._gpu.locate(tensor) or (None, 0)
        return array_on(self._opencl, buffer, layout.shape, layout.dtype, offset, layout.strides)

    def _gradients(self, grads: list[torch.Tensor | None]) -> list[Any]:
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        if self._settled is None or self._settled[0] != list(present):
            self._settled = list(present), views.Watch([self._slots[k][0] for k in present])
        if not self._settled[1].unchanged(list(present.values())):
            self._take_in(present)
        return [None if grad is None else self._slots[k][1] for k, grad in enumerate(grads)]

    def _take_in(self, grads: Mapping[int, torch.Tensor]) -> None:
        """Copy those that were assigned or changed in place, or are another optimizer's."""
        strays = {
            k: grad
            for k, grad in grads.items()
            if views.facts(grad) != views.facts(self._slots[k][0])
        }
        for index, grad in strays.items():
            if grad.shape != (shape := self._slots[index][0].shape):
                label = label_of(self._names, index)
                raise ValueError(f"the gradient of {label} has shape {grad.shape}, not {shape}")
            if (place := self._gpu.locate(grad)) and place[0] in self._in_use:
                grad.data = grad.clone()  # It may lie in a slot that is about to be written.
        for index, grad in strays.items():
            self._slots[index][0].copy_(grad)
            _settle(self._slots[index][0], self._gpu, self.tensors[index], copied=True)

    def allocate(self, device: Device, nbytes: int) -> Buffer:
        (arena,) = self._gpu.allocate([nbytes])
        located = self._gpu.locate(arena)
        assert located is not None
        self._arenas[located[0]] = arena
        return located[0]

    def lend(self) -> None:
        """OpenCL's turn: after the work on torch's current stream, and before any that follows.

        The host does the waiting. CUDA can only import a semaphore, and NVIDIA's OpenCL, though
        it lists the extension, refuses to create one that can be exported.
        """
        self.reclaim()
        torch.cuda.current_stream(self._torch_device).synchronize()
        self._gpu.opencl.enqueue("Acquire", buffers := [*self._in_use, *self._arenas])
        self._acquired, self._lent = buffers, True

    def reclaim(self) -> None:
        if self._lent:
            acquired, self._acquired = self._acquired, None
            self._gpu.opencl.enqueue("Release", acquired or [])
            self._opencl.wait()
            self._lent = False


def _settle(slot: torch.Tensor, gpu: Any, param: torch.Tensor, copied: bool = False) -> None:
    """Put a new gradient in its slot, and free it.

    Doing so only once one exists leaves `zero_grad()` and a missing gradient as torch has them.
    """
    grad = param.grad
    if grad is None or grad.layout != torch.strided or grad.requires_grad or gpu.locate(grad):
        return
    if (grad.dtype, grad.device, grad.shape) == (slot.dtype, slot.device, slot.shape):
        param.grad = (slot if copied else slot.copy_(grad)).detach()
