"""An attribute that takes hold when it is set, under a name that a subclass may already use."""

import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Setting(Generic[Value]):
    """A property, unless the object's own constructor assigns to it: then it is a plain attribute.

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
        caller = sys._getframe(1)
        noting = caller.f_code.co_name == "__init__" and caller.f_locals.get("self") is owner
        if noting or self._write is None or self._name in owner.__dict__:
            owner.__dict__[self._name] = value
        else:
            self._write(owner, value)
