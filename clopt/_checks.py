"""Checks of the plain numbers and choices that users pass."""

import math
import operator
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

FINITE = "(-inf, inf)"
POSITIVE = "(0, inf)"
NOT_NEGATIVE = "[0, inf)"
LIMIT = "(0, inf]"


@cache
def bounds(interval: str) -> tuple[float, float]:
    """The least and the greatest float in an interval written like "[0, 1)"."""
    try:
        low, high = map(float, interval[1:-1].split(","))
        return (
            {"[": low, "(": math.nextafter(low, math.inf)}[interval[0]],
            {"]": high, ")": math.nextafter(high, -math.inf)}[interval[-1]],
        )
    except (KeyError, ValueError):
        raise ValueError(f"{interval!r} is not an interval; write one like '[0, 1)'") from None


def number(name: str, value: Any, interval: str = FINITE) -> float:
    """`value` as a float, which must lie in the interval. NaN lies in none."""
    if type(value) is not float:
        one_number = hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1
        if not one_number or isinstance(value, bool | np.bool_ | str):
            raise TypeError(f"{name} must be a number, not {value!r}")
        value = float(value.item() if hasattr(value, "item") else value)
    low, high = bounds(interval)
    if not low <= value <= high:
        raise ValueError(f"{name} must be in {interval}, not {value}")
    return float(value)


def integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= most:
        limit = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{name} must be {limit}, not {value}")
    return operator.index(value)


def whole(name: str, value: Any, interval: str) -> int:
    if not number(name, value, interval).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[object]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def shape(name: str, given: Sequence[object], wanted: Sequence[object], whose: str) -> None:
    if tuple(given) != tuple(wanted):
        raise ValueError(
            f"{name} has shape {tuple(given)}, but must have shape {tuple(wanted)}, "
            f"to match {whose}"
        )
