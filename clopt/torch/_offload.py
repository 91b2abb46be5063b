"""Stepping tensors of any torch device, through pinned host memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import pyopencl as cl
import torch

from clopt._optim.engine import Stages
from clopt._optim.judge import StepResult
from clopt._optim.optimizer import Optimizer
from clopt._runtime.driver import guard
from clopt.torch._residence import Grads, Residence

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


class Offload(Residence):
    """While one bucket is stepped, later ones come down and earlier ones go back up."""

    def __init__(self, weights: Sequence[torch.Tensor], queue: cl.CommandQueue | None) -> None:
        self._pairs = [(_pinned_like(weight, weight.dtype), weight.detach()) for weight in weights]
        super().__init__([mirror for mirror, _ in self._pairs], queue)
        self._link = _Link(weights[0].device if weights else torch.device("cpu"))
        self._grads: dict[int, torch.Tensor] = {}
        total = sum(weight.numel() for weight in weights)
        # A device with memory of its own is sent all the weights at each call, so it gets one.
        direct = self.stream.profile.uses_host_memory
        size = max(total / _BUCKETS, _LEAST_BUCKET) if direct else total + 1
        buckets: dict[int, list[int]] = {}
        before = 0
        for index, weight in enumerate(weights):
            buckets.setdefault(int(before // size), []).append(index)
            before += weight.numel()
        self._buckets = list(buckets.values())

    @contextmanager
    def turn(self, weights: bool = False) -> Iterator[None]:
        pairs = self._pairs if weights else []
        _wait(self._link.fetch(pairs))
        with super().turn():
            yield
        self._link.send(pairs)
        self._link.join()

    def step(self, core: Optimizer, grads: Grads, grad_scale: float) -> StepResult:
        core._require_training()
        engine, link = core._engine, self._link
        pairs = {
            k: (self._mirror(k, grad), grad) for k, grad in enumerate(grads) if grad is not None
        }
        arrays = {k: self._array(k, mirror) for k, (mirror, _) in pairs.items()}
        buckets = [[k for k in bucket if k in pairs] for bucket in self._buckets]

        def only(indices: Iterable[int]) -> list[Any]:
            chosen = set(indices)
            return [arrays[k] if k in chosen else None for k in range(len(grads))]

        # The norm needs every gradient before any update. Weights come down at each step too,
        # since the user may have changed them.
        judged = link.fetch(pairs.values()) if engine.judge.active else None
        arrivals = [
            link.fetch(
                [self._pairs[k] for k in bucket]
                + [pairs[k] for k in bucket if not engine.judge.active]
            )
            for bucket in buckets
        ]
        try:
            with guard, super().turn():
                _wait(judged)
                result = engine.step(only(pairs), grad_scale, Stages(update=False))
                for bucket, arrival in zip(buckets, arrivals, strict=True):
                    _wait(arrival)
                    if bucket and not result.skipped:
                        engine.step(only(bucket), grad_scale, Stages(judge=False))
                        link.send(self._pairs[k] for k in bucket)
        finally:
            link.join()
        return result

    def _mirror(self, index: int, grad: torch.Tensor) -> torch.Tensor:
        if index not in self._grads or self._grads[index].dtype != grad.dtype:
            self._grads[index] = _pinned_like(self._pairs[index][1], grad.dtype)
        return self._grads[index]
