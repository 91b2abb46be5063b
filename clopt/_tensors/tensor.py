"""Users' arrays, checked and described in one way, wherever they live."""

from array import ArrayType
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clopt import _checks
from clopt._devices.arrays import AddressedArray, DeviceArray, locate, reaches
from clopt._devices.device import Buffer, Device
from clopt._dtypes import FLOAT64, FLOATS, DType
from clopt._tensors.layout import Layout, layout_of


class Viewable(Protocol):
    def __array__(self) -> Any: ...


AnyArray: TypeAlias = DeviceArray | NDArray[Any]
Readable: TypeAlias = AnyArray | Viewable
Arrays: TypeAlias = Readable | Iterable[Readable | None] | Mapping[Any, Any]


class Tensor(NamedTuple):
    label: str  # what errors call it
    array: Any
    layout: Layout
    buffer: Buffer | None  # None for what has an address, and when empty
    start: int  # of the first element: bytes into the buffer, or the address
    viewed: bool = False  # The array was made here, of something else that the user passed.

    @property
    def on_host(self) -> bool:
        return isinstance(self.array, np.ndarray)

    def same_elements(self, other: "Tensor") -> bool:
        here, there = self.layout, other.layout
        return (self.buffer, self.start) == (other.buffer, other.start) and (
            (here.shape, here.strides, here.dtype) == (there.shape, there.strides, there.dtype)
        )


class Addresses(NamedTuple):
    """Many arrays in memory that the device reaches by address, with no object for each.

    Whoever makes this must ensure that the addresses are valid, aligned to an element,
    and clear of what is written.
    """

    layouts: tuple[Layout | None, ...]  # None for an absent array
    addresses: "ArrayType[int]"  # of those that are present

    @classmethod
    def of(cls, device: Device, arrays: Sequence[Any]) -> "Addresses | None":
        """An adapter's arrays, which are all of one kind. None if they cannot go by address."""
        if isinstance(arrays[0], AddressedArray):
            addresses = [each.address for each in arrays]
        elif device.profile.uses_host_memory and all(map(_is_aligned_on_host, arrays)):
            addresses = [each.ctypes.data for each in arrays]
        else:
            return None
        layouts = tuple([layout_of(each.shape, each.strides, each.dtype) for each in arrays])
        return cls(layouts, ArrayType("Q", addresses))

    def arrays(self, device: Device) -> list[AddressedArray | None]:
        rest = iter(self.addresses)
        return [
            AddressedArray(device, next(rest), each.shape, each.strides, each.dtype)
            if each
            else None
            for each in self.layouts
        ]


def _is_aligned_on_host(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.flags.aligned


def is_array(value: object) -> bool:
    return isinstance(value, DeviceArray | AddressedArray | np.ndarray | np.generic)


def viewed(label: str, value: Any) -> Any:
    """Another library's host array, or a NumPy scalar, as a NumPy array. All else as it is."""
    if isinstance(value, DeviceArray | AddressedArray | np.ndarray) or not (
        hasattr(value, "__array__")
        or hasattr(value, "__array_interface__")
        or isinstance(value, memoryview | ArrayType)
    ):
        return value
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{label} is a {type(value).__name__} that NumPy cannot view: {error}"
        ) from None


def describe(
    device: Device,
    label: str,
    array: object,
    *,
    writes: bool = False,
    dtypes: Collection[DType] = FLOATS,
) -> Tensor:
    """Describe an array. Raises TypeError or ValueError if a kernel could not safely use it."""
    given, array = array, array if writes else viewed(label, array)
    if not isinstance(array, DeviceArray | AddressedArray | np.ndarray):
        raise TypeError(f"{label} is a {type(array).__name__}; {_remedy(type(array))}")
    if array.dtype not in dtypes:
        names = ", ".join(dtype.name for dtype in dtypes)
        raise TypeError(f"{label} has dtype {array.dtype}; convert it to one of {names}")
    if not device.profile.fp64 and array.dtype == FLOAT64:
        raise TypeError(
            f"{label} is float64, which {device.name} does not support; convert it to float32"
        )
    layout = layout_of(array.shape, array.strides, array.dtype)
    if writes and layout.repeats:
        raise ValueError(f"{label} has elements that overlap, so it cannot be written; pass a copy")
    if isinstance(array, np.ndarray):
        if writes and not array.flags.writeable:
            raise ValueError(f"{label} is read-only; pass a writable copy")
        return Tensor(label, array, layout, None, array.ctypes.data, array is not given)
    if not reaches(device, array):
        raise ValueError(
            f"{label} is in another OpenCL context than the rest; create all arrays in one"
        )
    if isinstance(array, AddressedArray):
        buffer, start = None, array.address
    elif layout.size:
        buffer, start = locate(label, array, layout.low, layout.high, writes)
    else:
        return Tensor(label, array, layout, None, 0)
    itemsize = layout.dtype.itemsize
    if start % itemsize or any(stride % itemsize for stride in layout.strides):
        raise ValueError(f"{label} is not aligned to its {itemsize}-byte elements; pass a copy")
    return Tensor(label, array, layout, buffer, start)


def _remedy(kind: type) -> str:
    """What to do with an object of this class, which is no array."""
    if (package := kind.__module__.partition(".")[0]) in ("torch", "tinygrad"):
        return f"use clopt.{package} for such tensors, as in clopt.{package}.AdamW"
    if (package, kind.__name__) == ("clopt", "Rows"):
        return "only an optimizer's step takes a sparse gradient. It can clip one, by max_grad_norm"
    sparse = ", or for a sparse gradient clopt.Rows(indices, values)" if kind is tuple else ""
    return f"pass a pyopencl.array.Array or a numpy.ndarray{sparse}"


def require_shape(tensor: Tensor, shape: tuple[int, ...], whose: str) -> None:
    _checks.shape(tensor.label, tensor.layout.shape, shape, whose)


def dotted(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Flatten a nested mapping: {"a": {"b": x}} becomes {"a.b": x}."""
    if not any(issubclass(kind, Mapping) for kind in set(map(type, mapping.values()))):
        return mapping
    flat: dict[Any, Any] = {}
    for key, value in mapping.items():
        inner = dotted(value) if isinstance(value, Mapping) else None
        own = {key: value} if inner is None else {f"{key}.{k}": v for k, v in inner.items()}
        if twice := flat.keys() & own.keys():
            raise ValueError(f"two tensors are named {twice.pop()!r}; rename one")
        flat |= own
    return flat


def flatten(tensors: Arrays) -> tuple[Sequence[Any] | None, list[Any]]:
    """The keys and the arrays of a mapping or an iterable. A lone array has no keys."""
    if isinstance(tensors, Mapping):
        flat = dotted(tensors)
        return list(flat), list(flat.values())
    if is_array(tensors) or hasattr(tensors, "shape") or not isinstance(tensors, Iterable):
        return None, [tensors]
    arrays = list(tensors)
    return range(len(arrays)), arrays


def labels(name: str, keys: Sequence[Any] | None) -> list[str]:
    return [name] if keys is None else [f"{name}[{key!r}]" for key in keys]
