"""Copying a NumPy array that kernels cannot use where it is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from clopt._devices.device import Device
from clopt._tensors import arena
from clopt._tensors.view import View


class Staging:
    """Kernels work on `view`, or if the device uses host memory, on `packed`."""

    def __init__(self, device: Device, array: NDArray[Any], contiguous: bool, span: int) -> None:
        self._device, self._array = device, array
        self.packed = array if contiguous else np.empty(array.shape, array.dtype)
        self.view, self.reads, self.writes = View(), False, False
        self._parts = []
        if not device.profile.uses_host_memory:
            limit = device.profile.max_buffer
            (self.view,) = arena.pack([array.nbytes], device.empty, limit, span=span)
            self._parts = list(self.view.parts(self.packed))

    def send(self) -> None:
        if self.reads and self.packed is not self._array:
            self.packed[...] = self._array
        for part in self._parts if self.reads else ():
            self._device.upload(*part)

    def fetch(self) -> None:
        for part in self._parts if self.writes else ():
            self._device.download(*part)

    def unpack(self) -> None:
        """Call once the device has finished the fetch."""
        if self.writes and self.packed is not self._array:
            self._array[...] = self.packed
