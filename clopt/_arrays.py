"""Making device arrays that are packed as aligned views of few buffers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from clopt._devices.arrays import AddressedArray, DeviceArray, device_for
from clopt._devices.device import Device, raw
from clopt._devices.driver import guard
from clopt._devices.opencl import Queue
from clopt._tensors import arena
from clopt._tensors.layout import Order, c_order, dense_strides, layout_of
from clopt._tensors.tensor import Arrays, flatten, is_array, labels, viewed


def to_device(tensors: Arrays, queue: Queue | None = None) -> Any:
    """Copy a tensor, a sequence or a mapping to the device, and return the same structure.

    The copies are views of as few buffers as the device allows, which is what steps fastest.
    Arrays in Fortran order keep it; the rest are in C order. None stays None.
    """
    keys, arrays = _checked(tensors)
    with guard:
        device = device_for(arrays if queue is None else (), queue)
        copies = _allocate(device, arrays, [_host_order(array) for array in arrays], None)
        for array, copy in zip(arrays, copies, strict=True):
            if copy is not None and copy.size:
                values = _on_host(array).transpose(_host_order(array))
                data = raw(np.ascontiguousarray(values))
                device.write(copy.base_data, copy.offset, data)
    return _like(tensors, keys, copies)


def zeros_like(tensors: Arrays, dtype: DTypeLike | None = None) -> Any:
    """Device arrays of zeros with the structure, shapes and layouts of `tensors`.

    They are packed as `to_device` packs, on the tensors' queue or else the default one.
    """
    keys, arrays = _checked(tensors)
    with guard:
        return _like(tensors, keys, zeros_on(device_for(arrays), arrays, dtype))


def zeros_on(device: Device, arrays: Sequence[Any], dtype: DTypeLike | None) -> list[Any]:
    orders = [
        layout_of(a.shape, a.strides, a.dtype).order
        if isinstance(a, DeviceArray | AddressedArray)
        else _host_order(a)
        for a in arrays
    ]
    return _allocate(device, arrays, orders, dtype)


def _checked(tensors: Arrays) -> tuple[Sequence[Any] | None, list[Any]]:
    keys, arrays = flatten(tensors)
    arrays = list(map(viewed, names := labels("tensors", keys), arrays))
    for label, array in zip(names, arrays, strict=True):
        if array is None:
            continue
        if not is_array(array):
            raise TypeError(f"{label} is a {type(array).__name__}; convert it with numpy.asarray")
        if array.dtype.kind in "OSU" or not array.dtype.isnative:
            raise TypeError(f"{label} has dtype {array.dtype}; convert it to native numbers")
    return keys, arrays


def _like(tensors: Arrays, keys: Sequence[Any] | None, arrays: list[Any]) -> Any:
    if keys is None:
        return arrays[0]
    if isinstance(tensors, Mapping):
        return _nested_as(tensors, iter(arrays))
    return tuple(arrays) if isinstance(tensors, tuple) else arrays


def _nested_as(mapping: Mapping[Any, Any], arrays: Iterator[Any]) -> dict[Any, Any]:
    return {
        key: _nested_as(value, arrays) if isinstance(value, Mapping) else next(arrays)
        for key, value in mapping.items()
    }


def _host_order(array: Any) -> Order:
    """C or Fortran order: pyopencl can read back no other."""
    if array is None:
        return ()
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    return c_order(array.shape)[:: -1 if fortran else 1]


def _allocate(
    device: Device, arrays: Sequence[Any], orders: Sequence[Order], dtype: DTypeLike | None
) -> list[Any]:
    dtypes = [np.dtype(getattr(a, "dtype", None) if dtype is None else dtype) for a in arrays]
    sizes = [0 if a is None else a.size * d.itemsize for a, d in zip(arrays, dtypes, strict=True)]
    views = arena.pack(sizes, device.zeros, device.profile.max_buffer)
    return [
        None
        if array is None
        else device.array(
            view.memory[0] if view.memory else None,
            array.shape,
            its_dtype,
            view.offset,
            dense_strides(array.shape, order, its_dtype.itemsize),
        )
        for array, its_dtype, order, view in zip(arrays, dtypes, orders, views, strict=True)
    ]


def _on_host(array: Any) -> NDArray[Any]:
    if not isinstance(array, DeviceArray):
        return np.asarray(array)
    layout = layout_of(array.shape, array.strides, array.dtype)
    span = np.empty(layout.high - layout.low, np.uint8)
    device = device_for([array])
    device.follow(array.events)
    device.download(array.base_data, array.offset + layout.low, span)
    device.wait()
    return np.ndarray(array.shape, array.dtype, span, -layout.low, array.strides)
