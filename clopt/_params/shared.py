"""State per optimizer: a few numbers on the device, which checkpoints keep in their header."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clopt._devices.device import Buffer, Device, raw
from clopt._dtypes import FLOAT64, DType
from clopt._params.param import COUNTER
from clopt._rules.declare import Declaration
from clopt._tensors.view import View


class _Memory(NamedTuple):
    """A tensor's `Counter`, and then each number."""

    buffer: Buffer
    dtype: DType


class SharedState:
    def __init__(self, device: Device, declaration: Declaration) -> None:
        self._device, self.names = device, declaration.shared_states
        self._bits = [list(declaration.all_states).index(name) for name in self.names]
        self._memory: _Memory | None = None

    def views(self, dtype: DType, steps: Callable[[], int]) -> dict[str, View]:
        """Where kernels of this arithmetic find each number, and "counter"."""
        if not (memory := self._memory) or memory.dtype != dtype:
            self._write(memory := self._allocated(dtype), self.read(), steps())
            self._memory = memory
        offsets = {n: COUNTER.itemsize + k * dtype.itemsize for k, n in enumerate(self.names)}
        return {name: View((memory.buffer,), at) for name, at in (offsets | {"counter": 0}).items()}

    def read(self) -> dict[str, float]:
        """The numbers that have been given a value. It waits for the device."""
        if not (self._memory and self.names):
            return {}
        record = np.zeros(1, self._layout(self._memory.dtype))
        self._device.download(self._memory.buffer, 0, raw(record))
        self._device.wait()
        return self._decoded(record)

    def snapshot(self) -> Callable[[], dict[str, float]]:
        """Copy the numbers on the device, without waiting. The result reads that copy."""
        if not self._memory:
            return dict
        layout = self._layout(self._memory.dtype)
        copy = self._device.array(self._memory.buffer, layout.itemsize, np.uint8).copy()
        return lambda: self._decoded(copy.get().view(layout))

    def _decoded(self, record: NDArray[Any]) -> dict[str, float]:
        held, values = int(record["counter"]["held"][0]), record["values"][0].tolist()
        each = zip(self.names, self._bits, values, strict=True)
        return {name: value for name, bit, value in each if held >> bit & 1}

    def write(self, values: Mapping[str, float], steps: int) -> None:
        if values and not self._memory:
            self._memory = self._allocated(FLOAT64)  # until kernels ask for theirs
        if self._memory:
            self._write(self._memory, values, steps)

    def _layout(self, dtype: DType) -> DType:
        return np.dtype([("counter", COUNTER), ("values", dtype, (len(self.names),))])

    def _allocated(self, dtype: DType) -> _Memory:
        return _Memory(self._device.zeros(self._layout(dtype).itemsize), dtype)

    def _write(self, memory: _Memory, values: Mapping[str, float], steps: int) -> None:
        held = sum(
            1 << bit for name, bit in zip(self.names, self._bits, strict=True) if name in values
        )
        numbers = [values.get(name, 0) for name in self.names]
        with np.errstate(over="ignore"):
            record = np.array([((steps, held, held), numbers)], self._layout(memory.dtype))
        self._device.upload(memory.buffer, 0, raw(record))
