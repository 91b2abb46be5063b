"""The one loader, for files and for all state dicts. It checks everything, and then commits."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clopt import _checks
from clopt._change import Action
from clopt._checkpoint import arrays, shards
from clopt._checkpoint.matching import Checkpoint, Saved, checking, field
from clopt._dtypes import BFLOAT16, INT8, INT16, INT64
from clopt._errors import CheckpointError, ShapeError
from clopt._ops import formats
from clopt._params import state
from clopt._params.groups import checked_option, loaded_options
from clopt._params.param import LAYOUT, RESIDUAL, Param, arrays_of
from clopt._params.params import Params
from clopt._params.state import Entry
from clopt._rules.declare import Declaration
from clopt._rules.parse import words_of
from clopt._rules.tensor_rule import Structure, possible_states, stored_state
from clopt._tensors.layout import Order, layout_of

_SAME_OPTIONS = "load it into an optimizer that has the options with which it was saved"


def load(
    params: Params,
    saved: Checkpoint,
    options: Sequence[Saved] = (),
    extra_actions: Iterable[Action] = (),
    reallocate: Callable[[], Iterable[tuple[int, str]]] = tuple,
) -> None:
    """Replace the optimizer's state by the saved one, or raise CheckpointError and change nothing.

    `options` are each group's current ones, and are needed if the checkpoint has groups.
    `extra_actions` become part of the same change. `reallocate` is called once all is checked.
    It gives the index and key of each array that needs new memory, as someone views the old.
    """
    params.require_own_weights()
    groups = list(params.groups)
    for k, its_saved in enumerate(saved.groups):
        with checking():
            groups[k] = groups[k].for_checkpoint(
                {**options[k], **loaded_options(options[k], its_saved)}
            )
    actions: list[Action] = [partial(setattr, params, "groups", groups)]
    revised, entries = {}, {}
    for index, as_saved in saved.entries.items():
        entry = shards.by_blocks(params, params.all[index], as_saved)
        structure = groups[params.all[index].group].structure
        param = params.revised(params.all[index], params.all[index].weight, structure)
        weight = None if param.frozen else saved.weights.get(index)
        revised[index], entries[index] = _accept(params, param, structure, entry, weight)
        if entries[index]:
            _require_complete(params, revised[index], structure, entries[index], saved)
        if saved.groups and entries[index] and options[param.group]["ema_decay"] is None:
            _require_average(param, entries[index], saved)
        if saved.distributed:
            _require_uncast(params, param, structure, entry, saved.groups[param.group])
    if progress := saved.progress:
        most = max((int(entry.get("step", 0)) for entry in entries.values()), default=0)
        steps = progress["steps"] + int(max(most - progress["most_steps"], 0))
        actions += [
            partial(params.progress.restore, {**progress, "steps": steps}),
            params.forget_failure,
        ]
    for index, key in reallocate():
        revised[index].arrays.pop(key, None)
    params.replace(revised, entries, [*actions, *extra_actions])


def keys_of(declaration: Declaration) -> set[str]:
    """Every key under which this optimizer's states may have been saved."""
    return {
        name + plane.suffix
        for name, declared in declaration.tensor_states.items()
        for format in formats.for_saved_state(declared.moment)
        for plane in format.planes
    }


def _accept(
    params: Params, param: Param, structure: Structure, saved: Saved, weight: Saved | None
) -> tuple[Param, Entry]:
    """Check one saved entry. Returns the param with room for it, and the entry in its formats."""
    declaration, layout, label = params.declaration, param.weight.layout, param.weight.label
    entry = {
        key: arrays.read(label, key, value) for key, value in saved.items() if value is not None
    }
    random_stream = param.random_stream
    if weight:
        _require_shape(param, field(weight, "shape", Sequence))
        with checking():
            random_stream = _checks.integer(
                "random_stream", field(weight, "random_stream"), 0, 2**23 - 1
            )
    if entry:
        entry["step"] = _step(param, entry.get("step"))
    known = {"step", RESIDUAL, LAYOUT}
    if RESIDUAL in entry:
        # Sharded, its bits go as a type that can be gathered.
        if entry[RESIDUAL].dtype == BFLOAT16:
            entry[RESIDUAL] = entry[RESIDUAL].view(INT16)
        arrays.require(label, entry, RESIDUAL, layout.shape, (INT8, INT16))
        if weight and field(weight, "dtype") != layout.dtype.name:
            del entry[RESIDUAL]  # It continues the digits of another type.
    states, stored = dict(param.states), {}
    for name, declared in declaration.tensor_states.items():
        if name not in entry:
            continue
        own = stored_state(declaration, structure, name, layout.dtype)
        format = arrays.format_of(label, name, declared.moment, entry)
        wanted = dict(arrays_of(own._replace(format=format), layout))
        if format.block > 1 and entry[name].shape == (*wanted[name].shape, 1):
            entry[name] = entry[name][..., 0]  # That axis keeps codes from torch's optimizers.
        order = _packed_order(param, entry) if format.packed else None
        for key, array in wanted.items():
            arrays.require(label, entry, key, array.shape, [array.dtype])
            known.add(key)
        order = _order(label, entry[name], weight) if order is None else order
        states[name], stored[name] = own, (format, order)
    if unknown := entry.keys() - known:
        raise CheckpointError(f"{label} has saved {unknown.pop()!r}, unknown to {declaration.name}")
    param = replace(param, states=states, random_stream=random_stream)
    return param, state.fit(params.device, param, entry, stored)


