"""Parameter groups: reading what users pass, and following their edits."""

import difflib
import inspect
import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from clopt import _checks
from clopt._ops import formats
from clopt._rules.declare import Declaration, LaterHyper
from clopt._rules.tensor_rule import Structure, structure_of
from clopt._tensors.tensor import dotted

# What every optimizer's groups have beside its own hyperparameters, with the defaults.
FORMATS = {"master_bits": 32, "stochastic_rounding": False, "state_dtype": None}
STORAGE = {**FORMATS, "ema_decay": None}
COMMON = {"maximize": False, **STORAGE}
# What holds for a whole optimizer.
GLOBAL = {
    "max_grad_norm": None,
    "scaler": None,
    "skip_nonfinite": None,
    "seed": 0,
    "missing_grad": "skip",
    "queue": None,
}


def defaults_of(declaration: Declaration) -> dict[str, Any]:
    return {name: hyper.default for name, hyper in declaration.hyperparameters.items()} | COMMON


def kept_on_load(group: Mapping[str, Any]) -> set[str]:
    """The options of a live group that a checkpoint does not replace."""
    kept = {*FORMATS}
    if callable(group["lr"]):
        kept.add("lr")
    if group["ema_decay"] is not None:  # Without one, it takes the saved one, to go on averaging.
        kept.add("ema_decay")
    return kept


def later_options(declaration: Declaration) -> dict[str, Any]:
    """Those that old checkpoints lack, with their defaults."""
    hyperparameters = declaration.hyperparameters.items()
    return {name: hyper.default for name, hyper in hyperparameters if isinstance(hyper, LaterHyper)}


def refuse_unknown(owner: str, given: Iterable[str], known: Mapping[str, object]) -> None:
    for name in given:
        if name in known:
            continue
        if name in GLOBAL:
            raise ValueError(f"{name} holds for the whole optimizer; pass it to the constructor")
        close = difflib.get_close_matches(str(name), known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
        raise TypeError(f"{owner} has no option {name!r}; {hint}")


def checked_option(declaration: Declaration, name: str, value: Any) -> Any:
    if value is inspect.Parameter.empty:
        raise TypeError(f"{declaration.name} needs a value for {name}")
    if name == "lr" and callable(value):
        return value
    if name in declaration.hyperparameters:
        return declaration.hyperparameters[name]._checked(name, value)
    if name == "master_bits":
        return int(_checks.choice(name, value, (32, 24, 16)))
    if name == "state_dtype":
        if isinstance(value, type | np.dtype):
            value = np.dtype(value).name
        return _checks.choice(name, value, (None, *formats.MOMENTS))
    if name == "ema_decay":
        return None if value is None else _checks.number(name, value, "[0, 1]")
    return _checks.flag(name, value)


def checked_options(declaration: Declaration, given: Mapping[str, Any]) -> dict[str, Any]:
    options = {
        name: checked_option(declaration, name, given[name]) for name in defaults_of(declaration)
    }
    if options["stochastic_rounding"] and options["master_bits"] != 16:
        raise ValueError(
            "stochastic_rounding takes the place of a residual, and master_bits="
            f"{options['master_bits']} keeps one; pass master_bits=16 with it"
        )
    return options


def split_params(params: Any, what: str = "params") -> list[Any]:
    """The members of an iterable of tensors or of groups. A lone tensor would yield its rows."""
    if hasattr(params, "shape") or isinstance(params, str) or not isinstance(params, Iterable):
        raise TypeError(f"{what} must be a list or a mapping of tensors; put a lone one in a list")
    if isinstance(params, set | frozenset):
        raise TypeError(f"{what} is a set, whose order changes from run to run; pass a list")
    return list(params)


def as_groups(params: Any) -> list[Mapping[str, Any]]:
    if isinstance(params, Mapping):
        return [{"params": params}] if params else []
    members = split_params(params)
    if members and all(isinstance(member, Mapping) for member in members):
        return members
    return [{"params": members}] if members else []


class Group:
    """`options` is the last valid content of the live dict that users see, edit or replace."""

    def __init__(
        self, declaration: Declaration, given: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        if not isinstance(given, Mapping) or "params" not in given:
            raise TypeError('a group is a dict with its tensors under "params"')
        overrides = {name: value for name, value in given.items() if name != "params"}
        refuse_unknown(f"a group of {declaration.name}", overrides, defaults)
        self._declaration = declaration
        self.names, self.arrays = named_tensors(given["params"])
        self.live: dict[str, Any] = {"params": list(self.arrays)}
        if self.names:
            self.live["param_names"] = list(self.names)
        self.adopt(self.live, *self.checked({**defaults, **overrides}))

    def checked(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], Structure]:
        options = checked_options(self._declaration, given)
        at_first = options | {"lr": rate_at(self._declaration, options["lr"], 0)}
        self._declaration.check(at_first)
        return options, structure_of(self._declaration, at_first)

    def checked_at_rest(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], Structure]:
        """For checkpoints. A scheduler may end a run on a rate that no step would take."""
        options = self.options | dict(given)
        spent = not callable(options["lr"]) and _checks.number("lr", options["lr"]) <= 0
        return self.checked(options | ({"lr": self.options["lr"]} if spent else {}))

    def adopt(self, live: dict[str, Any], options: dict[str, Any], structure: Structure) -> None:
        self.options, self.structure = options, structure
        live.update(options)
        self._seen = dict(live)  # Last, so that an edit is found again after Ctrl-C.

    def require_same_params(self, live: dict[str, Any]) -> None:
        params = live.get("params", ())
        if len(params) != len(self.arrays) or not all(map(operator.is_, params, self.arrays)):
            raise ValueError('a group\'s "params" cannot be edited; use add_param_group')

    def edits(self, live: dict[str, Any]) -> tuple[dict[str, Any], Structure] | None:
        """The checked options and their structure, if the user has changed any."""
        # Comparing another list would compare its arrays.
        self._seen["params"] = live.get("params")
        with suppress(ValueError):  # An array has no truth value, and is an edit.
            if live == self._seen:
                return None
        refuse_unknown("a group", live.keys() & GLOBAL.keys(), self.options)
        return self.checked(self.options | live)


def rate_at(declaration: Declaration, lr: Any, steps: int) -> float:
    if callable(lr):
        label = f"lr from the schedule at step {steps}"
        lr = declaration.hyperparameters["lr"]._checked(label, lr(steps))
    return float(lr)


def named_tensors(params: Any) -> tuple[list[str], list[Any]]:
    if isinstance(params, Mapping):
        members = list(dotted(params).items())
    else:
        members = [params] if hasattr(params, "shape") else split_params(params)
    if not (members and all(isinstance(member, tuple) and len(member) == 2 for member in members)):
        return [], members
    for name, _ in members:
        if not isinstance(name, str):
            raise TypeError(f"the names of tensors must be strings, and {name!r} is not")
    return [name for name, _ in members], [array for _, array in members]
