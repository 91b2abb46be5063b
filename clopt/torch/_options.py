"""Options as torch's optimizers keep them in their groups, and as the core takes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from clopt._params.groups import GLOBAL, Group, defaults_of, later_options, refuse_unknown
from clopt._rules.declare import Declaration

_PLAIN = {float, bool, int, str, type(None)}

Schedules = dict[int, Callable[[int], float]]  # by the index of the group


class Options:
    """Reads torch's groups for the core."""

    def __init__(self, declaration: Declaration, settings: Mapping[str, Any]) -> None:
        self._declaration, self._settings = declaration, settings
        self._names, self._later = tuple(defaults_of(declaration)), later_options(declaration)

    def of(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The group's options as plain values, unchecked."""
        refuse_settings(group, self._settings)
        group = {**self._later, **group}
        return {n: v if type(v := group[n]) in _PLAIN else plain(v, n) for n in self._names}

    def checked(self, group: Mapping[str, Any]) -> Group:
        """A scheduler may have left a negative rate. That counts as 0 here; a step refuses it."""
        options = self.of(group)
        if type(options["lr"]) is float:
            options["lr"] = max(options["lr"], 0.0)
        return Group.checked(self._declaration, options)


def refuse_settings(group: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Raise if a group has its own value for what holds for the whole optimizer."""
    # ZeroRedundancyOptimizer repeats the constructor's keywords in each group, and copies them.
    for name in GLOBAL.keys() & group.keys():
        if name != "scaler" and group[name] != settings[name]:
            refuse_unknown("a group", [name], {})


def schedules_in(groups: Sequence[dict[str, Any]], before: Schedules) -> Schedules:
    """The rates that are schedules. Raises if a torch scheduler has overwritten one of `before`."""
    for k, schedule in before.items():
        # Every scheduler leaves this key, even if it was given a wrapper of the optimizer.
        if k < len(groups) and not callable(groups[k]["lr"]) and "initial_lr" in groups[k]:
            groups[k]["lr"] = schedule
            raise _two_schedules(k)
    return {k: group["lr"] for k, group in enumerate(groups) if callable(group["lr"])}


def refuse_scheduler(groups: Sequence[dict[str, Any]], before: Schedules) -> None:
    """For a torch scheduler that is being made: if a rate is a schedule, undo it and raise."""
    if schedules := before | schedules_in(groups, {}):
        for k, schedule in schedules.items():
            groups[k].pop("initial_lr", None)  # A later scheduler would take it up.
            groups[k]["lr"] = schedule  # CyclicLR has overwritten it by now.
        raise _two_schedules(min(schedules))


def _two_schedules(group: int) -> TypeError:
    return TypeError(
        f"the lr of group {group} is a clopt schedule, which a torch scheduler would overwrite; "
        "use one or the other. To go over to the scheduler, first set optimizer.lr to a number"
    )


def native(value: Any) -> Any:
    """The value in Python's own types, for `torch.load`. Tensors and schedules stay as they are."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return float(value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return (list if type(value) is list else tuple)(map(native, value))
    return value


def kept(value: Any) -> Any:
    """The value to put in a group. A list or an array stays as it is: its user may edit it."""
    return value if isinstance(value, list | np.ndarray) else native(value)


def plain(value: Any, name: str = "lr") -> Any:
    """The value as it is now. Schedulers may keep one in a tensor or a list, and edit it there."""
    if isinstance(value, list | tuple):
        return tuple([each if type(each) in _PLAIN else plain(each, name) for each in value])
    if isinstance(value, np.ndarray):
        return plain(value.tolist(), name)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise ValueError(f"a tensor for {name} must have one element, not {value.numel()}")
    return value.item() if isinstance(value, torch.Tensor) else value
