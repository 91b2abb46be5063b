"""The weights, groups and gradients that a user gives to the core's `Optimizer`."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from clopt._params.groups import GLOBAL, Group, loaded_options, refuse_unknown
from clopt._params.param import Param
from clopt._params.params import NewGroup, Params
from clopt._rules.declare import Declaration
from clopt._tensors.fingerprint import Fingerprint
from clopt._tensors.tensor import dotted


def as_groups(params: Any) -> list[Mapping[str, Any]]:
    """An optimizer's first argument as a list of dicts, each with its tensors under "params"."""
    if isinstance(params, Mapping):
        return [{"params": params}] if params else []
    members = _members(params)
    if members and all(isinstance(member, Mapping) for member in members):
        return members
    return [{"params": members}] if members else []


def named_tensors(params: Any) -> tuple[list[str], list[Any]]:
    """The names and the tensors of a group's "params". The names are empty if it has none."""
    if isinstance(params, Mapping):
        members = list(dotted(params).items())
    else:
        members = [params] if hasattr(params, "shape") else _members(params)
    if not (members and all(isinstance(member, tuple) and len(member) == 2 for member in members)):
        return [], members
    for name, _ in members:
        if not isinstance(name, str):
            raise TypeError(f"the names of tensors must be strings, and {name!r} is not")
    return [name for name, _ in members], [array for _, array in members]


def _members(params: Any, what: str = "params") -> list[Any]:
    """The members of an iterable of tensors or of groups. A lone tensor would yield its rows."""
    if hasattr(params, "shape") or isinstance(params, str) or not isinstance(params, Iterable):
        raise TypeError(f"{what} must be a list or a mapping of tensors; put a lone one in a list")
    if isinstance(params, set | frozenset):
        raise TypeError(f"{what} is a set, whose order changes from run to run; pass a list")
    return list(params)


def new_group(declaration: Declaration, given: Any, defaults: Mapping[str, Any]) -> NewGroup:
    if not isinstance(given, Mapping) or "params" not in given:
        raise TypeError('a group is a dict with its tensors under "params"')
    overrides = {name: value for name, value in given.items() if name != "params"}
    refuse_unknown(f"a group of {declaration.name}", overrides, defaults)
    names, arrays = named_tensors(given["params"])
    group = Group.checked(declaration, {**defaults, **overrides})
    return NewGroup(group, arrays, names or [None] * len(arrays))


def index_of(weight: object, weights: Sequence[object]) -> int:
    for index, each in enumerate(weights):
        if each is weight:
            return index
    raise ValueError(
        "old is not a weight of this optimizer; pass the very object that it was given"
    )


class GivenGroups:
    """`param_groups` as the user sees and edits it, and the names of the weights."""

    def __init__(self) -> None:
        self.dicts: list[dict[str, Any]] = []
        self.indices: dict[str, int] = {}  # of the weights that have a name
        self._arrays: list[Sequence[Any]] = []  # of each group
        self._fingerprint: tuple[int, list[Any], Fingerprint] | None = None  # with its version

    def new_names(self, groups: Sequence[NewGroup], first: int) -> dict[str, int]:
        """The index of each name in these groups. Raises ValueError if a name is taken."""
        indices: dict[str, int] = {}
        for index, name in enumerate((name for new in groups for name in new.names), first):
            if name in self.indices or name in indices:
                raise ValueError(f"two weights are named {name!r}; rename one")
            if name is not None:
                indices[name] = index
        return indices

    def put(self, first: int, groups: Sequence[NewGroup], names: Mapping[str, int]) -> None:
        """Show these as the groups from `first` on. It is safe to repeat."""
        self._arrays[first:] = [new.arrays for new in groups]
        self.dicts[first:] = [
            {"params": list(arrays)}
            | ({"param_names": list(names)} if any(names) else {})
            | group.options
            for group, arrays, names in groups
        ]
        self.indices |= names

    def options(self, params: Params) -> list[dict[str, Any]]:
        """Each group's options as the user has left them, unchecked."""
        if len(self.dicts) != len(params.groups):
            raise ValueError("param_groups cannot grow or shrink by an edit; use add_param_group")
        pairs = zip(params.groups, self.dicts, strict=True)
        return [{n: given.get(n, v) for n, v in group.options.items()} for group, given in pairs]

    def follow_weights(self, params: Params) -> None:
        """Take up arrays that were given other memory, or other strides, in place."""
        if self._fingerprint:
            version, arrays, fingerprint = self._fingerprint
            if version == params.version and fingerprint.matches(arrays):
                return
        arrays = [param.weight.array for param in params.all]
        params.set_weights(dict(enumerate(arrays)))
        self._fingerprint = params.version, arrays, Fingerprint(arrays, addresses=True)

    def follow_options(self, params: Params) -> None:
        options = self.options(params)
        for given, arrays in zip(self.dicts, self._arrays, strict=True):
            listed = given.get("params", ())
            if len(listed) != len(arrays) or not all(map(operator.is_, listed, arrays)):
                raise ValueError('a group\'s "params" cannot be edited; use add_param_group')
            refuse_unknown("a group", GLOBAL.keys() & given.keys(), {})
        if params.set_options(options):
            for given, group in zip(self.dicts, params.groups, strict=True):
                given.update(group.options)

    def show_loaded(
        self,
        params: Params,
        before: Sequence[Mapping[str, Any]],
        saved: Sequence[Mapping[str, Any]],
    ) -> None:
        """Show the options that a load has just set. A negative rate is shown as it was saved."""
        for k, given in enumerate(self.dicts):
            lr = loaded_options(before[k], saved[k]).get("lr", before[k]["lr"])
            given.update(params.groups[k].options, lr=lr if callable(lr) else float(lr))

    def set_weights(self, params: Params, arrays: Sequence[Any]) -> None:
        """Step these arrays in the place of all the present ones."""
        params.set_weights(dict(enumerate(arrays)))
        remaining = iter(arrays)
        for k, given in enumerate(self.dicts):
            self._arrays[k] = [next(remaining) for _ in self._arrays[k]]
            given["params"] = list(self._arrays[k])

    def put_weight(self, old: Param, array: Any) -> None:
        """Show this array in the place of a param's weight. It is safe to repeat."""
        own = [array if each is old.weight.array else each for each in self._arrays[old.group]]
        self._arrays[old.group], self.dicts[old.group]["params"] = own, list(own)

    def in_order(self, grads: Any, count: int) -> list[Any]:
        """The gradients in the order of the `count` weights, with None for absent ones."""
        if not isinstance(grads, Mapping):
            arrays = grads if type(grads) is list else _members(grads, "grads")
            if len(arrays) != count:
                raise ValueError(
                    f"got {len(arrays)} gradients for {count} weights; "
                    "pass None for a weight that has none"
                )
            return arrays
        if len(names := self.indices) != count:
            raise TypeError("grads is a mapping, but the weights have no names; pass a sequence")
        if not grads.keys() <= names.keys():
            grads = dotted(grads)
            for name in (name for name in grads if name not in names):
                # None may stand for a whole nested mapping.
                if grads[name] is not None or not any(n.startswith(f"{name}.") for n in names):
                    raise ValueError(f"grads[{name!r}] matches no weight; check its name")
        return list(map(grads.get, names))
