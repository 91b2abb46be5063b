"""A loss or a norm, which stays on the device until it is used as a number."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _forward(operation: Callable[[Any, Any], Any]) -> Callable[["Scalar", Any], Any]:
    return lambda self, other: operation(float(self), other)


def _reflected(operation: Callable[[Any, Any], Any]) -> Callable[["Scalar", Any], Any]:
    return lambda self, other: operation(other, float(self))


class Scalar:
    """A number on the device that acts as a float. Its first use waits for the device."""

    def __init__(self, read: Callable[[], Any], number: Callable[[Any], float] = float) -> None:
        """`read` fetches a value from the device, and `number` finds the number in it."""
        self._read, self._number = read, number

    def __float__(self) -> float:
        return self._number(self._read())

    item = __pos__ = __float__

    __add__, __radd__ = _forward(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _forward(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _forward(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _forward(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _forward(operator.mod), _reflected(operator.mod)
    __divmod__, __rdivmod__ = _forward(divmod), _reflected(divmod)
    __pow__, __rpow__ = _forward(operator.pow), _reflected(operator.pow)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)

    def __eq__(self, other: object) -> Any:
        return float(self) == other

    def __hash__(self) -> int:
        number = float(self)
        return hash(number) if number == number else 0  # Each NaN has a hash of its own.

    def __neg__(self) -> float:
        return -float(self)

    def __abs__(self) -> float:
        return abs(float(self))

    def __bool__(self) -> bool:
        return bool(float(self))

    def __int__(self) -> int:
        return int(float(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(float(self), digits)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(float(self), dtype)

    def __reduce__(self) -> Any:
        return float, (float(self),)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return repr(float(self))
