"""Sorting out a constructor's arguments: clopt's, this adapter's, and those that torch's take."""

import inspect
from collections.abc import Sequence
from typing import Any

from clopt import _checks
from clopt._adapters import by_keyword
from clopt._optim.adapter import GLOBAL, defaults_of, later_options, refuse_unknown
from clopt._optim.optimizer import Optimizer
from clopt.torch import _sharding as sharding
from clopt.torch._options import kept, switches_of, torch_class

OWN_KEYWORDS = {
    "offload": False,
    "capturable": False,
    "process_group": None,
    "gradient_release": False,
}


def sorted_out(
    kind: type[Optimizer], positional: Sequence[Any], offload: bool, keywords: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of the whole optimizer, and the defaults of its groups."""
    name, declared = kind.__name__, kind.hyperparameters
    if "offload" in declared:
        raise TypeError(f"{name}: clopt.torch has 'offload' already; rename it")
    options = by_keyword(name, positional_names(kind) if positional else (), positional, keywords)
    switches = {key: options.pop(key, default) for key, default in switches_of(kind).items()}
    if switches.get("differentiable"):
        raise ValueError("differentiable=True is not supported: autograd cannot see a step")

    def take(key: str) -> Any:
        """A user's rule may have had the name first."""
        return OWN_KEYWORDS[key] if key in declared else options.pop(key, OWN_KEYWORDS[key])

    own = {
        "offload": _checks.flag("offload", offload),
        "capturable": bool(switches.get("capturable")),
        "process_group": sharding.ranks_of(take("process_group")),
        "gradient_release": _checks.flag("gradient_release", take("gradient_release")),
    }
    defaults = defaults_of(kind._declaration)
    refuse_unknown(name, options, defaults | GLOBAL)
    # torch's distributed checkpoints refuse a file that lacks any key of the live groups.
    for key in later_options(kind._declaration):
        del defaults[key]
    settings = {key: options.pop(key, default) for key, default in GLOBAL.items()}
    return settings | own, {key: kept(v) for key, v in (defaults | switches | options).items()}


def positional_names(kind: type[Optimizer]) -> list[str]:
    """What torch's optimizer of that name takes by position, after `params` and `lr`."""
    if (theirs := torch_class(kind)) is None:
        return []
    parameters = inspect.signature(theirs).parameters.values()
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD][2:]
