"""Learning-rate schedules: pure functions from the number of steps applied so far to a rate.

Pass one as an optimizer's `lr`. Any function of that form will do as well.
"""

import math as _math
from collections.abc import Callable as _Callable
from functools import partial as _partial

from clopt import _checks

__all__ = ["cosine", "linear", "step_decay", "warmup"]

# Each is a partial and not a closure, so that it can be pickled with whatever holds it.
_Schedule = _Callable[[int], float]


class _Curve(_partial[float]):
    def _refuse(self, *_: object) -> float:
        raise TypeError(
            "this rate is a clopt schedule, which a framework's scheduler cannot work on; "
            "use one or the other"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __float__ = _refuse


def linear(start: float, steps: int, end: float = 0) -> _Schedule:
    """A straight line from `start` at step 0 to `end` at step `steps`, and `end` thereafter."""
    return _Curve(_linear, _rate("start", start), _steps("steps", steps), _rate("end", end))


def cosine(start: float, steps: int, end: float = 0) -> _Schedule:
    """Half a cosine from `start` at step 0 to `end` at step `steps`, and `end` thereafter."""
    return _Curve(_cosine, _rate("start", start), _steps("steps", steps), _rate("end", end))


def step_decay(start: float, every: int, gamma: float = 0.1) -> _Schedule:
    """`start`, multiplied by `gamma` after each `every` steps."""
    return _Curve(_decay, _rate("start", start), _steps("every", every), _rate("gamma", gamma))


def warmup(then: float | _Schedule, steps: int) -> _Schedule:
    """Climb to `then(0)` in `steps` equal steps, and follow `then` from its start.

    `then` is a schedule, or a number to hold.
    """
    if not callable(then):
        then = linear(_rate("then", then), 1, then)
    return _Curve(_warmup, then, _checks.integer("steps", steps))


def _rate(name: str, value: float) -> float:
    return _checks.number(name, value, _checks.NOT_NEGATIVE)


def _steps(name: str, value: int) -> int:
    return _checks.integer(name, value, least=1)


def _linear(start: float, steps: int, end: float, k: int) -> float:
    return start + (end - start) * k / steps if k < steps else end


def _cosine(start: float, steps: int, end: float, k: int) -> float:
    return end + (start - end) * (1 + _math.cos(_math.pi * k / steps)) / 2 if k < steps else end


def _decay(start: float, every: int, gamma: float, k: int) -> float:
    return start * gamma ** (k // every)


def _warmup(then: _Schedule, steps: int, k: int) -> float:
    return then(0) * (k + 1) / steps if k < steps else then(k - steps)
