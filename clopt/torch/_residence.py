"""Where a torch optimizer's weights and state live, and how OpenCL gets its turn with them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyopencl as cl
import torch

from clopt._launch import host
from clopt._launch.layout import Layout
from clopt._launch.place import Place, download, upload
from clopt._launch.stream import Stream, stream_of
from clopt._optim.judge import StepResult
from clopt._optim.optimizer import Optimizer
from clopt._runtime.choice import host_queue
from clopt.torch import _views as views

Grads = Sequence[torch.Tensor | None]


class Residence:
    """CPU tensors, stepped where they are. Its subclasses are the other two ways."""

    def __init__(self, weights: Sequence[torch.Tensor], queue: cl.CommandQueue | None) -> None:
        self.stream: Stream = stream_of(queue or host_queue())
        # The state's buffers, and the same bytes as torch sees them.
        self.arenas: dict[Any, torch.Tensor] = {}
        for weight in weights:
            # Mapped from a file, it may be unaligned, and would be copied twice at every step.
            if weight.data_ptr() % weight.element_size():
                weight.data = weight.data.clone()
        # A weight that torch moves leaves this memory behind, still valid and still ours.
        self._storages = [weight.untyped_storage() for weight in weights]
        self.weights: list[Any] = [
            views.host_array(views.layout(weight), weight.data_ptr()) for weight in weights
        ]
        self._last: dict[int, tuple[int, object, Layout, Any]] = {}

    def allocate(self, nbytes: int) -> cl.Buffer:
        arena = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        if self.stream.profile.uses_host_memory:
            buffer = host.wrap(self.stream, arena.data_ptr(), nbytes)
        else:
            buffer = self.stream.allocate(nbytes)
        self.arenas[buffer] = arena
        return buffer

    @contextmanager
    def turn(self, weights: bool = False) -> Iterator[None]:
        """Inside, OpenCL may use the state, and the weights if asked. After, torch sees it all."""
        apart = not self.stream.profile.uses_host_memory
        upload(self.stream, self._mirrors() if apart else ())
        try:
            yield
        finally:
            download(self.stream, self._mirrors() if apart else ())
            self.stream.wait()

    def step(self, core: Optimizer, grads: Grads, grad_scale: float) -> StepResult:
        grads = [g.resolve_neg() if g is not None and g.is_neg() else g for g in grads]
        arrays = [None if grad is None else self._array(k, grad) for k, grad in enumerate(grads)]
        with self.turn():
            return core.step(arrays, grad_scale=grad_scale)

    def _array(self, index: int, grad: torch.Tensor) -> Any:
        """The same array for the same memory, so that a step on it only enqueues."""
        address, form = grad.data_ptr(), (grad.dtype, grad.shape, grad.stride())
        last = self._last.get(index)
        if last is None or last[0] != address or last[1] != form:
            layout = last[2] if last and last[1] == form else views.layout(grad)
            last = self._last[index] = address, form, layout, views.host_array(layout, address)
        return last[3]

    def _mirrors(self) -> list[tuple[Place, Any]]:
        return [(Place((buffer,)), arena.numpy()) for buffer, arena in self.arenas.items()]
