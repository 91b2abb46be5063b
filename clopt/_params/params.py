"""An optimizer's weights, groups and state, and the changes that they can go through."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from clopt._change import Action, Change
from clopt._errors import Error
from clopt._launch.run import Run
from clopt._params import resize, state
from clopt._params.backend import Backend, Owner, SumAcross
from clopt._params.groups import Group, rate_at
from clopt._params.param import FROZEN, RESIDUAL, Param, allocate
from clopt._params.progress import Progress
from clopt._params.state import Entry
from clopt._rules.declare import Declaration
from clopt._rules.tensor_rule import (
    StoredState,
    Structure,
    require_suitable,
    stored_state,
    tensor_rule,
)
from clopt._tensors.overlap import Occupied, refuse_overlap
from clopt._tensors.tensor import Tensor, describe

TIED_WEIGHTS = "list a tied weight once, and add its gradients together"


class NewGroup(NamedTuple):
    """A group's checked options, with the weights that it brings."""

    group: Group
    arrays: Sequence[Any]
    names: Sequence[str | None]


class Params:
    """Every change is checked and allocated first, and only then made, by `commit`."""

    def __init__(
        self, declaration: Declaration, backend: Backend, owner: Owner, progress: Progress
    ) -> None:
        self.declaration, self.device = declaration, backend.device
        self.backend, self.owner, self.progress = backend, owner, progress
        self.all: list[Param] = []
        self.groups: list[Group] = []
        self.occupied = Occupied()  # the weights' memory, which no gradient may share
        self.sum_across: SumAcross | None = None  # for a model that several ranks share
        self.version = 0  # Plans that were made for an earlier version are void.
        # Inside `averaged()`: by index, copies of the weights' own values.
        self.set_aside: dict[int, Any] | None = None
        self._change, self._torn = Change(), False

    def commit(self, actions: Iterable[Action], started: Callable[[], bool] = lambda: True) -> None:
        """Run the actions, all or none. `started` says whether it is too late for none."""
        self._torn |= self._change.torn
        self._change = Change([*actions, self.backend.reclaim], started)
        try:
            self.backend.lend()
            self._change.make()
        finally:
            self.backend.reclaim()

    def commit_to_weights(self, run: Run, record: Action) -> None:
        """Commit a run that changes the weights outside a step. `record` notes their new form."""
        notice = partial(self.owner.weights_changed, self.all, None)
        self.commit([*self.backend.around(run.actions()), record, notice], run.started)

    def require_whole(self) -> None:
        if self._torn or self._change.torn:
            self.device.check()  # If the device has failed for good, that is the better reason.
            raise Error(
                "a step or a load failed halfway, so the weights and state do not belong "
                "together; load both from a checkpoint"
            )

    def require_own_weights(self) -> None:
        if self.set_aside is not None:
            raise Error("the weights hold their average; leave `with optimizer.averaged()` first")

    def forget_failure(self) -> None:
        """For a load, which replaces whatever a change that failed halfway has left."""
        self._torn = False

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Inside, the device can read the state."""
        try:
            self.backend.lend()
            yield
        finally:
            self.backend.reclaim()

    def add(self, groups: Sequence[NewGroup], extra_actions: Iterable[Action] = ()) -> None:
        """Append these groups, and allocate their state. `extra_actions` join the same change."""
        first, first_group = len(self.all), len(self.groups)
        added: list[Param] = []
        for number, (group, arrays, names) in enumerate(groups, first_group):
            for name, array in zip(names, arrays, strict=True):
                index = first + len(added)
                weight = self._describe(f"params[{index if name is None else name!r}]", array)
                added.append(self._param(weight, name, index, number, group.structure))
        weights = [param.weight for param in added]
        refuse_overlap(weights, (), TIED_WEIGHTS)
        self.occupied.refuse(weights, TIED_WEIGHTS)
        self._allocate(added)

        def append() -> None:
            self.all[first:], self.groups[first_group:] = added, [new.group for new in groups]
            self.occupied.add(weights)
            self.version += 1

        self.commit([append, *extra_actions])

    def set_options(self, options: Sequence[Mapping[str, Any]]) -> bool:
        """Take up each group's options as they are now. Returns whether any had been edited.

        State is added or converted if the new options need that.
        """
        self.require_whole()
        edits = {
            k: Group.checked(self.declaration, given)
            for k, given in enumerate(options)
            if _differ(given, self.groups[k].options)
        }
        if not edits:
            return False
        adopt = [partial(self.groups.__setitem__, k, new) for k, new in edits.items()]
        restructured = {k for k, new in edits.items() if new.structure != self.groups[k].structure}
        if restructured:
            revised = {
                param.index: self.revised(param, param.weight, edits[param.group].structure)
                for param in self.all
                if param.group in restructured
            }
            self.replace(revised, self._converted_state(revised), adopt)
        else:
            Change(adopt).make()
        return True

    def set_weights(self, arrays: Mapping[int, Any]) -> None:
        """Step these arrays from now on. State follows another layout or dtype, but no shape."""
        revised = {}
        for index, array in arrays.items():
            param = self.all[index]
            weight = self._describe(param.weight.label, array)
            if array is not param.weight.array or not weight.same_elements(param.weight):
                revised[index] = self.revised(param, weight, self.groups[param.group].structure)
        if revised:
            occupy = self._occupying(revised)
            self.replace(revised, self._converted_state(revised), [occupy])

    def resize(
        self,
        index: int,
        array: Any,
        keep: Any,
        values_from: Callable[[int], Any],
        extra_actions: Iterable[Action],
    ) -> None:
        """Step this array in the place of a weight, with the state of the rows in `keep`.

        `values_from` returns the array's rows from the given one on, as a NumPy array.
        """
        self.require_whole()
        self.require_own_weights()
        old = self.all[index]
        group, weight = self.groups[old.group], self._describe(old.weight.label, array)
        rows = resize.kept_rows(weight.label, keep, old.weight.layout, weight.layout)
        new = self.revised(old, weight, group.structure)
        new = replace(new, states=dict(old.states), arrays={})
        occupy = self._occupying({index: new})
        lr = rate_at(self.declaration, group.options["lr"], self.progress.steps)
        members = self.declaration.members(group.options | {"lr": lr})

        def initial(own: StoredState) -> Any:
            if own.initial == "p":
                return values_from(rows.size)
            return members[own.initial] if isinstance(own.initial, str) else own.initial

        with self.reading():
            entry = resize.resized_entry(self.device, old, new, rows, initial)
        self.replace({index: new}, {index: entry}, [occupy, *extra_actions])

    def _occupying(self, revised: Mapping[int, Param]) -> Action:
        """Refuse weights that would overlap. Returns the action that notes their memory."""
        weights = [revised.get(param.index, param).weight for param in self.all]
        refuse_overlap(weights, (), TIED_WEIGHTS)
        (occupied := Occupied()).add(weights)
        return partial(setattr, self, "occupied", occupied)

    def revised(self, param: Param, weight: Tensor, structure: Structure) -> Param:
        """The param as it would be with this weight and structure, before allocation."""
        new = self._param(weight, param.name, param.index, param.group, structure)
        same_shape = weight.layout.shape == param.weight.layout.shape
        names = [*(param.states if same_shape else ()), *new.states]
        dtype = weight.layout.dtype
        states = {name: stored_state(self.declaration, structure, name, dtype) for name in names}
        arrays = dict(param.arrays)
        return replace(new, random_stream=param.random_stream, states=states, arrays=arrays)

    def replace(
        self,
        revised: Mapping[int, Param],
        entries: Mapping[int, Entry],
        extra_actions: Iterable[Action],
    ) -> None:
        """Put these params in the place of the old ones, and write `entries` into their state."""
        self._allocate(revised.values())

        def swap() -> None:
            for index, param in revised.items():
                self.all[index] = param
            self.version += 1

        writes = [partial(state.write, self.device, revised[k], e) for k, e in entries.items()]
        notice = partial(self.owner.state_changed, list(entries))
        self.commit([*writes, swap, *extra_actions, notice])

    def _allocate(self, params: Iterable[Param]) -> None:
        allocate(params, self.backend.allocate, self.device.profile, self.backend.allocating)

    def _describe(self, label: str, array: object) -> Tensor:
        weight = describe(self.device, label, array, writes=True)
        if not weight.layout.dense:
            raise ValueError(f"{label} has gaps between its elements; pass a dense copy")
        return weight

    def _param(
        self, weight: Tensor, name: str | None, index: int, group: int, structure: Structure
    ) -> Param:
        rule_if = partial(tensor_rule, self.declaration, structure, weight.layout.dtype)
        rule = rule_if(len(weight.layout.shape) - self.owner.is_complex(index) >= 2)
        states = {} if weight.array is FROZEN else {state.name: state for state in rule.states}
        shard = None if weight.array is FROZEN else self.owner.shard_of(index)
        param = Param(weight, name, index, group, index, rule, shard, states)
        self.owner.check(param, partial(rule_if, True))
        require_suitable(weight.label, weight.layout, self.declaration, structure, rule)
        return param

    def _converted_state(self, revised: Mapping[int, Param]) -> dict[int, Entry]:
        """For each revised param that stores its state differently, the old state in that form."""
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
                        f"{after.shape}, and its state cannot follow. To keep, drop or add rows, "
                        "call optimizer.resize. Otherwise change it back, or in torch, delete its "
                        "entry of optimizer.state"
                    )
                if not alike:
                    entry.pop(RESIDUAL, None)  # It holds further digits of the old dtype.
                stored = {n: (s.format, before.order) for n, s in old.states.items() if n in entry}
                entries[index] = state.fit(self.device, new, entry, stored)
        return entries


def _differ(given: Mapping[str, Any], known: Mapping[str, Any]) -> bool:
    try:
        return given != known
    except ValueError:  # Someone has put in an array, whose comparison has no truth value.
        return True
