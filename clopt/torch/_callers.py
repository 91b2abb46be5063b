"""Finding wrappers that change what an optimizer must do, and tell it nothing."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def caller(name: str) -> Any:
    """The nearest object of a class with this name whose method is running."""
    for each in _outward(inspect.currentframe()):
        found = each.f_locals.get("self") if "self" in each.f_code.co_varnames[:1] else None
        if any(kind.__name__ == name for kind in type(found).__mro__):
            return found
    return None


def called_from(module: str) -> bool:
    return any(f.f_globals.get("__name__") == module for f in _outward(inspect.currentframe()))
