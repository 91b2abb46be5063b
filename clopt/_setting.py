"""An attribute that takes hold when it is set, under a name that a subclass may already use."""

import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Setting(Generic[Value]):
    """A property, unless it is assigned during construction: then it is a plain attribute.

    `self.lr = lr` there only notes an argument, and must not overwrite every group's rate.
    Without `write`, any assignment does the same.
    """

    def __init__(
        self, read: Callable[[Any], Value], write: Callable[[Any, Any], None] | None = None
    ) -> None:
        self._read, self._write, self.__doc__ = read, write, read.__doc__

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, _: type | None = None) -> Value:
        if owner is None:
            return self  # type: ignore[return-value]
        own: dict[str, Value] = owner.__dict__
        return own[self._name] if self._name in own else self._read(owner)

    def __set__(self, owner: Any, value: Any) -> None:
        if self._write is None or self._name in owner.__dict__ or _is_being_made(owner):
            owner.__dict__[self._name] = value
        else:
            self._write(owner, value)


def _is_being_made(owner: object) -> bool:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if (
            code.co_name == "__init__"
            and code.co_argcount
            and frame.f_locals.get(code.co_varnames[0]) is owner
        ):
            return True
    return False
