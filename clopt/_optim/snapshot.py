"""An optimizer's state as torch lays it out, with what torch has no place for under "clopt"."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from clopt import _checks
from clopt._errors import CheckpointError
from clopt._optim import entries
from clopt._optim.engine import Engine
from clopt._optim.entries import Entry
from clopt._optim.groups import STORAGE
from clopt._optim.members import RESIDUAL, Member

VERSION = 1


def require_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise CheckpointError(f"the format version, {version!r}, is not one that clopt writes")
    if version > VERSION:
        raise CheckpointError(
            f"the format version is {version}, newer than this clopt reads ({VERSION}); upgrade it"
        )


def state_dict(engine: Engine, portable: bool) -> dict[str, Any]:
    engine.refresh()
    roster, steps = engine.roster, engine.steps
    state = {}
    # One tensor at a time, so that decoding never holds the whole state twice.
    for index, member in enumerate(roster.members):
        (entry,) = entries.read(roster.stream, [member])
        if entry.step or entry.values:
            state[index] = _portable(engine, member, entry) if portable else _exact(entry)
    groups, first = [], 0
    for group in roster.groups:
        saved = {k: v for k, v in group.live.items() if not (portable and k in STORAGE)}
        if group.names:
            saved["param_names"] = list(group.names)
        indices = list(range(first, first := first + len(group.arrays)))
        groups.append(saved | {"lr": group.rate(steps), "params": indices})
    about = {
        "version": VERSION,
        "optimizer": roster.declaration.name,
        "weights": [_about(member, portable) for member in roster.members],
    }
    return {"state": state, "param_groups": groups, "clopt": about | progress(engine)}


def progress(engine: Engine) -> dict[str, Any]:
    """The state that belongs to no tensor."""
    scaler = engine.judge.scaler
    return {
        "steps": engine.steps,
        "seed": engine.seed,
        "scaler": scaler and scaler._read(),
        "training": engine.training,
    }


def checked_progress(saved: Mapping[str, Any]) -> dict[str, Any]:
    scaler = saved["scaler"] and {
        "scale": _checks.number("scale", saved["scaler"]["scale"], "(0, 3.4e38]"),
        "good_steps": _checks.integer("good_steps", saved["scaler"]["good_steps"], 0, 2**31 - 1),
    }
    return {
        "steps": _checks.integer("steps", saved["steps"]),
        "seed": _checks.integer("seed", saved["seed"], -(2**63), 2**64 - 1),
        "scaler": scaler,
        "training": _checks.flag("training", saved["training"]),
    }


def restore_progress(engine: Engine, checked: Mapping[str, Any]) -> None:
    engine.steps, engine.training = checked["steps"], checked["training"]
    if engine.seed != checked["seed"]:
        engine.seed = checked["seed"]
        engine.roster.commit(engine.roster.members)  # Plans hold the seed.
    if engine.judge.scaler and checked["scaler"]:
        engine.judge.scaler._write(**checked["scaler"])


def _about(member: Member, portable: bool) -> dict[str, Any]:
    layout = member.weight.layout
    kept = {} if portable else member.states
    return {
        "name": member.name,
        "shape": list(layout.shape),
        "dtype": layout.dtype.name,
        "order": list(layout.order),
        "random_stream": member.stream,
        "formats": {name: state.format.dtype.name for name, state in kept.items()},
    }


def _exact(entry: Entry) -> dict[str, Any]:
    arrays = {"step": np.array(entry.step, np.int64)}
    for name, value in entry.values.items():
        for plane, array in zip(value.format.planes, value.planes, strict=True):
            arrays[name + plane.suffix] = array
    return arrays if entry.residual is None else arrays | {RESIDUAL: entry.residual}


def _portable(engine: Engine, member: Member, entry: Entry) -> dict[str, Any]:
    # torch counts in float32, which stops at 2^24.
    arrays = {"step": np.array(entry.step, np.float32 if entry.step <= 2**24 else np.float64)}
    for name, value in entry.values.items():
        arrays[name] = entries.decoded(engine.roster.stream, value, member.recipe.arithmetic)
    return arrays
