"""The arguments of tinygrad's own optimizers, in clopt's words."""

import inspect
from collections.abc import Sequence
from typing import Any

from tinygrad.nn import optim

from clopt._adapters import by_keyword
from clopt._optim.optimizer import Optimizer
from clopt._optim.signature import Keywords
from clopt._optim.template import is_built_in

# The only values of these that clopt's LARS has.
_LARS = {"ns_steps": 0, "ns_coefficients": None, "nesterov": False, "classic": True, "pre_wd": True}

# Where tinygrad's class and the core's class of the same name have different defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "LARS": {"lr": 1e-3, "weight_decay": 1e-4},
    "Muon": {"adjust_lr_fn": "tinygrad"},
}


def keywords_shown(kind: type[Optimizer], core: Keywords) -> tuple[Keywords, list[str]]:
    """All keywords of this optimizer in clopt.tinygrad, and those that may come by position."""
    own = _own_parameters(kind)
    spellings = {each.name: (type(each.default), each.default) for each in own}
    keywords = {**spellings, "device": (str | None, None), "fused": (bool | None, None), **core}
    keywords |= {name: (core[name][0], value) for name, value in _own_defaults(kind).items()}
    return keywords, [each.name for each in own]


def _own_parameters(kind: type[Optimizer]) -> list[inspect.Parameter]:
    """What tinygrad's optimizer of the same name takes after `params` and `lr`."""
    theirs = getattr(optim, kind.__name__, None) if is_built_in(kind) else None
    return list(inspect.signature(theirs).parameters.values())[2:] if theirs else []


def _own_defaults(kind: type[Optimizer]) -> dict[str, Any]:
    return _DEFAULTS.get(kind.__name__, {}) if is_built_in(kind) else {}


def translated(
    kind: type[Optimizer], values: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The device asked for, and the options. `values` came by position, after `lr`."""
    name, names = kind.__name__, [each.name for each in _own_parameters(kind)]
    options = _own_defaults(kind) | by_keyword(name, names, values, keywords)

    def give(own: str, value: Any) -> None:
        if own in options:
            raise TypeError(f"{name} got two values for {own!r}")
        options[own] = value

    foreign = {"fused", "device", *names} - kind.hyperparameters.keys()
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
    if name == "Muon" and options.get("adjust_lr_fn") == "tinygrad":
        # tinygrad adds up its gradients where the core averages them, and eps is in those units.
        share = 1 - options.get("momentum", kind.hyperparameters["momentum"].default)
        options.setdefault("eps", share * kind.hyperparameters["eps"].default)
    for key, only in _LARS.items() if name == "LARS" else ():
        if given.get(key, only) != only:
            raise ValueError(f"clopt's LARS has no {key}={given[key]!r}; leave it out")
    return given.get("device"), options
