"""Users' arrays, checked and described in one way, wherever they live."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from clopt._dtypes import FLOAT64, FLOATS, DType
from clopt._launch.layout import Layout, layout_of
from clopt._launch.stream import Stream, stream_of
from clopt._runtime.choice import default_queue

AnyArray: TypeAlias = Array | NDArray[Any]
Arrays: TypeAlias = AnyArray | Iterable[AnyArray | None] | Mapping[Any, AnyArray | None]


class Tensor(NamedTuple):
    label: str  # what errors call it
    array: Any
    layout: Layout
    buffer: cl.MemoryObjectHolder | None  # None on the host, and when empty
    start: int  # of the first element: bytes into the buffer, or the host address

    @property
    def on_host(self) -> bool:
        return isinstance(self.array, np.ndarray)


def is_array(value: object) -> bool:
    return isinstance(value, Array | np.ndarray | np.generic)


def describe(
    stream: Stream,
    label: str,
    array: object,
    *,
    writes: bool = False,
    dtypes: Collection[DType] = FLOATS,
) -> Tensor:
    """Refuses whatever a kernel on this stream could not safely read, or write."""
    if isinstance(array, np.generic) and not writes:  # Arithmetic on a 0-d array gives these.
        array = np.asarray(array)
    if not isinstance(array, Array | np.ndarray):
        raise TypeError(
            f"{label} is a {type(array).__name__}; pass a pyopencl.array.Array or a numpy.ndarray"
        )
    if array.dtype not in dtypes:
        names = ", ".join(dtype.name for dtype in dtypes)
        raise TypeError(f"{label} has dtype {array.dtype}; convert it to one of {names}")
    if not stream.profile.fp64 and array.dtype == FLOAT64:
        raise TypeError(
            f"{label} is float64, which {stream.queue.device.name} does not support; "
            "convert it to float32"
        )
    layout = layout_of(array.shape, array.strides, array.dtype)
    if writes and layout.repeats:
        raise ValueError(f"{label} has elements that overlap, so it cannot be written; pass a copy")
    if isinstance(array, Array):
        return _on_device(stream, label, array, layout, writes)
    if writes and not array.flags.writeable:
        raise ValueError(f"{label} is read-only; pass a writable copy")
    return Tensor(label, array, layout, None, array.__array_interface__["data"][0])


def _on_device(stream: Stream, label: str, array: Array, layout: Layout, writes: bool) -> Tensor:
    buffer, start = array.base_data, int(array.offset)
    if array.context != stream.context:
        raise ValueError(
            f"{label} is in another OpenCL context than the rest; create all arrays in one"
        )
    if layout.size == 0:
        return Tensor(label, array, layout, None, 0)
    if not isinstance(buffer, cl.MemoryObjectHolder):
        raise TypeError(
            f"{label} is in shared virtual memory (SVM), which clopt does not use; "
            "allocate it as a buffer, as clopt.to_device does"
        )
    if writes and buffer.flags & cl.mem_flags.READ_ONLY:
        raise ValueError(f"{label} is in a read-only buffer; allocate it as READ_WRITE")
    if start + layout.low < 0 or start + layout.high > buffer.size:
        raise ValueError(f"{label} reaches outside its buffer; check its offset and strides")
    # Sub-buffers that overlap are undefined, so kernels get the parent.
    if parent := buffer.associated_memobject:  # type: ignore[attr-defined]
        buffer, start = parent, start + buffer.offset
    itemsize = layout.dtype.itemsize
    if start % itemsize or any(stride % itemsize for stride in layout.strides):
        raise ValueError(f"{label} is not aligned to its {itemsize}-byte elements; pass a copy")
    return Tensor(label, array, layout, buffer, start)


def require_shape(tensor: Tensor, shape: tuple[int, ...], whose: str) -> None:
    if tensor.layout.shape != shape:
        raise ValueError(
            f"{tensor.label} has shape {tensor.layout.shape}, but must have shape {shape}, "
            f"to match {whose}"
        )


def flatten(tensors: Arrays) -> tuple[Sequence[Any] | None, list[Any]]:
    """The keys and the arrays of a mapping or an iterable. A lone array has no keys."""
    if isinstance(tensors, Mapping):
        return list(tensors), list(tensors.values())
    if is_array(tensors) or hasattr(tensors, "shape") or not isinstance(tensors, Iterable):
        return None, [tensors]
    arrays = list(tensors)
    return range(len(arrays)), arrays


def labels(name: str, keys: Sequence[Any] | None) -> list[str]:
    return [name] if keys is None else [f"{name}[{key!r}]" for key in keys]


def stream_for(arrays: Iterable[object], queue: cl.CommandQueue | None = None) -> Stream:
    """Device arrays bring their queue; otherwise `queue`, or else the default one."""
    if not isinstance(queue, cl.CommandQueue | None):
        raise TypeError(f"queue must be a pyopencl.CommandQueue, not {queue!r}")
    context = None
    for array in arrays:
        if isinstance(array, Array):
            if array.queue is None:
                context = array.context
                continue
            if queue is not None and queue.context != array.context:
                raise ValueError(
                    "queue is in another OpenCL context than the arrays; leave it out, "
                    "since device arrays bring their own"
                )
            return stream_of(array.queue)
    if queue is None:
        queue = default_queue()
        if context is not None and context != queue.context:
            raise ValueError("the device arrays have no queue; give them one with with_queue()")
    return stream_of(queue)
