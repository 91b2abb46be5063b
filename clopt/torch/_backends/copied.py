"""`offload=True`: stepping tensors of any torch device, through copies in pinned host memory."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from clopt._devices.choice import cpu_queue
from clopt._devices.opencl import Queue
from clopt._optim.step import Stepper
from clopt._params.backend import Bucket
from clopt.torch._backends.host import Host
from clopt.torch._gradients import Gradients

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
        """Make the current stream's later work wait for the copies back to the device."""
        if self._up is not None:
            self._module.current_stream(self._device).wait_stream(self._up)


def _wait(event: Any) -> None:
    if event is not None:
        event.synchronize()


class Copied(Host):
    """While one bucket is stepped, later ones come down and earlier ones go back up."""

    in_place = False

    def __init__(self, where: torch.device, queue: Queue | None) -> None:
        super().__init__(where, queue or cpu_queue())
        self._link = _Link(where)
        self._weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # its mirror, and itself
        self._grad_mirrors: dict[int, torch.Tensor] = {}

    def weight_arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        for index, weight in weights.items():
            self._weights[index] = _pinned_like(weight, weight.dtype), weight.detach()
            self._grad_mirrors.pop(index, None)
        return super().weight_arrays({index: self._weights[index][0] for index in weights})

    def gradients(self, found: Gradients, stepper: Stepper) -> tuple[Any, object]:
        """Start the copies down. Weights come too, since the user may have changed them."""
        pairs = {k: (self._mirror_of(k, grad), grad) for k, grad in found.checked().items()}
        sparse = found.sparse(on_host=True)
        grads_first = stepper.clipping.active  # The norm needs them all before any update.
        arrived = self._link.fetch(pairs.values()) if grads_first else None
        buckets = []
        for indices in self._in_buckets([*pairs, *sparse]):
            weights = [self._weights[index] for index in indices]
            own = [] if grads_first else [pairs[k] for k in indices if k in pairs]
            arrival = self._link.fetch(weights + own)
            send = partial(self._link.send, weights)
            buckets.append(Bucket(indices, partial(_wait, arrival), send))
        self.buckets = buckets
        _wait(arrived)
        arrays = self._gradient_arrays({k: pair[0] for k, pair in pairs.items()}, stepper)
        return self._with_rows(arrays, sparse, pairs)

    def _in_buckets(self, indices: Sequence[int]) -> Iterable[list[int]]:
        sizes = [self._weights[index][0].numel() for index in indices]
        # A device with memory of its own is sent all weights at each run, so it gets one bucket.
        size = max(sum(sizes) / _BUCKETS, _LEAST_BUCKET) if self._shares_memory else sum(sizes) + 1
        buckets: dict[int, list[int]] = {}
        for index, before in zip(indices, accumulate(sizes, initial=0), strict=False):
            buckets.setdefault(int(before // size), []).append(index)
        return buckets.values()

    def _mirror_of(self, index: int, grad: torch.Tensor) -> torch.Tensor:
        if index not in self._grad_mirrors or self._grad_mirrors[index].dtype != grad.dtype:
            self._grad_mirrors[index] = _pinned_like(self._weights[index][1], grad.dtype)
        return self._grad_mirrors[index]

    def fetch_weights(self) -> None:
        weights = list(self._weights.values())
        _wait(self._link.fetch(weights))
        self.buckets = [
            Bucket(list(self._weights), lambda: None, partial(self._link.send, weights))
        ]

    def reclaim(self) -> None:
        super().reclaim()
        self._link.join()
