"""An optimizer's weights, groups and state, and the changes that they can go through."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from clopt._dtypes import arithmetic
from clopt._launch import arena
from clopt._launch.batch import Batch
from clopt._launch.overlap import Occupied
from clopt._launch.stream import Stream
from clopt._launch.tensors import Tensor, describe
from clopt._optim import entries, members
from clopt._optim.declare import Declaration
from clopt._optim.groups import Group, split_params
from clopt._optim.members import Member
from clopt._optim.recipe import Structure, kept_as, recipe_of, structure_of

TIED_WEIGHTS = "list a tied weight once, and add its gradients together"


class Roster:
    """Each change is checked and allocated first, so one that fails leaves all as it was."""

    def __init__(self, declaration: Declaration, stream: Stream, allocate: arena.Allocate) -> None:
        self.declaration, self.stream, self._allocate = declaration, stream, allocate
        self.groups: list[Group] = []
        self.live: list[dict[str, Any]] = []  # the list that users see and edit
        self.members: list[Member] = []
        self.version = 0  # Plans made for an earlier one are void.
        self.names: dict[str, int] | None = None  # if every weight has one
        # Where a framework shares the state's memory, this borrows it for a conversion.
        self.turn: Callable[[], AbstractContextManager[None]] = nullcontext
        self.weights = Batch(stream)
        self.occupied = Occupied()

    def add(self, groups: Sequence[Group]) -> None:
        added: list[Member] = []
        for number, group in enumerate(groups, len(self.groups)):
            offered = tuple(group.numbers(0))
            for name, array in zip_longest(group.names, group.arrays):
                index = len(self.members) + len(added)
                label = f"params[{index if name is None else name!r}]"
                weight = self._weight(label, array)
                recipe = recipe_of(self.declaration, group.structure, offered, weight.layout)
                states = {kept.name: kept for kept in recipe.states}
                added.append(Member(weight, name, number, index, recipe, states))
        everyone = self.members + added
        names: dict[str, int] = {}
        for index, member in enumerate(everyone):
            if member.name is not None and names.setdefault(member.name, index) != index:
                raise ValueError(f"two weights are named {member.name!r}; rename one")
        weights, occupied = self._placed(everyone)
        members.allocate(added, self._allocate, self.stream.profile)
        self.groups += groups
        self.live += [group.live for group in groups]
        self.weights, self.occupied = weights, occupied
        self.names = names if len(names) == len(everyone) else None
        self.commit(everyone)

    def move(self, arrays: Sequence[Any]) -> None:
        """Follow weights that their framework has put in other memory, laid out as before."""
        everyone = [
            replace(member, weight=self._weight(member.weight.label, array))
            for member, array in zip(self.members, arrays, strict=True)
        ]
        self.weights, self.occupied = self._placed(everyone)
        self.commit(everyone)

    def _weight(self, label: str, array: object) -> Tensor:
        weight = describe(self.stream, label, array, writes=True)
        if not weight.layout.dense:
            raise ValueError(f"{label} has gaps between its elements; pass a dense copy")
        return weight

    def _placed(self, everyone: Sequence[Member]) -> tuple[Batch, Occupied]:
        occupied = Occupied((member.weight for member in everyone), TIED_WEIGHTS)
        weights = Batch(self.stream)
        for member in everyone:
            weights.add(member.weight, writes=True)
        return weights, occupied

    def commit(self, everyone: list[Member]) -> None:
        self.members = everyone
        self.widest = arithmetic(*{member.weight.layout.dtype for member in everyone})
        self.version += 1

    def follow_edits(self) -> bool:
        """Take up what the user changed in `param_groups`. True if there was anything."""
        if len(self.live) != len(self.groups):
            raise ValueError("param_groups cannot grow or shrink by an edit; use add_param_group")
        for group, live in zip(self.groups, self.live, strict=True):
            group.live = live
        edits = {k: found for k, group in enumerate(self.groups) if (found := group.edits())}
        if not edits:
            return False
        if any(
            structure_of(self.declaration, options) != self.groups[k].structure
            for k, options in edits.items()
        ):
            revised = self.revised(edits)
            self.allocate(revised)
            with self.turn():
                for old, new in zip(self.members, revised, strict=True):
                    if any(new.places.get(key) != had for key, had in old.places.items()):
                        (entry,) = entries.read(self.stream, [old])
                        entries.write(self.stream, [new], [entries.fit(self.stream, new, entry)])
            self.commit(revised)
        for k, options in edits.items():
            self.groups[k].adopt(options)
        return True

    def revised(self, edits: Mapping[int, Mapping[str, Any]]) -> list[Member]:
        """The members as they would be under these groups' new options, before allocation."""
        changes = {
            k: (structure_of(self.declaration, options), tuple(self.groups[k].numbers(0)))
            for k, options in edits.items()
        }
        return [
            self._revise(m, *changes[m.group]) if m.group in changes else m for m in self.members
        ]

    def _revise(self, member: Member, structure: Structure, offered: tuple[str, ...]) -> Member:
        layout = member.weight.layout
        recipe = recipe_of(self.declaration, structure, offered, layout)
        names = [*member.states, *(kept.name for kept in recipe.states)]
        states = {name: kept_as(self.declaration, structure, name, layout.dtype) for name in names}
        return replace(member, recipe=recipe, states=states, places=dict(member.places))

    def allocate(self, revised: Sequence[Member]) -> None:
        members.allocate(revised, self._allocate, self.stream.profile)

    def aligned(self, grads: Any) -> list[Any]:
        """Gradients in the order of the weights, with None for those that are absent."""
        if not isinstance(grads, Mapping):
            arrays = grads if type(grads) is list else split_params(grads, "grads")
            if len(arrays) != len(self.members):
                raise ValueError(
                    f"got {len(arrays)} gradients for {len(self.members)} weights; "
                    "pass None for a weight that has none"
                )
            return arrays
        if self.names is None:
            raise TypeError("grads is a mapping, but the weights have no names; pass a sequence")
        if not grads.keys() <= self.names.keys():
            unknown = next(name for name in grads if name not in self.names)
            raise ValueError(f"grads[{unknown!r}] matches no weight; check its name")
        return list(map(grads.get, self.names))
