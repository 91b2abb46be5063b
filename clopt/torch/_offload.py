"""Stepping tensors of any torch device, through pinned host memory."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from clopt._devices.choice import cpu_queue
from clopt._devices.opencl import Queue
from clopt._optim.adapter import Bucket
from clopt.torch import _views as views
from clopt.torch._on_host import OnHost

_BUCKETS = 8
_LEAST_BUCKET = 2**20  # elements


def _pinned_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    pinned = tensor.device.type not in ("cpu", "mps")  # Apple's memory is all shared.
    return torch.empty_like(tensor, dtype=dtype, device="cpu", pin_memory=pinned).requires_grad_(
        False
    )


class _Link:
    """Copies between the host and one device: down on its current stream, up on another."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = torch.get_device_module(device)
        streams = device.type != "cpu" and hasattr(self._module, "Stream")
        self._up = self._module.Stream(device) if streams else None

    def fetch(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Start the copies. The result, if any, is an event to wait for."""
        for mirror, tensor in pairs:
            mirror.copy_(tensor, non_blocking=self._up is not None)
        if self._up is None:
            return None
        return self._module.current_stream(self._device).record_event()

    def send(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        with nullcontext() if self._up is None else self._module.stream(self._up):
            for mirror, tensor in pairs:
                tensor.copy_(mirror, non_blocking=self._up is not None)

    def join(self) -> None:
        """Have the current stream's later work wait for what was sent."""
        if self._up is not None:
            self._module.current_stream(self._device).wait_stream(self._up)


def _wait(event: Any) -> None:
    if event is not None:
        event.synchronize()


class Offload(OnHost):
    """While one bucket is stepped, later ones come down and earlier ones go back up."""

    def __init__(self, optimizer: Any, device: torch.device, *rest: Any) -> None:
        self._link = _Link(device)
        self._weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # the mirror, and itself
        self._grads: dict[int, torch.Tensor] = {}  # mirrors
        super().__init__(optimizer, device, *rest)
        self._takes_addresses = False

    def _queue(self, given: Queue | None) -> Queue:
        return given or cpu_queue()

    def _arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        views.refuse_ties(self._labelled())
        for index, weight in weights.items():
            self._weights[index] = _pinned_like(weight, weight.dtype), weight.detach()
            self._grads.pop(index, None)
        return super()._arrays({index: self._weights[index][0] for index in weights})

    def _gradient_arrays(self, grads: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        """Start the copies down. Weights come too, since the user may have changed them."""
        pairs = {k: (self._mirror(k, g), g) for k, g in grads.items()}
        # The norm needs every gradient before any update, and so may a subclass's own step.
        first = self.takes_norm or self.overrides_step
        arrived = self._link.fetch(pairs.values()) if first else None
        buckets = []
        for indices in () if self.overrides_step else self._shared_out(list(pairs)):
            weights = [self._weights[index] for index in indices]
            arrival = self._link.fetch(weights + [pairs[index] for index in indices if not first])
            send = partial(self._link.send, weights)
            buckets.append(Bucket(indices, partial(_wait, arrival), send))
        self.buckets = buckets
        _wait(arrived)
        return super()._gradient_arrays({k: mirror for k, (mirror, _) in pairs.items()})

    def _shared_out(self, indices: Sequence[int]) -> Iterable[list[int]]:
        sizes = [self._weights[index][0].numel() for index in indices]
        # A device with memory of its own is sent all the weights at each run, so it gets one.
        direct = self._device.profile.uses_host_memory
        size = max(sum(sizes) / _BUCKETS, _LEAST_BUCKET) if direct else sum(sizes) + 1
        buckets: dict[int, list[int]] = {}
        for index, before in zip(indices, accumulate(sizes, initial=0), strict=False):
            buckets.setdefault(int(before // size), []).append(index)
        return buckets.values()

    def _mirror(self, index: int, grad: torch.Tensor) -> torch.Tensor:
        if index not in self._grads or self._grads[index].dtype != grad.dtype:
            self._grads[index] = _pinned_like(self._weights[index][1], grad.dtype)
        return self._grads[index]

    def call(self, name: str, *arguments: Any, **options: Any) -> Any:
        weights = [self._weights[index] for index in self._trained]
        _wait(self._link.fetch(weights))
        send = partial(self._link.send, weights)
        self.buckets = [Bucket(list(self._trained), lambda: None, send)]
        try:
            return super().call(name, *arguments, **options)
        finally:
            send()
            self._link.join()

    def weights_changed(self, which: Sequence[object], result: Any) -> None:
        self._link.join()
        super().weights_changed(which, result)
