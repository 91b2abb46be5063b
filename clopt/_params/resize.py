"""The state of a weight whose rows have been kept, dropped, reordered or added to."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clopt._devices.device import Device
from clopt._ops import formats
from clopt._params import state
from clopt._params.param import RESIDUAL, Param
from clopt._params.state import Entry
from clopt._rules.axes import shape_per
from clopt._rules.tensor_rule import StoredState
from clopt._tensors.layout import Layout, c_order


def kept_rows(label: str, keep: Any, old: Layout, new: Layout) -> NDArray[np.intp]:
    """`keep` as indices into the old rows. Raises ValueError if it or the weights do not fit."""
    if not (old.shape and new.shape) or (old.shape[1:], old.dtype) != (new.shape[1:], new.dtype):
        raise ValueError(
            f"{label} is {old.dtype} of shape {old.shape}, and its new weight is {new.dtype} of "
            f"shape {new.shape}; only the length of the first axis may differ"
        )
    length = old.shape[0]
    rows = np.arange(length) if keep is None else np.asarray(keep)
    if rows.dtype == bool and rows.shape == (length,):
        rows = np.flatnonzero(rows)
    # Unsigned numbers are refused, since torch takes uint8 for a mask.
    elif rows.ndim != 1 or (rows.size and rows.dtype.kind != "i"):
        raise ValueError(
            f"keep is {rows.dtype} of shape {rows.shape}; pass signed indices of the rows of "
            f"{label}, or a mask of {length} booleans"
        )
    if rows.size and not 0 <= rows.min() <= rows.max() < length:
        raise ValueError(f"keep must have indices from 0 to {length - 1}, the rows of {label}")
    if rows.size > new.shape[0]:
        raise ValueError(
            f"{rows.size} rows of {label} are to be kept, and its new weight has {new.shape[0]}; "
            "say in `keep` which rows it has"
        )
    return rows.astype(np.intp)


def resized_entry(
    device: Device,
    old: Param,
    new: Param,
    rows: NDArray[np.intp],
    initial: Callable[[StoredState], Any],
) -> Entry:
    """The state for `new`, whose first rows are these of `old`. The rest get `initial` values."""
    if not (entry := state.read(device, old)):
        return entry
    before, after = old.weight.layout, new.weight.layout
    stored = {name: (s.format, before.order) for name, s in old.states.items() if name in entry}
    values: Entry = {"step": entry["step"]}
    for name in stored:
        own = old.states[name]
        values[name] = state.decoded(device, old, entry, name, stored, old.rule.arithmetic)
        has_rows = own.per in ("element", "row") or (own.per != "tensor" and len(after.shape) > 2)
        if has_rows:
            shape = shape_per(own.per, after.shape)
            values[name] = _with_rows(values[name], rows, shape, initial(own))
    if RESIDUAL in entry:
        values[RESIDUAL] = _with_rows(entry[RESIDUAL], rows, after.shape, 0)
    wide = formats.plain(old.rule.arithmetic), after.order
    fitted = state.fit(device, new, values, dict.fromkeys(stored, wide))
    # Encoding has rounded blocks again. Where they are still the same blocks, they keep their bits.
    width = math.prod(after.shape[1:])
    in_c_order = before.order == after.order == c_order(after.shape)
    for name, (format, _) in stored.items():
        if format.block > 1 and in_c_order and width and width % format.block == 0:
            for plane in format.planes:
                key, each = name + plane.suffix, width // plane.per
                fitted[key].reshape(-1, each)[: rows.size] = entry[key].reshape(-1, each)[rows]
    return fitted


def _with_rows(
    old: NDArray[Any], rows: NDArray[np.intp], shape: tuple[int, ...], rest: Any
) -> NDArray[Any]:
    new = np.empty(shape, old.dtype)
    new[: rows.size], new[rows.size :] = old[rows], rest
    return new
