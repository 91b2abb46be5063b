"""Loading a state dict, ours or torch's. All of it is checked before any of it is applied."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clopt._dtypes import BFLOAT16, FLOATS, INT8, INT16
from clopt._errors import CheckpointError
from clopt._launch import formats
from clopt._launch.layout import Order, layout_of
from clopt._optim import entries, snapshot
from clopt._optim.declare import Declaration
from clopt._optim.engine import Engine
from clopt._optim.entries import Entry, Value
from clopt._optim.groups import STORAGE
from clopt._optim.matching import match_groups, match_tensors, require_same_optimizer
from clopt._optim.members import RESIDUAL, Member, arrays_of
from clopt._optim.recipe import Kept, Structure, all_states, kept_as, rule_of, structure_of
from clopt._optim.roster import Roster


def load_state_dict(engine: Engine, saved: Mapping[str, Any]) -> None:
    roster = engine.roster
    engine.refresh()
    with well_formed():
        if not (isinstance(saved, Mapping) and {"state", "param_groups"} <= saved.keys()):
            raise CheckpointError('a state dict is a mapping with "state" and "param_groups"')
        about, groups = saved.get("clopt"), saved["param_groups"]
        if about is not None:
            snapshot.require_version(about["version"])
        require_same_optimizer(roster.declaration, about, groups)
        keys = match_tensors([member.name for member in roster.members], about, groups)
        if stray := saved["state"].keys() - set(keys):
            raise CheckpointError(f"there is state for tensor {stray.pop()!r}, which no group has")
        homes = [member.group for member in roster.members]
        options = {
            k: roster.groups[k].checked(_merged(roster.groups[k].options, group))
            for k, group in enumerate(match_groups(homes, len(roster.groups), keys, groups))
        }
        revised, fitted = [], []
        for member, key in zip(roster.revised(options), keys, strict=True):
            structure = structure_of(roster.declaration, options[member.group])
            weight = about["weights"][key] if about else None
            member, entry = accept(roster, member, structure, saved["state"].get(key) or {}, weight)
            revised.append(member)
            fitted.append(entry)
        # torch keeps no count of its own, but a tensor that was never left out has it.
        counted = {"steps": max((entry.step for entry in fitted), default=0), "scaler": None}
        progress = snapshot.checked_progress(about or snapshot.progress(engine) | counted)
    roster.allocate(revised)
    entries.write(roster.stream, revised, fitted)
    roster.commit(revised)
    for k, checked in options.items():
        roster.groups[k].adopt(checked)
    snapshot.restore_progress(engine, progress)


@contextmanager
def well_formed() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"the saved state lacks {error}") from error
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise CheckpointError(f"the saved state is not valid: {error}") from error


def _merged(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Saved hyperparameters replace the optimizer's. Its storage and its schedule stay."""
    kept = {*STORAGE, "lr"} if callable(own["lr"]) else STORAGE
    return {name: value if name in kept else saved.get(name, value) for name, value in own.items()}