def _require_complete(
    params: Params, param: Param, structure: Structure, entry: Entry, saved: Checkpoint
) -> None:
    """Refuse an entry that lacks a state, which would silently restart from its initial value.

    It may lack for a good reason: an option that needs it was set after the weight's last step.
    """
    declaration, layout = params.declaration, param.weight.layout
    held = entry.keys() & declaration.states.keys()
    lacking = {state.name for state in param.rule.states} - held - {"ema"}
    if not (lacking and (held or entry["step"])):
        return
    sets = saved.progress and saved.progress["state_sets"]
    for states in sets or possible_states(declaration, structure, layout):
        if states <= held:
            return
    raise CheckpointError(
        f"the saved state of {param.weight.label} lacks {min(lacking)!r}; to start this weight "
        "afresh, leave out its whole entry" + f", or {_SAME_OPTIONS}" * saved.distributed
    )


def _require_average(param: Param, entry: Entry, saved: Checkpoint) -> None:
    """Refuse a saved average that an optimizer without `ema_decay` could not carry on."""
    group = saved.groups[param.group]
    left_in_the_file = saved.distributed and group.get("ema_decay") is not None
    if ("ema_decay" not in group) if "ema" in entry else left_in_the_file:
        raise CheckpointError(
            f"{param.weight.label} was saved with an average, which this load would lose; pass "
            "ema_decay to the optimizer"
        )


def _require_uncast(
    params: Params, param: Param, structure: Structure, entry: Saved, group: Saved
) -> None:
    """Refuse state that a distributed checkpoint has cast into the dtypes of another format."""
    declaration, label = params.declaration, param.weight.label
    with checking():
        state_dtype = checked_option(declaration, "state_dtype", group.get("state_dtype"))
    as_saved = structure._replace(state_dtype=state_dtype)
    cast = []
    for name in entry.keys() & declaration.tensor_states.keys():
        format = stored_state(declaration, as_saved, name, param.weight.layout.dtype).format
        if format.block > 1:
            # Codes that have since gained bits keep their meaning.
            dtypes = {each.name for each in (format.dtype, format.planes[0].cast_from) if each}
            fits = f"{name}_scale" in entry and _dtype_name(entry[name]) in dtypes
        else:
            fits = f"{name}_scale" not in entry
        cast += [] if fits else ["state_dtype"]
    if RESIDUAL in entry and group.get("master_bits") in (24, 32):
        fits = (_dtype_name(entry[RESIDUAL]) == "int8") == (group["master_bits"] == 24)
        cast += [] if fits else ["master_bits"]
    if cast:
        raise CheckpointError(
            f"{label} was saved with {cast[0]}={group.get(cast[0])!r}, and a distributed "
            f"checkpoint cannot convert that; {_SAME_OPTIONS}, and edit them afterwards"
        )


def _dtype_name(array: Any) -> str:
    return str(getattr(array, "dtype", "")).removeprefix("torch.")


def _step(param: Param, saved: NDArray[Any] | None) -> NDArray[Any]:
    label = param.weight.label
    if saved is None and "step" in words_of(param.rule.sections):
        raise CheckpointError(f"the saved state of {label} lacks 'step'")
    step = 0 if saved is None else saved.item() if saved.size == 1 else saved  # SGD does not count.
    if not (isinstance(step, int | float) and 0 <= step < 2**63 and step == int(step)):
        raise CheckpointError(f"the saved step count of {label} is {step}")
    return np.array(step, np.int64)


def _order(label: str, first: NDArray[Any], weight: Saved | None) -> Order:
    """The order in which blocks were counted. A state dict without a header has it in strides."""
    if not (weight and first.shape):
        return layout_of(first.shape, first.strides, first.dtype).order
    return _checked_order(label, field(weight, "order", Sequence), first.ndim)


def _packed_order(param: Param, entry: Entry) -> Order:
    label, shape = param.weight.label, param.weight.layout.shape
    if LAYOUT not in entry:
        raise CheckpointError(f"the saved state of {label} lacks {LAYOUT!r}")
    arrays.require(label, entry, LAYOUT, (2, len(shape)), [INT64])
    saved_shape, order = entry[LAYOUT].tolist()
    _require_shape(param, saved_shape)
    return _checked_order(label, order, len(shape))


def _checked_order(label: str, order: Sequence[Any], rank: int) -> Order:
    if not all(type(axis) is int for axis in order) or sorted(order) != list(range(rank)):
        raise CheckpointError(f"the saved order of {label}, {tuple(order)}, is not one of its axes")
    return tuple(order)


def _require_shape(param: Param, saved: Sequence[Any]) -> None:
    if tuple(saved) != (shape := param.weight.layout.shape):
        label = param.weight.label
        raise ShapeError(
            f"{label} has shape {shape}, but was saved with shape {tuple(saved)}; load with "
            "weights of the saved shapes, and then call resize for any that must change",
            label,
        )
