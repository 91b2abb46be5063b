"""Changing attributes of modules for the length of one call."""

from torch import nn

Swap = tuple[nn.Module, str, object]  # a module, the name of an attribute, and its value

_ABSENT = object()


class Swapped:
    """Inside `with`, each module has this attribute. Unlike `mock.patch`, it can be compiled."""

    def __init__(self, swaps: list[Swap]) -> None:
        self._swaps = swaps
        self._before = [vars(owner).get(name, _ABSENT) for owner, name, _ in swaps]

    def __enter__(self) -> None:
        for owner, name, value in self._swaps:
            vars(owner)[name] = value

    def __exit__(self, *_: object) -> None:
        for (owner, name, _new), value in zip(self._swaps, self._before, strict=True):
            if value is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value
