"""Sorting a constructor's arguments into settings of the whole optimizer and options of groups."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from clopt import _checks
from clopt._adapters import by_keyword
from clopt._optim.optimizer import Optimizer
from clopt._optim.signature import Keywords
from clopt._optim.template import is_built_in
from clopt._params.groups import GLOBAL, defaults_of, later_options, refuse_unknown
from clopt.torch._options import kept
from clopt.torch._sharding.groups import checked_group

# They choose among torch's implementations. Programs pass them, and read them from the groups.
SWITCHES = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}

# The keywords that only clopt.torch has, each with its type and default.
OWN_KEYWORDS: Keywords = {
    "offload": (bool, False),
    "process_group": (Any, None),
    "gradient_release": (bool, False),
    **{name: (bool | None if v is None else bool, v) for name, v in SWITCHES.items()},
}


def split_arguments(
    kind: type[Optimizer], positional: Sequence[Any], keywords: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of the whole optimizer, and the defaults of its groups."""
    options = by_keyword(kind.__name__, positional_names(kind), positional, keywords)
    own = {name: options.pop(name, default) for name, (_, default) in OWN_KEYWORDS.items()}
    if own["differentiable"]:
        raise ValueError("differentiable=True is not supported: autograd cannot see a step")
    defaults = defaults_of(kind._declaration)
    refuse_unknown(kind.__name__, options, defaults | GLOBAL)
    settings = {name: options.pop(name, default) for name, default in GLOBAL.items()} | {
        "offload": _checks.flag("offload", own["offload"]),
        "capturable": bool(own["capturable"]),
        "process_group": checked_group(own["process_group"]),
        "gradient_release": _checks.flag("gradient_release", own["gradient_release"]),
    }
    # torch's distributed checkpoints refuse a file that lacks any key of the live groups.
    for name in later_options(kind._declaration):
        del defaults[name]
    defaults |= {name: own[name] for name in SWITCHES} | options
    return settings, {name: kept(value) for name, value in defaults.items()}


def torch_class(kind: type[Optimizer]) -> type[torch.optim.Optimizer] | None:
    """torch's optimizer of the same name as this built-in one."""
    return getattr(torch.optim, kind._declaration.name, None) if is_built_in(kind) else None


def positional_names(kind: type[Optimizer]) -> list[str]:
    """What torch's optimizer of that name takes by position, after `params` and `lr`."""
    if (theirs := torch_class(kind)) is None:
        return []
    parameters = inspect.signature(theirs).parameters.values()
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD][2:]
