"""Small results that stay on the device until someone asks."""

from typing import Any

import numpy as np

from clopt._devices.device import Buffer, Device, Event, raw
from clopt._devices.driver import guard
from clopt._dtypes import DType

_BYTES = 64


class Result:
    """A small buffer that one run of a plan writes, and that no later run reuses while it lives."""

    def __init__(self, device: Device, dtype: DType) -> None:
        self._device, self.dtype = device, dtype
        self._value: Any = None
        self.written: Event = None
        try:
            self.buffer = device.spare_buffers.pop()
        except IndexError:
            self.buffer = device.empty(_BYTES)

    def is_ready(self) -> bool:
        return self._device.has_ended(self.written)

    def read(self) -> Any:
        if self._value is None:
            value = np.empty(1, self.dtype)
            with guard:
                self._device.read(self.buffer, 0, raw(value), [self.written])
            self._value = value[0]
        return self._value

    def __del__(self) -> None:
        if hasattr(self, "buffer"):
            self._device.spare_buffers.append(self.buffer)


class Latest:
    """Bytes that each replay of a graph writes again."""

    def __init__(self, device: Device, buffer: Buffer, dtype: DType) -> None:
        self._device, self.buffer, self._dtype = device, buffer, dtype

    def read(self) -> Any:
        value = np.empty(1, self._dtype)
        with guard:
            self._device.download(self.buffer, 0, raw(value))
            self._device.wait()
        return value[0]
