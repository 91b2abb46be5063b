"""One tensor's state on the host: reading it, fitting it to a param, and writing it back.

An *entry* is that state as a checkpoint holds it: "step", and each array under its key.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clopt._devices.device import Device
from clopt._dtypes import FLOAT32, FLOAT64, INT16, DType
from clopt._ops import formats
from clopt._ops.convert import convert
from clopt._ops.formats import Format
from clopt._params.param import COUNTER, RESIDUAL, Param
from clopt._tensors.layout import Order

Entry: TypeAlias = dict[str, NDArray[Any]]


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
    """It is empty for a tensor that has never been stepped."""
    ((step, keys),) = held(device, [param])
    arrays = {key: _download(device, param, key) for key in keys}
    device.wait()
    return {"step": np.array(step, np.int64), **arrays} if step or keys else {}


def decoded(
    device: Device, entry: Entry, name: str, format: Format, order: Order, dtype: DType
) -> NDArray[Any]:
    """The numbers that a state stands for. `order` is the one that its blocks follow."""
    first, *rest = (entry[name + plane.suffix] for plane in format.planes)
    if rest:
        (flat,) = convert(device, [_flat(first, order), *rest], format, formats.plain(FLOAT32))
        first = _shaped(flat, first.shape, order)
    with np.errstate(over="ignore"):
        return first.astype(dtype, copy=False)


def fit(
    device: Device, param: Param, entry: Entry, stored: Mapping[str, tuple[Format, Order]]
) -> Entry:
    """These states of the entry in the param's own formats. What fits already keeps its bits."""
    fitted = {"step": entry["step"]} if "step" in entry else {}
    for name, (source, saved_order) in stored.items():
        state, shape = param.states[name], entry[name].shape
        target, order = state.format, param.weight.layout.order
        if source.planes == target.planes and (target.block == 1 or saved_order == order):
            planes = [entry[name + plane.suffix] for plane in source.planes]
        elif target.dtype in (FLOAT32, FLOAT64):
            planes = [decoded(device, entry, name, source, saved_order, target.dtype)]
        else:
            flat = _flat(decoded(device, entry, name, source, saved_order, FLOAT32), order)
            seed = param.random_stream << 40 | state.bit << 32
            planes = convert(device, [flat], formats.plain(FLOAT32), target, seed)
            planes[0] = _shaped(planes[0], shape, order)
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
