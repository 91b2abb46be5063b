"""Where a kernel finds an operand."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from clopt._devices.device import Buffer, Bytes, raw
from clopt._dtypes import UINT8
from clopt._tensors.layout import Dims, Layout, layout_of

# A buffer, or the index of a buffer or an address in the bindings that each call brings.
Memory: TypeAlias = Buffer | int


class View(NamedTuple):
    memory: tuple[Memory, ...] = ()  # several when the device's largest buffer is too small
    offset: int = 0  # bytes
    span: int = 0  # bytes in each of several buffers
    # The rest is for users' tensors.
    layout: Layout = layout_of((0,), (1,), UINT8)
    dims: Dims | None = None  # for elements that do not follow one another
    by_address: bool = False

    def at(self, byte: int) -> tuple[Memory, int]:
        if self.span:
            return self.memory[byte // self.span], byte % self.span
        return self.memory[0], self.offset + byte

    def parts(self, array: NDArray[Any]) -> Iterator[tuple[Buffer, int, Bytes]]:
        """Each buffer and offset, with the bytes of a C-contiguous array that belong there."""
        data = raw(array)
        span = self.span or max(data.size, 1)
        for start in range(0, data.size, span):
            yield *self.at(start), data[start : start + span]
