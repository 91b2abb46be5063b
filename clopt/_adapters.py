"""Giving every optimizer, a user's own included, a twin in a framework's form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import methodcaller
from typing import Any

from clopt._optim.optimizer import Optimizer, signature_of
from clopt._optim.template import is_built_in

# Any other built-in name gives way: programs may have had their own optimizer of it first.
_FIRST_RELEASED = frozenset(
    {"ASGD", "AdEMAMix", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "LAMB"}
    | {"LARS", "Lion", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "ScheduleFreeAdamW"}
)
_twins: dict[tuple[type, type], type] = {}


def descendants(kind: type[Optimizer] = Optimizer) -> Iterator[type[Optimizer]]:
    """Every optimizer that has been declared, earlier ones first."""
    for child in kind.__subclasses__():
        if hasattr(child, "_declaration") and not child.__name__.startswith("_"):
            yield child
        yield from descendants(child)


def built_in() -> list[str]:
    return [kind.__name__ for kind in descendants() if is_built_in(kind)]


def named(module: str, name: str) -> type[Optimizer]:
    """Most built-in names mean the built-in optimizers; among users' own, the latest wins."""
    found = [kind for kind in descendants() if kind.__name__ == name]
    if not found:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    ours = [kind for kind in found if is_built_in(kind)]
    users = [kind for kind in found if kind not in ours]
    return ((ours or users) if name in _FIRST_RELEASED else (users or ours))[-1]


def by_keyword(
    owner: str, names: Sequence[str], values: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords, and the values that came by position after `params` and `lr`."""
    if len(values) > len(names):
        takes = ", ".join(["params", "lr", *names])
        raise TypeError(f"{owner} takes only {takes} by position; name the others")
    given = dict(zip(names, values, strict=False))
    if twice := [name for name in given if name in keywords]:
        raise TypeError(f"{owner} got two values for {twice[0]!r}")
    return {**given, **keywords}


def twin(kind: type[Optimizer], base: type, module: str, **keywords: Any) -> type:
    """A subclass of `base` for this optimizer.

    Methods that the optimizer adds, such as `eval`, go through the base's `_call`, and the
    properties of built-in ones through its `_read`.
    """
    if not (
        isinstance(kind, type) and issubclass(kind, Optimizer) and hasattr(kind, "_declaration")
    ):
        raise TypeError(f"{kind!r} is not a subclass of clopt.Optimizer with a template")

    if (kind, base) in _twins:  # Pickle finds a class by its name, and wants the same one.
        return _twins[kind, base]

    def forwarded(name: str) -> Callable[..., Any]:
        def method(self: Any, *arguments: Any, **options: Any) -> Any:
            return self._call(name, *arguments, **options)

        method.__name__, method.__doc__ = name, getattr(kind, name).__doc__
        return method

    added = [name for name in set(dir(kind)) - set(dir(Optimizer)) if not name.startswith("_")]
    added += ["averaged"] * (kind.averaged is not Optimizer.averaged)  # A user's own comes first.
    namespace = {
        "__doc__": kind.__doc__,
        "__module__": module,
        "__signature__": signature_of(kind._declaration, **keywords),
        "_kind": kind,
    }
    methods: dict[str, Any] = {}
    for name in added:
        if callable(member := getattr(kind, name)):
            methods[name] = forwarded(name)
        elif isinstance(member, property) and is_built_in(member.fget):
            methods[name] = property(methodcaller("_read", name), doc=member.__doc__)
    return _twins.setdefault((kind, base), type(kind.__name__, (base,), namespace | methods))
