"""Making a class in a framework's form for every optimizer, a user's own included."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, cast

from clopt._optim.optimizer import Optimizer
from clopt._optim.signature import keywords_of, only_shows_keywords, show_keywords
from clopt._optim.template import is_built_in

_DECLARATION = {"template", "hyperparameters", "states", "check", "constants"}


def descendants(kind: type[Optimizer] = Optimizer) -> Iterator[type[Optimizer]]:
    """Every optimizer that has been declared for all interfaces, earlier ones first."""
    for child in kind.__subclasses__():
        is_hidden = child.__name__.startswith("_") or child._only_sparse
        if hasattr(child, "_declaration") and not is_hidden:
            yield child
        yield from descendants(child)


def built_in() -> list[str]:
    return [kind.__name__ for kind in descendants() if is_built_in(kind)]


def named(module: str, name: str) -> type[Optimizer]:
    """The optimizer that `module.name` stands for. Among a user's own, it is the latest."""
    found = [kind for kind in descendants() if kind.__name__ == name]
    if not found:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if len(found) > 1 and any(map(is_built_in, found)):
        raise TypeError(
            f"{module}.{name} may mean clopt's optimizer or the one of that name in your program; "
            f"rename yours, or say which with {module}.adapt(the_class)"
        )
    return found[-1]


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


def adapted(kind: type[Optimizer], base: Any, module: str) -> type:
    """A subclass of an adapter's `base` for this optimizer, to be shown in `module`.

    It takes over the methods that the optimizer adds, such as `eval`. The base's `_keywords`
    returns the adapter's own keywords, and the names that may come by position.
    """
    if not (
        isinstance(kind, type) and issubclass(kind, Optimizer) and hasattr(kind, "_declaration")
    ):
        raise TypeError(f"{kind!r} is not a subclass of clopt.Optimizer with a template")
    return _new_class(cast(Any, kind), base, module)


@cache  # Pickle finds a class by its name, and must get the same one each time.
def _new_class(kind: Any, base: Any, module: str) -> type:
    members = {
        name: member
        for each in reversed(kind.__mro__[: kind.__mro__.index(Optimizer)])
        for name, member in vars(each).items()
        if name not in _DECLARATION
        and (not name.startswith("_") or (name == "__init__" and not only_shows_keywords(member)))
    }
    if taken := [name for name in members if hasattr(base, name) or hasattr(Optimizer, name)]:
        raise TypeError(
            f"{kind.__name__} defines {taken[0]}, and {module} has its own; move that to a "
            f"subclass of {module}.adapt({kind.__name__})"
        )
    if taken := [name for name in kind.hyperparameters if name in base._OWN_KEYWORDS]:
        raise TypeError(f"{kind.__name__}: {module} has {taken[0]!r} already; rename it")
    members |= {"__doc__": kind.__doc__, "__module__": module, "_kind": kind}
    cls: Any = type(kind.__name__, (base,), members)
    show_keywords(cls, *cls._keywords(keywords_of(kind._declaration)))
    return cls  # type: ignore[no-any-return]
