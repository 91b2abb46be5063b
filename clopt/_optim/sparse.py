"""Checking gradients of only some rows, and binding their arrays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clopt._devices.device import Device
from clopt._dtypes import INDICES
from clopt._ops import rows
from clopt._ops.rows import Lookups, Sparse, Table
from clopt._optim.strays import require_in_range
from clopt._params.param import Param
from clopt._params.params import Params
from clopt._tensors.bindings import Bindings
from clopt._tensors.layout import Layout, c_layout, c_order, dims_of
from clopt._tensors.tensor import Addresses, Tensor, describe
from clopt._tensors.view import View


@dataclass(frozen=True, eq=False)
class Rows:
    """A gradient of some rows of a weight: `values[k]` is for the row `indices[k]`.

    `indices` is an int32 or int64 array of any shape, or a list. They may repeat, and their values
    are then summed. `values` has that shape, followed by the shape of one row.
    """

    indices: Any
    values: Any


class DenseGradientError(ValueError, RuntimeError):
    """torch's SparseAdam raises RuntimeError for this, so programs catch that."""


class WithRows(NamedTuple):
    """A step's gradients, if some are sparse."""

    # For each weight its dense gradient or None, and then each sparse one's values and indices.
    arrays: Sequence[Any] | Addresses
    sparse: Mapping[int, Lookups]  # by the weight's index


def label_of(param: Param) -> str:
    return param.weight.label.replace("params", "grads", 1)


def one_lookup(row: tuple[int, ...], dtype: Any) -> Layout:
    """The layout that stands for any number of lookups, so that they all share a plan."""
    return c_layout((1, *row), dtype)


def with_rows(params: Params, grads: Sequence[Any]) -> WithRows:
    """Take the `Rows` among the core's gradients apart, and check them."""
    arrays, sparse = [None if isinstance(grad, Rows) else grad for grad in grads], {}
    for param, grad in zip(params.all, grads, strict=True):
        if isinstance(grad, Rows):
            values, indices = _described(params.device, param, grad)
            count, row = indices.layout.size, param.weight.layout.shape[1:]
            if indices.on_host and count:
                bounds = indices.array.min(), indices.array.max()
                require_in_range(label_of(param), *bounds, param.weight.layout.shape[0])
            offsets = _offset(values), _offset(indices)
            sparse[param.index] = Lookups(count, row, indices.on_host, offsets)
            arrays += [_with_memory(params.device, each) for each in (values, indices)]
    return WithRows(arrays, sparse)


def _described(device: Device, param: Param, grad: Rows) -> tuple[Tensor, Tensor]:
    label, shape, given = label_of(param), param.weight.layout.shape, grad.indices
    if isinstance(given, Sequence):
        given = np.asarray(given, None if given else np.int64)
    indices = describe(device, f"{label}.indices", given, dtypes=INDICES)
    values = describe(device, f"{label}.values", grad.values)
    if not shape:
        raise ValueError(f"{label} is Rows, and its weight has no axes; pass a dense gradient")
    if values.layout.shape != (wanted := indices.layout.shape + shape[1:]):
        raise ValueError(
            f"{values.label} has shape {values.layout.shape}; for indices of shape "
            f"{indices.layout.shape} and a weight of shape {shape}, it must have {wanted}"
        )
    for each in (values, indices):
        if not each.on_host and dims_of(each.layout, c_order(each.layout.shape)):
            raise ValueError(f"{each.label} is not contiguous; pass a copy in C order")
    return values, indices


def _offset(tensor: Tensor) -> int:
    return 0 if tensor.buffer is None else tensor.start


def _with_memory(device: Device, tensor: Tensor) -> Any:
    """An empty array has no memory, which a launch needs all the same."""
    if tensor.layout.size:
        return tensor.array
    dtype = tensor.layout.dtype
    return np.zeros(1, dtype) if tensor.on_host else device.array(None, 1, dtype)


def table_of(params: Params, index: int, lookups: Lookups) -> Table:
    """Raises ValueError unless this weight can take a sparse gradient, with its present options."""
    param, name = params.all[index], params.declaration.name
    label, layout, rule = label_of(param), param.weight.layout, param.rule
    width, options = math.prod(lookups.row), params.groups[param.group].options
    if any(section.reductions for section in rule.sections):
        raise ValueError(
            f"{label} is sparse, and with these options {name} needs the whole tensor; pass a "
            "dense gradient, or give this weight to an optimizer that works element by element"
        )
    is_lazy = options["lazy"] or params.declaration.only_sparse
    if not (is_lazy or (params.declaration.rests(options) and options["ema_decay"] is None)):
        raise ValueError(
            f"{label} is sparse, and with these options {name} also changes rows that have no "
            "gradient; pass lazy=True to step only the rows that have one, or a dense gradient"
        )
    if layout.order != c_order(layout.shape):
        raise ValueError(f"{label} is sparse, so its weight must be contiguous, in C order")
    if width % (block := max((state.format.block for state in rule.states), default=1)):
        below = width - width % block
        raise ValueError(
            f"{label} is sparse, so with state_dtype={options['state_dtype']!r} its rows must "
            f"have a multiple of {block} elements, such as {max(below, block)} or "
            f"{max(below, block) + block}, and not {width}; pad them, or give this weight a "
            "group with state_dtype='bfloat16' or None"
        )
    count = math.prod(layout.shape[: len(layout.shape) - len(lookups.row)])
    if count > rows.MOST_ROWS or lookups.length > rows.MOST_LOOKUPS:
        raise ValueError(
            f"{label} is sparse, so it can have at most {rows.MOST_LOOKUPS} indices, for a weight "
            f"of at most {rows.MOST_ROWS} rows; split it"
        )
    return Table(index, count, width, rule.arithmetic)


def require_dense_allowed(params: Params, label: str) -> None:
    if params.declaration.only_sparse:
        raise DenseGradientError(
            f"{label} is dense, and {params.declaration.name} takes only sparse gradients; create "
            "its layer with sparse=True, or use Adam with lazy=True, which takes both kinds"
        )


def bind(
    bindings: Bindings, params: Params, grads: WithRows, arrays: Sequence[Any], zeroes: bool
) -> None:
    """Add each sparse gradient's values and indices, which are these arrays."""
    each = iter(arrays)
    for index, lookups in grads.sparse.items():
        label = label_of(params.all[index])
        values = describe(bindings.device, f"{label}.values", next(each), writes=zeroes)
        indices = describe(bindings.device, f"{label}.indices", next(each), dtypes=INDICES)
        params.occupied.refuse([values] if zeroes else [], "pass a copy of the gradient")
        for tensor, row in ((values, lookups.row), (indices, ())):
            view = bindings.add(
                tensor, c_order(tensor.layout.shape), writes=zeroes and tensor is values
            )
            if view.span:
                raise ValueError(f"{tensor.label} does not fit in one buffer; pass fewer rows")
            bindings.views[-1] = view._replace(
                offset=0, layout=one_lookup(row, tensor.layout.dtype)
            )


def in_plan(tables: Sequence[Table], views: Sequence[View]) -> dict[int, Sparse]:
    """By their weights' indices, the sparse gradients that `bind` gave these views."""
    return {
        table.weight: Sparse(table, views[2 * slot], views[2 * slot + 1], slot, len(tables))
        for slot, table in enumerate(tables)
    }
