"""The options of an optimizer and of its groups: their defaults, and the checks on them."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from clopt import _checks
from clopt._errors import warn
from clopt._ops import formats
from clopt._rules.declare import Declaration, LaterHyper
from clopt._rules.tensor_rule import Structure, structure_of

# What every optimizer's groups have beside its own hyperparameters, with the defaults.
FORMATS = {"master_bits": 32, "stochastic_rounding": False, "state_dtype": None}
STORAGE = {**FORMATS, "ema_decay": None}
COMMON = {"maximize": False, "lazy": False, **STORAGE}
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
    if group.get("lazy"):  # A run may go over to sparse gradients when it resumes.
        kept.add("lazy")
    return kept


def loaded_options(current: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a group's current options that a checkpoint replaces, with their saved values."""
    return {name: saved[name] for name in current.keys() & saved.keys() - kept_on_load(current)}


def later_options(declaration: Declaration) -> dict[str, Any]:
    """The options that checkpoints of earlier releases lack, with their defaults."""
    hyperparameters = declaration.hyperparameters.items()
    own = {name: hyper.default for name, hyper in hyperparameters if isinstance(hyper, LaterHyper)}
    return own | {"lazy": COMMON["lazy"]}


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


class Group(NamedTuple):
    """A group's options, checked. The dict that users see and edit is not kept here."""

    declaration: Declaration
    options: dict[str, Any]
    structure: Structure

    @classmethod
    def checked(cls, declaration: Declaration, given: Mapping[str, Any]) -> "Group":
        """Raises ValueError or TypeError for an option that a step could not take."""
        options = {n: checked_option(declaration, n, given[n]) for n in defaults_of(declaration)}
        if options["stochastic_rounding"] and options["master_bits"] != 16:
            raise ValueError(
                "stochastic_rounding takes the place of a residual, and master_bits="
                f"{options['master_bits']} keeps one; pass master_bits=16 with it"
            )
        at_first = options | {"lr": rate_at(declaration, options["lr"], 0)}
        declaration.check(at_first)
        return cls(declaration, options, structure_of(declaration, at_first))

    def for_checkpoint(self, given: Mapping[str, Any]) -> "Group":
        """The group with these options, but with its own rate in the place of a negative one.

        A finished scheduler can leave such a rate. The run must still save; a step refuses it.
        """
        finished = not callable(given["lr"]) and _checks.number("lr", given["lr"]) <= 0
        lr = self.options["lr"] if finished else given["lr"]
        return Group.checked(self.declaration, {**given, "lr": lr})


def warn_of_unused_bits(groups: Iterable[Group], itemsizes: Iterable[int]) -> None:
    """`itemsizes` are those of all the weights."""
    if min(itemsizes) > 2 and any(group.options["master_bits"] != 32 for group in groups):
        warn(
            "master_bits and stochastic_rounding are for 16-bit weights, and there are none; "
            "convert the weights to bfloat16 or float16, or leave these options out",
        )


def rate_at(declaration: Declaration, lr: Any, steps: int) -> float:
    if callable(lr):
        label = f"lr from the schedule at step {steps}"
        lr = declaration.hyperparameters["lr"]._checked(label, lr(steps))
    return float(lr)
