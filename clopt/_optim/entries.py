"""One tensor's state on the host: reading it, fitting it to another storage, writing it back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clopt._dtypes import FLOAT32, FLOAT64, INT8, INT16, DType
from clopt._launch import formats
from clopt._launch.convert import convert
from clopt._launch.formats import Format
from clopt._launch.layout import Order
from clopt._launch.place import download, upload
from clopt._launch.stream import Stream
from clopt._optim.members import COUNTER, RESIDUAL, Member, Stored


class Value(NamedTuple):
    """A state. Its first plane has the state's shape; blocks follow `order`."""

    format: Format
    planes: Sequence[NDArray[Any]]
    order: Order


class Entry(NamedTuple):
    step: int
    values: dict[str, Value]  # only the states that hold one
    residual: NDArray[Any] | None = None


def _packed(stored: Stored) -> NDArray[Any]:
    return np.empty([stored.shape[axis] for axis in stored.order], stored.dtype)


def _unpacked(packed: NDArray[Any], shape: tuple[int, ...], order: Order) -> NDArray[Any]:
    return packed.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _flat(array: NDArray[Any], order: Order) -> NDArray[Any]:
    return array.transpose(order).ravel()


def counters(stream: Stream, members: Sequence[Member]) -> NDArray[Any]:
    found = np.zeros(len(members), COUNTER)
    download(stream, ((m.place("counter"), found[k : k + 1]) for k, m in enumerate(members)))
    return found


def read(stream: Stream, members: Sequence[Member], only: str | None = None) -> list[Entry]:
    copies = []

    def fetch(member: Member, key: str) -> NDArray[Any]:
        stored, place = member.places[key]
        copies.append((place, packed := _packed(stored)))
        return _unpacked(packed, stored.shape, stored.order)

    found = []
    for member, counter in zip(members, counters(stream, members), strict=True):
        values = {
            name: Value(
                kept.format,
                [fetch(member, name + plane.suffix) for plane in kept.format.planes],
                member.places[name][0].order,
            )
            for name, kept in member.states.items()
            if counter["held"] >> kept.bit & 1 and only in (None, name)
        }
        has_residual = RESIDUAL in member.places and counter["step"] and only is None
        residual = fetch(member, RESIDUAL) if has_residual else None
        found.append(Entry(int(counter["step"]), values, residual))
    download(stream, copies)
    return found


def decoded(stream: Stream, value: Value, dtype: DType) -> NDArray[Any]:
    """The numbers that a value stands for, in its shape."""
    first, *scales = value.planes
    if not scales:
        with np.errstate(over="ignore"):
            return first.astype(dtype, copy=False)
    planes = [_flat(first, value.order), *scales]
    (flat,) = convert(stream, planes, value.format, formats.plain(FLOAT32))
    return _unpacked(flat, first.shape, value.order).astype(dtype, copy=False)


def fit(stream: Stream, member: Member, entry: Entry) -> Entry:
    """The entry in the member's own formats and layout. What fits already keeps its bits."""
    values = {}
    for name, value in entry.values.items():
        kept = member.states[name]
        target, shape = kept.format, value.planes[0].shape
        order = member.weight.layout.order if shape else ()
        if value.format.planes == target.planes and (target.block == 1 or value.order == order):
            planes = list(value.planes)
        elif target.dtype in (FLOAT32, FLOAT64):
            planes = [decoded(stream, value, target.dtype)]
        else:
            flat = _flat(decoded(stream, value, FLOAT32), order)
            seed = member.stream << 40 | kept.bit << 32
            planes = convert(stream, [flat], formats.plain(FLOAT32), target, seed)
            planes[0] = _unpacked(planes[0], shape, order)
        values[name] = Value(target, planes, order)
    return Entry(entry.step, values, _fit_residual(entry.residual, member.recipe.weight))


def _fit_residual(residual: NDArray[Any] | None, weight: Format) -> NDArray[Any] | None:
    if residual is None or len(weight.planes) == 1:
        return None
    if residual.dtype == weight.planes[1].dtype:
        return residual
    if residual.dtype == INT8:
        return np.asarray(residual.astype(INT16) << 8)
    return np.asarray(residual >> 8, INT8)


def write(stream: Stream, members: Sequence[Member], fitted: Sequence[Entry]) -> None:
    for member, entry in zip(members, fitted, strict=True):
        held = sum(1 << member.states[name].bit for name in entry.values)
        arrays = {"counter": np.array((entry.step, held, held), COUNTER)}
        for name, value in entry.values.items():
            for plane, array in zip(value.format.planes, value.planes, strict=True):
                arrays[name + plane.suffix] = array
        if RESIDUAL in member.places:
            stored = member.places[RESIDUAL][0]
            residual = entry.residual
            arrays[RESIDUAL] = (
                np.zeros(stored.shape, stored.dtype) if residual is None else residual
            )
        pairs = ((member.places[key], array) for key, array in arrays.items())
        upload(stream, [(place, _flat(array, stored.order)) for (stored, place), array in pairs])
