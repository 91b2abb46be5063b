"""Small results that stay on the device until someone asks."""

from typing import Any

import numpy as np
import pyopencl as cl

from clopt._dtypes import DType
from clopt._launch.stream import Stream
from clopt._runtime.driver import guard


class Cell:
    """A few bytes that one call writes, and that no later call touches."""

    def __init__(self, stream: Stream, dtype: DType) -> None:
        self._stream, self._dtype = stream, dtype
        self._value: Any = None
        self.written: cl.Event | None = None
        self.buffer = stream.cell()

    def read(self) -> Any:
        if self._value is None:
            value = np.empty(1, self._dtype)
            waits = [self.written] if self.written else None
            with guard:
                cl.enqueue_copy(self._stream.side, value, self.buffer, wait_for=waits)
                self._stream.check()
            self._value = value[0]
        return self._value

    def __del__(self) -> None:
        if hasattr(self, "buffer"):
            self._stream.free_cells.append(self.buffer)


class Scalar:
    """A number on the device. `float()` waits for it."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    def __float__(self) -> float:
        return float(self._cell.read())

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return repr(float(self))
