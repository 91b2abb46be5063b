"""Finding wrappers that change what an optimizer must do, and tell it nothing."""

from types import FrameType
from typing import Any


def caller(name: str, frame: FrameType | None) -> Any:
    """The nearest object of a class with this name whose method is running, from `frame` out."""
    while frame:
        found = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if any(kind.__name__ == name for kind in type(found).__mro__):
            return found
        frame = frame.f_back
    return None
