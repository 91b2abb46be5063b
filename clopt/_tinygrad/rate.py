"""The rate as a tensor, which tinygrad's schedulers and checkpoints assign to."""

from typing import Any

import numpy as np
from tinygrad import Tensor

from clopt._checkpoint.save import saved_rate
from clopt._devices.opencl import Queue
from clopt._dtypes import FLOAT32
from clopt._optim.optimizer import Optimizer
from clopt._optim.signature import Rate
from clopt._tinygrad import internals
from clopt._tinygrad.internals import Handle


class _Watched(Tensor):
    """A tensor that notes whether it may have been assigned to, since reading it means a wait."""

    replaced = False  # once, by a load
    assignable = False  # at any time: TinyJit may replay an assignment

    def replace(self, x: Tensor) -> Tensor:
        self.replaced = True
        return super().replace(x)

    def assign(self, x: Any) -> Tensor:
        self.assignable = True
        return super().assign(x)

    def __setitem__(self, indices: Any, v: Any) -> None:
        self.assignable = True
        super().__setitem__(indices, v)


class RateTensor:
    """It is the first group's rate, and the others keep their proportion to it."""

    def __init__(self, core: Optimizer, queue: Queue, device: str) -> None:
        self._core, self._queue = core, queue
        self._given = core.lr  # the core's rate, as the tensor was last given it
        first = Tensor([self._given], device=device, dtype="float32").contiguous().realize()
        self.tensor = _Watched(first.uop)
        self._seen: float | None = None  # what it last held, once anyone has had it
        self._shares: list[float] = []
        self._note_shares()

    def hand_out(self) -> Tensor:
        """Return the tensor to a user. From now on, each step waits to read it."""
        self.tensor.assignable = True
        return self._current()

    def set(self, lr: Rate) -> None:
        self._core.lr = lr
        self._shares = []  # All groups are alike now, even at 0.
        self.refresh()

    def end_schedules(self) -> None:
        """Have each group that follows a schedule stay at its next rate."""
        for group in self._core.param_groups:
            if callable(group["lr"]):
                group["lr"] = saved_rate(group["lr"], self._core.steps)

    def refresh(self) -> None:
        if self.tensor.assignable or self.tensor.replaced:
            self._show()

    def saved(self) -> dict[str, Tensor]:
        """For tinygrad's own checkpoints."""
        return {} if callable(self._core.param_groups[0]["lr"]) else {"lr": self._current()}

    def follow(self, handle: Handle) -> None:
        """Take up a rate that was assigned or loaded."""
        if self.tensor.assignable or self.tensor.replaced:
            if (value := self._read(handle)) != self._seen:
                self._take(value)
            self._seen, self.tensor.replaced = value, False

    def _current(self) -> Tensor:
        if self._seen is None or self._core.param_groups[0]["lr"] != self._given:
            self._show()
        return self.tensor

    def _read(self, handle: Handle) -> float:
        return float(internals.array_of(self._queue, handle, 1, FLOAT32).get()[0])

    def _take(self, value: float) -> None:
        if any(callable(group["lr"]) for group in self._core.param_groups):
            raise TypeError(
                "lr is a clopt schedule, and a scheduler has assigned to optimizer.lr; use one or "
                "the other. To go over to the scheduler, first set optimizer.lr to a number"
            )
        self._note_shares()
        for group, share in zip(self._core.param_groups, self._shares, strict=True):
            group["lr"] = value * share
        self._given = value

    def _show(self) -> None:
        self._given = self._core.lr
        value = np.array([self._given], FLOAT32)
        handle = internals.handle_of(self.tensor.realize())
        internals.array_of(self._queue, handle, 1, FLOAT32).set(value)
        self._seen, self.tensor.replaced = float(value[0]), False
        self._note_shares()

    def _note_shares(self) -> None:
        """Each group's rate over the first's. While that is 0, the last ones hold."""
        rates = [group["lr"] for group in self._core.param_groups]
        steps = self._core.steps if any(map(callable, rates)) else 0
        rates = [saved_rate(lr, steps) for lr in rates]
        if rates[0]:
            self._shares = [lr / rates[0] for lr in rates]
        self._shares += [1.0] * (len(rates) - len(self._shares))
