"""An optimizer's weights, groups and state, and the changes that they can go through."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from clopt._change import Action, Change
from clopt._devices.device import Device
from clopt._errors import Error
from clopt._params import state
from clopt._params.framework import Framework
from clopt._params.groups import Group, split_params
from clopt._params.param import FROZEN, RESIDUAL, Param, allocate
from clopt._params.progress import Progress
from clopt._params.state import Entry
from clopt._rules.declare import Declaration
from clopt._rules.tensor_rule import Structure, require_suitable, stored_state, tensor_rule
from clopt._tensors.fingerprint import Fingerprint
from clopt._tensors.overlap import Occupied, refuse_overlap
from clopt._tensors.tensor import Tensor, describe, dotted

TIED_WEIGHTS = "list a tied weight once, and add its gradients together"


class Params:
    """Each change is checked and allocated on the side, and then made by `commit`."""

    def __init__(
        self, declaration: Declaration, device: Device, framework: Framework, progress: Progress
    ) -> None:
        self.declaration, self.device = declaration, device
        self.framework, self.progress = framework, progress
        self.all: list[Param] = []
        self.groups: list[Group] = []
        self.live: list[dict[str, Any]] = []  # the groups as users see and edit them
        self.occupied = Occupied()
        self.version = 0  # Plans made for an earlier one are void.
        self.aside: dict[int, Any] | None = None  # weights' own values, while they hold averages
        self._indices: dict[str, int] = {}  # of the weights that came with a name
        self._watched: tuple[int, list[Any], Fingerprint] = (-1, [], Fingerprint([], False))
        self._change, self._torn = Change(), False

    @property
    def names(self) -> Mapping[str, int] | None:
        return self._indices if len(self._indices) == len(self.all) else None

    def commit(
        self, actions: Iterable[Action], notice: Action, started: Callable[[], bool] = lambda: True
    ) -> None:
        """Run the actions whole or not at all, and then give the framework its notice."""
        self._torn |= self._change.torn
        self._change = Change([*actions, notice, self.framework.reclaim], started)
        try:
            self.framework.lend()
            self._change.make()
        finally:
            self.framework.reclaim()

    def require_whole(self) -> None:
        if self._torn or self._change.torn:
            self.device.check()  # If the device has failed for good, that is the better reason.
            raise Error(
                "a step or a load failed halfway, so the weights and state do not belong "
                "together; load both from a checkpoint"
            )

    def require_own_weights(self) -> None:
        if self.aside is not None:
            raise Error("the weights hold their average; leave `with optimizer.averaged()` first")

    def mend(self) -> None:
        """A checkpoint is taking the place of whatever a failure left."""
        self._torn = False

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            self.framework.lend()
            yield
        finally:
            self.framework.reclaim()

    def add(self, groups: Sequence[Group]) -> None:
        first, first_group = len(self.all), len(self.groups)
        added: list[Param] = []
        names: dict[str, int] = {}
        for number, group in enumerate(groups, first_group):
            for name, array in zip_longest(group.names, group.arrays):
                index = first + len(added)
                if name in self._indices or name in names:
                    raise ValueError(f"two weights are named {name!r}; rename one")
                names |= {} if name is None else {name: index}
                name = self.framework.name_of(index) if name is None else name
                weight = self._describe(f"params[{index if name is None else name!r}]", array)
                added.append(self._param(weight, name, number, index, group.structure))
        weights = [param.weight for param in added]
        refuse_overlap(weights, (), TIED_WEIGHTS)
        self.occupied.refuse(weights, TIED_WEIGHTS)
        self._allocate(added)

        def append() -> None:
            self.all[first:], self.groups[first_group:] = added, groups
            self.live[first_group:] = [group.live for group in groups]
            self._indices |= names
            self.occupied.add(weights)
            self.version += 1

        self.commit([append], lambda: None)

    def refresh(self) -> None:
        """Follow weights that changed in place, and the user's edits of the groups."""
        self.require_whole()
        self.follow_weights()
        if not self.framework.owns_groups:
            for group, live in zip(self.groups, self.live, strict=True):
                group.require_same_params(live)
        edits = {
            k: found for k, group in enumerate(self.groups) if (found := group.edits(self.live[k]))
        }
        adopting = [partial(self.groups[k].adopt, self.live[k], *edit) for k, edit in edits.items()]
        structures = {k: new for k, (_, new) in edits.items() if new != self.groups[k].structure}
        if structures:
            revised = {
                index: self.revised(param, param.weight, structures[param.group])
                for index, param in enumerate(self.all)
                if param.group in structures
            }
            self.replace(revised, self._carried(revised), adopting)
        else:
            for adopt in adopting:
                adopt()

    def follow_weights(self) -> None:
        if len(self.live) != len(self.groups):
            raise ValueError("param_groups cannot grow or shrink by an edit; use add_param_group")
        version, arrays, fingerprint = self._watched
        if self.framework.watches_arrays or (
            version == self.version and fingerprint.matches(arrays)
        ):
            return
        arrays = [param.weight.array for param in self.all]
        self.set_weights(dict(enumerate(arrays)))
        self._watched = self.version, arrays, Fingerprint(arrays, addresses=True)

    def set_weights(self, arrays: Mapping[int, Any]) -> None:
        """Step these arrays from now on. State follows another layout or dtype, but no shape."""
        revised = {}
        for index, array in arrays.items():
            param = self.all[index]
            weight = self._describe(param.weight.label, array)
            if array is not param.weight.array or not weight.same_elements(param.weight):
                revised[index] = self.revised(param, weight, self.groups[param.group].structure)
        if not revised:
            return
        weights = [revised.get(index, param).weight for index, param in enumerate(self.all)]
        refuse_overlap(weights, (), TIED_WEIGHTS)
        (occupied := Occupied()).add(weights)

        def move() -> None:
            self.occupied, rest = occupied, iter(weights)
            for group, live in zip(self.groups, self.live, strict=True):
                group.arrays = [next(rest).array for _ in group.arrays]
                live["params"] = list(group.arrays)

        self.replace(revised, self._carried(revised), [move])

    def revised(self, param: Param, weight: Tensor, structure: Structure) -> Param:
        """The param as it would be with this weight and structure, before allocation."""
        new = self._param(weight, param.name, param.group, param.random_stream, structure)
        same_shape = weight.layout.shape == param.weight.layout.shape
        names = [*(param.states if same_shape else ()), *new.states]
        dtype = weight.layout.dtype
        states = {name: stored_state(self.declaration, structure, name, dtype) for name in names}
        return replace(new, states=states, arrays=dict(param.arrays))

    def replace(
        self, revised: Mapping[int, Param], entries: Mapping[int, Entry], also: Iterable[Action]
    ) -> None:
        """Commit these params, some of them with other state, which fits them."""
        self._allocate(revised.values())

        def swap() -> None:
            for index, param in revised.items():
                self.all[index] = param
            self.version += 1

        writes = [partial(state.write, self.device, revised[k], e) for k, e in entries.items()]
        self.commit([*writes, swap, *also], partial(self.framework.state_changed, list(entries)))

    def in_order(self, grads: Any) -> list[Any]:
        """Gradients in the order of the weights, with None for those that are absent."""
        if not isinstance(grads, Mapping):
            arrays = grads if type(grads) is list else split_params(grads, "grads")
            if len(arrays) != len(self.all):
                raise ValueError(
                    f"got {len(arrays)} gradients for {len(self.all)} weights; "
                    "pass None for a weight that has none"
                )
            return arrays
        if self.names is None:
            raise TypeError("grads is a mapping, but the weights have no names; pass a sequence")
        if not grads.keys() <= self.names.keys():
            grads = dotted(grads)
            for name in (name for name in grads if name not in self.names):
                # None may stand for a whole nested mapping.
                if grads[name] is not None or not any(n.startswith(f"{name}.") for n in self.names):
                    raise ValueError(f"grads[{name!r}] matches no weight; check its name")
        return list(map(grads.get, self.names))

    def _describe(self, label: str, array: object) -> Tensor:
        weight = describe(self.device, label, array, writes=True)
        if not weight.layout.dense:
            raise ValueError(f"{label} has gaps between its elements; pass a dense copy")
        return weight

    def _param(
        self, weight: Tensor, name: str | None, group: int, random_stream: int, structure: Structure
    ) -> Param:
        layout = weight.layout
        rule_if = partial(tensor_rule, self.declaration, structure, layout.dtype)
        rule = rule_if(len(layout.shape) >= 2)
        require_suitable(weight.label, layout, self.declaration, structure)
        states = {} if weight.array is FROZEN else {state.name: state for state in rule.states}
        param = Param(weight, name, group, random_stream, rule, states)
        self.framework.check(param, partial(rule_if, True))
        return param

    def _allocate(self, params: Iterable[Param]) -> None:
        allocate(params, partial(self.framework.allocate, self.device), self.device.profile)

    def _carried(self, revised: Mapping[int, Param]) -> dict[int, Entry]:
        """The state of those params that will keep it in another form, in that form."""
        entries = {}
        with self.reading():
            for index, new in revised.items():
                old = self.all[index]
                before, after = old.weight.layout, new.weight.layout
                alike = (before.shape, before.dtype) == (after.shape, after.dtype)
                # Packed arrays are flat, and so look the same in any order.
                reordered = before.order != after.order and old.is_packed(old.states)
                fits = alike and not reordered and set(old.wanted()) <= set(new.wanted())
                if old.frozen or fits:
                    continue
                entry = state.read(self.device, old)
                if entry and before.shape != after.shape:
                    raise ValueError(
                        f"{new.weight.label} has changed its shape from {before.shape} to "
                        f"{after.shape}, and its state cannot follow; change it back"
                    )
                if not alike:
                    entry.pop(RESIDUAL, None)  # It continues the digits of another type.
                stored = {n: (s.format, before.order) for n, s in old.states.items() if n in entry}
                entries[index] = state.fit(self.device, new, entry, stored)
        return entries
