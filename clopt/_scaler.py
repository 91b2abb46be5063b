"""Dynamic loss scaling, decided and kept on the device."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from clopt import _checks
from clopt._devices.arrays import DeviceArray, EventLists, device_for, reaches
from clopt._devices.device import Buffer, Device, raw
from clopt._devices.driver import guard
from clopt._dtypes import FLOAT32
from clopt._errors import Error
from clopt._tensors.bindings import Bindings

# `Scaler` of kernels/grads/verdict.cl.j2.
_STATE = np.dtype([("scale", np.float32), ("good_steps", np.int32)])
_SCALES = "[1.2e-38, 3.4e38]"  # normal float32 numbers


class _Placed(NamedTuple):
    buffer: Buffer
    array: Any
    bindings: Bindings  # They carry the array's events.


class LossScaler:
    """Keeps float16 gradients in range. Give the same scaler to the loss and to one optimizer.

    The loss multiplies its gradient by the scale, and the step divides by it. A step with an
    inf or NaN gradient multiplies the scale by `backoff_factor`; `growth_interval` finite steps
    in a row multiply it by `growth_factor`. It stays within `min_scale` and `max_scale`.
    """

    _is_recording: Callable[[], bool] = bool  # An adapter says when calls are being recorded.

    def __init__(
        self,
        init_scale: float = 65536,
        growth_factor: float = 2,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        min_scale: float = 1,
        max_scale: float = 2**24,
    ) -> None:
        least = _checks.number("min_scale", min_scale, _SCALES)
        most = _checks.number("max_scale", max_scale, _SCALES)
        first = _checks.number("init_scale", init_scale, _SCALES)
        if not least <= first <= most:
            raise ValueError(
                f"init_scale ({init_scale}) must lie between min_scale ({min_scale}) and "
                f"max_scale ({max_scale}); move the bound too"
            )
        self._settings = {
            "growth_factor": _checks.number("growth_factor", growth_factor, "[1, inf)"),
            "backoff_factor": _checks.number("backoff_factor", backoff_factor, "(0, 1]"),
            "growth_interval": _checks.integer("growth_interval", growth_interval, 1, 2**31 - 1),
            "min_scale": least,
            "max_scale": most,
        }
        self._initial = (first, 0)
        self._placed: _Placed | None = None
        self._owner: Callable[[], object] = lambda: None

    @property
    def scale(self) -> float:
        """The scale that the next step expects. Reading it waits for the last one."""
        if self._is_recording() or (self._placed and self._placed.bindings.device.capturing()):
            raise Error(
                "TinyJit or a CUDA graph would keep this scale for ever, while the step goes on "
                "changing it; multiply the loss with optimizer.scale_loss(loss)"
            )
        return float(self._read()["scale"])

    @property
    def array(self) -> DeviceArray:
        """The scale itself, as a 0-d float32 device array for your own kernels."""
        with guard:
            array: DeviceArray = (self._placed or self._place(device_for(()))).array
            return array

    def __getstate__(self) -> tuple[object, object]:
        return self._settings, tuple(self._read().values())

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        """A copy goes on from the same scale, and serves no optimizer yet."""
        self._settings, self._initial = state
        self._placed, self._owner = None, lambda: None

    def _place(self, device: Device) -> _Placed:
        if self._placed is None:
            buffer = device.constant(np.array([self._initial], _STATE))
            array, bindings = device.array(buffer, (), FLOAT32), Bindings(device)
            bindings.events = EventLists([array])
            self._placed = _Placed(buffer, array, bindings)
        elif not reaches(device, self._placed.array):
            raise ValueError(
                "the scaler is in another OpenCL context than the tensors; "
                "create its optimizer before using it"
            )
        return self._placed

    def _require_free(self) -> None:
        if self._owner() is not None:
            raise ValueError("this scaler already serves an optimizer; give each its own")

    def _set_optimizer(self, owner: object) -> None:
        self._owner = weakref.ref(owner)

    @contextmanager
    def _handed_over(self, device: Device) -> Iterator[None]:
        """Free the scaler for a new stepper on this device. If the block fails, undo that."""
        before = self._initial, self._placed, self._owner
        try:
            self._owner = lambda: None
            if self._placed and not reaches(device, self._placed.array):
                self.__setstate__(self.__getstate__())
            yield
        except BaseException:
            self._initial, self._placed, self._owner = before
            raise

    def _read(self) -> dict[str, Any]:
        state = np.array([self._initial], _STATE)
        if self._placed:
            buffer, array, bindings = self._placed
            with guard:
                bindings.device.read(buffer, 0, raw(state), array.events)
        return {"scale": float(state["scale"][0]), "good_steps": int(state["good_steps"][0])}

    def _write(self, scale: float, good_steps: int) -> None:
        assert self._placed is not None
        buffer, array, bindings = self._placed
        scale = min(max(scale, self._settings["min_scale"]), self._settings["max_scale"])
        state = np.array([(scale, good_steps)], _STATE)
        bindings.device.write(buffer, 0, raw(state), array.events)


def checked_scaler(scaler: object) -> LossScaler | None:
    if not isinstance(scaler, LossScaler | None):
        raise TypeError(f"scaler must be a clopt.LossScaler or None, not {scaler!r}")
    return scaler
