"""The arguments of tinygrad's own optimizers, in clopt's words."""

import inspect
from collections.abc import Sequence
from typing import Any

from tinygrad.nn import optim

from clopt._adapters import by_keyword
from clopt._optim.optimizer import Optimizer
from clopt._optim.template import is_built_in

# The only values of these that clopt's LARS has.
_LARS = {"ns_steps": 0, "ns_coefficients": None, "nesterov": False, "classic": True, "pre_wd": True}


def translated(
    kind: type[Optimizer], values: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The device asked for, and the options. `values` came by position, after `lr`."""
    name, built_in = kind.__name__, is_built_in(kind)
    theirs = getattr(optim, name, None) if built_in else None
    names = list(inspect.signature(theirs).parameters)[2:] if theirs else []
    options = by_keyword(name, names, values, keywords)

    def give(own: str, value: Any) -> None:
        if own in options:
            raise TypeError(f"{name} got two values for {own!r}")
        options[own] = value

    foreign = {"fused", "device", *names} - kind.hyperparameters.keys() if built_in else set()
    given = {key: options.pop(key) for key in foreign if key in options}
    if given.keys() & {"b1", "b2"}:
        first, second = kind.hyperparameters["betas"].default
        give("betas", (given.get("b1", first), given.get("b2", second)))
    if "adam" in given:
        give("trust_ratio", not given["adam"])
    if "tcoef" in given:
        give(*(("trust_coefficient", given["tcoef"]) if given["tcoef"] else ("trust_ratio", False)))
    if name == "SGD" and "classic" in given:
        give("lr_in_momentum", given["classic"])
    for key, only in _LARS.items() if name == "LARS" else ():
        if given.get(key, only) != only:
            raise ValueError(f"clopt's LARS has no {key}={given[key]!r}; leave it out")
    return given.get("device"), options
