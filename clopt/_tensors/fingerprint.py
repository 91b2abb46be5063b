"""Noticing that an array has changed in place, for thousands of them at every step."""

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from clopt._devices.arrays import DeviceArray, locations

host_form = attrgetter("shape", "strides", "dtype", "flags.writeable", "flags.aligned")
host_address = attrgetter("ctypes.data")


class Fingerprint:
    """What a user can change in place: a NumPy array's form, and a device array's memory."""

    def __init__(self, arrays: Sequence[Any], addresses: bool) -> None:
        """`addresses` are slow to read. NumPy moves no array to which there is a weak reference."""
        self._addresses = addresses
        self._on_device = [isinstance(array, DeviceArray) for array in arrays]
        self._on_host = [isinstance(array, np.ndarray) for array in arrays]
        self._all_on_device = all(self._on_device)
        self._facts = self._of(arrays)

    def matches(self, arrays: Sequence[Any]) -> bool:
        """Whether the arrays, which must be the same objects as before, are unchanged."""
        return self._of(arrays) == self._facts

    def _of(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        if self._all_on_device:
            return locations(arrays)
        on_host = list(compress(arrays, self._on_host))
        on_device = locations(list(compress(arrays, self._on_device)))
        addresses = list(map(host_address, on_host)) if self._addresses else []
        return on_device, list(map(host_form, on_host)), addresses
