"""One tensor's state on the host: reading it, fitting it to a param, and writing it back.

An *entry* is that state as a checkpoint holds it: "step", and each array under its key.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clopt._devices.device import Device
from clopt._dtypes import FLOAT32, FLOAT64, INT16, DType
from clopt._errors import CheckpointError
from clopt._ops import formats
from clopt._ops.convert import convert
from clopt._ops.formats import Format
from clopt._params.param import COUNTER, LAYOUT, RESIDUAL, Param
from clopt._tensors.layout import Layout, Order

Entry: TypeAlias = dict[str, NDArray[Any]]
# For each state of an entry: its format, and the order in which its blocks were counted.
Stored: TypeAlias = Mapping[str, tuple[Format, Order]]


def _flat(array: NDArray[Any], order: Order) -> NDArray[Any]:
    return array.transpose(order).ravel()


def _shaped(flat: NDArray[Any], shape: tuple[int, ...], order: Order) -> NDArray[Any]:
    return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _download(device: Device, param: Param, key: str) -> NDArray[Any]:
    array, view = param.arrays[key]
    flat = np.empty(array.nbytes // array.dtype.itemsize, array.dtype)
    for part in view.parts(flat):
        device.download(*part)
    return _shaped(flat, array.shape, array.order)


def held(device: Device, params: Sequence[Param]) -> list[tuple[int, list[str]]]:
    """For each param, its step count and the keys of the arrays that hold a value."""
    counters = [_download(device, param, "counter") for param in params]
    device.wait()
    found = []
    for param, counter in zip(params, counters, strict=True):
        step, mask, _ = counter.item()
        states = [state for state in param.states.values() if mask >> state.bit & 1]
        keys = [state.name + plane.suffix for state in states for plane in state.format.planes]
        found.append((step, keys + [RESIDUAL] * bool(step and RESIDUAL in param.arrays)))
    return found


def read(device: Device, param: Param) -> Entry:
    """Copy a param's state to the host. The entry is empty if it has never been stepped."""
    ((step, keys),) = held(device, [param])
    arrays = {key: _download(device, param, key) for key in keys}
    arrays |= {LAYOUT: saved_layout(param.weight.layout)} if param.is_packed(keys) else {}
    device.wait()
    return {"step": np.array(step, np.int64), **arrays} if step or keys else {}


def saved_layout(layout: Layout) -> NDArray[np.int64]:
    return np.array([layout.shape, layout.order], np.int64)


def decoded(
    device: Device, param: Param, entry: Entry, name: str, stored: Stored, dtype: DType
) -> NDArray[Any]:
    """The numbers that a state stands for."""
    (format, order), layout = stored[name], param.weight.layout
    first, *rest = (entry[name + plane.suffix] for plane in format.planes)
    if rest:
        planes = [first if format.packed else _flat(first, order), *rest]
        divisor = _divisor(device, param, entry, name, stored, order) if format.ratio else None
        (flat,) = convert(
            device, layout.size, planes, format, formats.plain(FLOAT32), divisor=divisor
        )
        first = _shaped(flat, layout.shape, order)
    with np.errstate(over="ignore"):
        return first.astype(dtype, copy=False)


def _divisor(
    device: Device, param: Param, entry: Entry, name: str, stored: Stored, order: Order
) -> NDArray[Any]:
    """The second moment that belongs to a state that is stored as a ratio."""
    if not (divisor := param.states[name].divisor) or divisor not in stored:
        lacking = repr(divisor) if divisor else "the second moment"
        raise CheckpointError(
            f"the state of {param.weight.label} lacks {lacking}, which {name} needs in int4"
        )
    return _flat(decoded(device, param, entry, divisor, stored, FLOAT32), order)


def fit(device: Device, param: Param, entry: Entry, stored: Stored) -> Entry:
    """These states of the entry in the param's own formats. What fits already keeps its bits."""
    fitted = {"step": entry["step"]} if "step" in entry else {}
    for name, (source, saved_order) in stored.items():
        state, layout = param.states[name], param.weight.layout
        target, order = state.format, layout.order
        unblocked = target.block == 1 and source.planes == target.planes
        if unblocked or (source, saved_order) == (target, order):
            planes = [entry[name + plane.suffix] for plane in source.planes]
        elif target.dtype in (FLOAT32, FLOAT64):
            planes = [decoded(device, param, entry, name, stored, target.dtype)]
        else:
            flat = _flat(decoded(device, param, entry, name, stored, FLOAT32), order)
            divisor = _divisor(device, param, entry, name, stored, order) if target.ratio else None
            seed, wide = param.random_stream << 40 | state.bit << 32, formats.plain(FLOAT32)
            planes = convert(device, flat.size, [flat], wide, target, seed, divisor)
            planes[0] = planes[0] if target.packed else _shaped(planes[0], layout.shape, order)
        fitted |= {name + p.suffix: array for p, array in zip(target.planes, planes, strict=True)}
    if RESIDUAL in entry and len(planes_of_weight := param.rule.weight.planes) > 1:
        fitted[RESIDUAL] = _residual_as(entry[RESIDUAL], planes_of_weight[1].dtype)
    return fitted


def _residual_as(residual: NDArray[Any], dtype: DType) -> NDArray[Any]:
    if residual.dtype == dtype:
        return residual
    return np.asarray(residual.astype(INT16) << 8 if dtype == INT16 else residual >> 8, dtype)


def write(device: Device, param: Param, fitted: Entry) -> None:
    mask = sum(1 << state.bit for name, state in param.states.items() if name in fitted)
    arrays = fitted | {"counter": np.array((fitted.get("step", 0), mask, mask), COUNTER)}
    for key, (array, view) in param.arrays.items():
        if key == RESIDUAL and key not in arrays:
            arrays[key] = np.zeros(array.shape, array.dtype)
        for part in view.parts(_flat(arrays[key], array.order)) if key in arrays else ():
            device.upload(*part)
    device.wait()  # The copies in another order would otherwise pile up.
