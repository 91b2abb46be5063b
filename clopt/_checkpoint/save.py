"""An optimizer's state as torch lays it out, with what torch has no place for under "clopt"."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from clopt._params import state
from clopt._params.groups import FORMATS, STORAGE
from clopt._params.param import Param
from clopt._params.params import Params
from clopt._params.state import Entry


def state_dict(
    params: Params, groups: Sequence[Mapping[str, Any]], portable: bool
) -> dict[str, Any]:
    """A copy of all the state. `groups` are the dicts that the user sees, with any other keys."""
    about, state_entries = params.progress.header(), entries(params, portable)
    saved_groups: list[dict[str, Any]] = []
    for group, given in zip(params.groups, groups, strict=False):
        saved = {**group.options, **given} | {name: group.options[name] for name in STORAGE}
        saved = {name: value for name, value in saved.items() if not (portable and name in FORMATS)}
        saved_groups.append(saved | {"lr": saved_rate(saved["lr"], about["steps"]), "params": []})
    for param in params.all:
        saved_groups[param.group]["params"].append(param.index)
    about["weights"] = [_described(param, portable) for param in params.all]
    about["state_sets"] = state_sets(params, state_entries.values())
    return {"state": state_entries, "param_groups": saved_groups, "clopt": about}


def entries(params: Params, portable: bool) -> dict[int, Entry]:
    """By index, a copy of the state of each weight that has any."""
    found = {}
    with params.reading():
        # One tensor at a time, so that decoding never holds the whole state twice.
        for param in params.all:
            if entry := state.read(params.device, param):
                found[param.index] = (
                    _portable(params, param, entry) if portable else _guarded(entry)
                )
    return found


def codes_in(entry: Mapping[str, Any]) -> set[str]:
    """The keys of the arrays that mean nothing without their scales."""
    return {key for key in entry if f"{key}_scale" in entry}


def _guarded(entry: Entry) -> Entry:
    """Codes gain a last axis, or torch's optimizers would take them for moments."""
    return entry | {key: entry[key][..., None] for key in codes_in(entry)}


def guarded_decay(weight_decay: Any) -> tuple[Any, str]:
    """What makes torch's optimizers fail where codes cannot gain an axis. clopt unpacks it."""
    return weight_decay, "this state holds codes; give torch a state_dict(portable=True)"


def state_sets(params: Params, entries: Iterable[Mapping[str, Any]]) -> list[list[str]]:
    """Each combination of states that an entry has, so that a loader can tell a lost one."""
    declared = params.declaration.states.keys()
    return sorted(map(sorted, {frozenset(declared & entry.keys()) for entry in entries}))


def require_loadable(params: Params, edited: Iterable[Mapping[str, Any]]) -> None:
    """Raise if a checkpoint with these options for the groups would not load."""
    params.require_whole()
    for group, options in zip(params.groups, edited, strict=False):
        group.for_checkpoint(options)


def saved_rate(lr: Any, steps: int) -> Any:
    """A schedule is saved as its next rate. At the end of a run it may have none but its last."""
    if not callable(lr):
        return lr
    for step in (steps, steps - 1):
        with suppress(Exception):
            return float(lr(step))
    return 0.0


def step_dtype(step: int) -> str:
    """torch counts in float32, which stops at 2^24."""
    return "float32" if step <= 2**24 else "float64"


def _described(param: Param, portable: bool) -> dict[str, Any]:
    layout = param.weight.layout
    return {
        "name": param.name,
        "shape": list(layout.shape),
        "dtype": layout.dtype.name,
        "order": list(layout.order),
        "random_stream": param.random_stream,
        "formats": {} if portable else {name: s.format.name for name, s in param.states.items()},
    }


def _portable(params: Params, param: Param, entry: Entry) -> Entry:
    order, dtype = param.weight.layout.order, param.rule.arithmetic
    stored = {name: (each.format, order) for name, each in param.states.items() if name in entry}
    return {"step": np.array(entry["step"], step_dtype(int(entry["step"])))} | {
        name: state.decoded(params.device, param, entry, name, stored, dtype) for name in stored
    }