def accept(
    roster: Roster,
    member: Member,
    structure: Structure,
    saved: Mapping[str, Any],
    weight: Mapping[str, Any] | None = None,
) -> tuple[Member, Entry]:
    """The member with room for this saved state, and the state in the member's formats.

    `weight` is what the checkpoint says of the weight that the state was saved for.
    """
    declaration, layout, label = roster.declaration, member.weight.layout, member.weight.label
    if weight and tuple(weight["shape"]) != layout.shape:
        raise CheckpointError(
            f"{label} has shape {layout.shape}, but was saved with shape {tuple(weight['shape'])}"
        )
    with well_formed():
        arrays = {key: as_array(value) for key, value in saved.items() if value is not None}
        step = _step(label, arrays.pop("step", None), bool(arrays), member)
        residual = arrays.pop(RESIDUAL, None)
        if residual is not None:
            if residual.dtype == BFLOAT16:  # Sharded, its bits go as a type that can be gathered.
                residual = residual.view(INT16)
            _require(label, RESIDUAL, residual, layout.shape, (INT8, INT16))
        if weight and weight["dtype"] != layout.dtype.name:
            residual = None  # It continues the digits of another type.
        states, values = dict(member.states), {}
        for name in [name for name in all_states(declaration) if name in arrays]:
            states[name] = kept_as(declaration, structure, name, layout.dtype)
            order = tuple(weight["order"]) if weight else None
            values[name] = _value(member, states[name], arrays, order, declaration)
        if arrays:
            raise CheckpointError(
                f"{label} has saved {min(arrays)!r}, unknown to {declaration.name}"
            )
        if (step or values) and (
            lacking := _always_kept(declaration, structure, member) - set(values)
        ):
            raise CheckpointError(f"the saved state of {label} lacks {min(lacking)!r}")
    if not structure.averages:
        values.pop("ema", None)
        states = {
            name: kept for name, kept in states.items() if name in member.states or name in values
        }
    stream = weight["random_stream"] if weight else member.stream
    member = replace(member, states=states, places=dict(member.places), stream=int(stream))
    return member, entries.fit(roster.stream, member, Entry(step, values, residual))


def as_array(value: Any) -> NDArray[Any]:
    """A NumPy array from one, a number, or a torch tensor, without importing torch."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return np.asarray(tensor.view(tensor.new_zeros(()).short().dtype).numpy().view(BFLOAT16))
    return np.asarray(tensor.numpy())


def _step(label: str, saved: NDArray[Any] | None, has_state: bool, member: Member) -> int:
    if saved is None:  # torch's SGD does not count.
        if has_state and "step" in member.recipe.rule.words:
            raise CheckpointError(f"the saved state of {label} lacks 'step'")
        return 0
    step = saved.item()
    if not (0 <= step < 2**63 and step == int(step)):
        raise CheckpointError(f"the saved step count of {label} is {step}")
    return int(step)


def _always_kept(declaration: Declaration, structure: Structure, member: Member) -> set[str]:
    """The states that no option turns off. The others may have come into use after the save."""
    bare = structure._replace(flags=tuple((n, False) for n, _ in structure.flags), averages=False)
    layout = member.weight.layout
    words = rule_of(declaration.template, bare, layout.dtype, len(layout.shape) >= 2).words
    return {kept.name for kept in member.recipe.states if kept.name in words}


def _value(
    member: Member,
    kept: Kept,
    arrays: dict[str, NDArray[Any]],
    order: Order | None,
    declaration: Declaration,
) -> Value:
    """Take a state's planes out of `arrays`. Their dtypes and names tell the format."""
    label, first = member.weight.label, arrays[kept.name]
    moment = all_states(declaration)[kept.name].moment
    stored = formats.plain(first.dtype if first.dtype in FLOATS else member.recipe.arithmetic)
    if moment and f"{kept.name}_scale" in arrays:
        stored = formats.MOMENTS["float16" if first.dtype.itemsize == 2 else "int8"][moment - 1]
    planes = []
    for wanted in arrays_of(kept._replace(format=stored), member.weight.layout):
        planes.append(arrays.pop(wanted.key))
        _require(label, wanted.key, planes[-1], wanted.shape, [wanted.dtype])
    if order is None or not first.shape:
        order = layout_of(first.shape, first.strides, first.dtype).order
    if sorted(order) != list(range(first.ndim)):
        raise CheckpointError(f"the saved order of {label}, {order}, is not one of its axes")
    return Value(stored, planes, order)


def _require(
    label: str, key: str, array: NDArray[Any], shape: tuple[int, ...], dtypes: Sequence[Any]
) -> None:
    if array.shape != shape:
        raise CheckpointError(f"{key} of {label} was saved with shape {array.shape}, not {shape}")
    if array.dtype not in dtypes:
        raise CheckpointError(f"{key} of {label} was saved as {array.dtype}, not {dtypes[0]}")
