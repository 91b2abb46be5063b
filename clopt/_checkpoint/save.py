"""An optimizer's state as torch lays it out, with what torch has no place for under "clopt"."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from clopt._params import state
from clopt._params.groups import STORAGE
from clopt._params.param import Param
from clopt._params.params import Params
from clopt._params.state import Entry

VERSION = 1


def state_dict(params: Params, portable: bool) -> dict[str, Any]:
    with suppress(ValueError):  # Not all that a step would refuse should cost a checkpoint.
        params.refresh()
    require_loadable(params, params.live)
    about, entries = header(params), {}
    with params.reading():
        # One tensor at a time, so that decoding never holds the whole state twice.
        for index, param in enumerate(params.all):
            if entry := state.read(params.device, param):
                entries[index] = _portable(params, param, entry) if portable else entry
    groups, first = [], 0
    for group, live in zip(params.groups, params.live, strict=False):
        saved = group.options | live | {name: group.options[name] for name in STORAGE}
        saved = {name: value for name, value in saved.items() if not (portable and name in STORAGE)}
        saved["lr"] = saved_rate(saved["lr"], about["steps"])
        saved["params"] = list(range(first, first := first + len(group.arrays)))
        groups.append(saved | ({"param_names": list(group.names)} if group.names else {}))
    weights = [_described(param, portable) for param in params.all]
    return {"state": entries, "param_groups": groups, "clopt": about | {"weights": weights}}


def require_loadable(params: Params, edited: Iterable[Mapping[str, Any]]) -> None:
    params.require_whole()
    for group, options in zip(params.groups, edited, strict=False):
        group.checked_at_rest(options)


def header(params: Params) -> dict[str, Any]:
    return {"version": VERSION, "optimizer": params.declaration.name, **params.progress.saved()}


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
    return {"step": np.array(entry["step"], step_dtype(int(entry["step"])))} | {
        name: state.decoded(params.device, param, entry, name, (stored.format, order), dtype)
        for name, stored in param.states.items()
        if name in entry
    }
