"""Stepping CUDA tensors where they are, once they have moved into memory that OpenCL can reach."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyopencl as cl
import torch
from pyopencl.array import Array

from clopt._launch.stream import stream_of
from clopt._optim.judge import StepResult
from clopt._optim.optimizer import Optimizer
from clopt.torch import _views as views
from clopt.torch._cuda import shared_gpu
from clopt.torch._residence import Grads, Residence


class InPlace(Residence):
    """Each weight moves once. Each gradient has a slot, into which it moves when it is made."""

    def __init__(self, weights: Sequence[torch.Tensor], queue: cl.CommandQueue | None) -> None:
        self._gpu = shared_gpu(weights[0].device)
        if queue is not None and queue != self._gpu.queue:
            raise ValueError(
                "CUDA tensors choose their own device; leave out queue, or pass offload=True"
            )
        self.stream, self.arenas = stream_of(self._gpu.queue), {}
        self._params = list(weights)
        self._move([weight for weight in weights if not self._gpu.locate(weight)])
        self._storages = [weight.untyped_storage() for weight in weights]
        self.weights = [self._shared_array(weight) for weight in weights]
        dtypes = [getattr(weight, "grad_dtype", None) or weight.dtype for weight in weights]
        spaces = self._gpu.allocate(
            [w.numel() * d.itemsize for w, d in zip(weights, dtypes, strict=True)]
        )
        self._slots = [
            space.view(dtype).as_strided(weight.shape, weight.stride())
            for space, dtype, weight in zip(spaces, dtypes, weights, strict=True)
        ]
        self._addresses = [slot.data_ptr() for slot in self._slots]
        self._slot_arrays = [self._shared_array(slot) for slot in self._slots]
        self._buffers = list({a.base_data for a in self.weights + self._slot_arrays if a.size})
        hooks = [
            weight.register_post_accumulate_grad_hook(partial(_settle, slot, self._gpu))
            for weight, slot in zip(weights, self._slots, strict=True)
            if weight.requires_grad
        ]
        weakref.finalize(self, lambda: [hook.remove() for hook in hooks])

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
        queue = self.stream.queue
        return Array(
            queue, layout.shape, layout.dtype, data=buffer, offset=offset, strides=layout.strides
        )

    def allocate(self, nbytes: int) -> cl.Buffer:
        (arena,) = self._gpu.allocate([nbytes])
        located = self._gpu.locate(arena)
        assert located is not None
        self.arenas[located[0]] = arena
        return located[0]

    @contextmanager
    def turn(self, weights: bool = False) -> Iterator[None]:
        with self._gpu.lent([*self._buffers, *self.arenas]):
            yield

    def step(self, core: Optimizer, grads: Grads, grad_scale: float) -> StepResult:
        arrays = list(self._slot_arrays)
        for index, (grad, address) in enumerate(zip(grads, self._addresses, strict=True)):
            if grad is None:
                arrays[index] = None
            elif grad.data_ptr() != address:  # It was assigned, or is another optimizer's.
                self._slots[index].copy_(grad)
                _settle(self._slots[index], self._gpu, self._params[index], copied=True)
        with self.turn():
            return core.step(arrays, grad_scale=grad_scale)


def _settle(slot: torch.Tensor, gpu: Any, param: torch.Tensor, copied: bool = False) -> None:
    """Put a new gradient in its slot, and free it.

    Doing so only once one exists leaves `zero_grad()` and a missing gradient as torch has them.
    """
    grad = param.grad
    if grad is None or grad.layout != torch.strided or grad.requires_grad or gpu.locate(grad):
        return
    if (grad.dtype, grad.device, grad.shape) == (slot.dtype, slot.device, slot.shape):
        param.grad = (slot if copied else slot.copy_(grad)).detach()
