"""Keeping `optimizer.state` true: real tensors that view the state, which others may replace.

torch's distributed wrappers and checkpoints read and write `state` directly. Were it a copy,
or empty, a resume through them would be silently wrong.
"""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch.utils import dlpack

from clopt._errors import DeviceError
from clopt._launch.layout import dense_strides
from clopt._optim import entries, restore
from clopt._optim.members import RESIDUAL, Member
from clopt._optim.recipe import all_states
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._binding import Binding

State = MutableMapping[torch.Tensor, Any]


def _fingerprint(state: State) -> list[int]:
    values = [entry.values() for entry in state.values() if isinstance(entry, dict)]
    return list(map(id, chain(state, *values)))


class Window:
    def __init__(self, binding: Binding) -> None:
        self._binding, self._residence = binding, binding.residence
        self._roster = binding.core._engine.roster
        self._shown: list[dict[str, Any]] = [{} for _ in binding.params]
        self._fingerprint: list[int] | None = None
        # `.data =` and `share_memory_()` give a tensor other memory, and leave it the same object.
        self._tensors: list[torch.Tensor] = []
        self._addresses: list[int] = []
        names = all_states(self._roster.declaration)
        self._keys = {"step", RESIDUAL, *names, *(f"{name}_scale" for name in names)}
        self._version = self._roster.version
        self._incomplete = set(range(len(binding.params)))  # A step may yet add to these.

    def adopt(self, state: State, about: Mapping[int, Any] | None = None) -> None:
        """Take up the entries that someone replaced. If one does not fit, none is taken.

        `about` has what a checkpoint says of each weight, by the weight's id.
        """
        addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if _fingerprint(state) == self._fingerprint and addresses == self._addresses:
            return
        triples = zip(self._tensors, addresses, self._addresses, strict=True)
        moved = {id(tensor) for tensor, now, before in triples if now != before}
        roster, members, fitted = self._roster, list(self._roster.members), {}
        for index, (param, shown) in enumerate(zip(self._binding.params, self._shown, strict=True)):
            entry = {key: value for key, value in state.get(param, {}).items() if key in self._keys}
            if entry.keys() == shown.keys() and all(
                entry[key] is tensor and id(tensor) not in moved for key, tensor in shown.items()
            ):
                continue
            member = members[index]
            # Someone may still hold the tensors that were shown, so their memory is left alone.
            member = replace(member, places={}) if shown else member
            members[index], fitted[index] = restore.accept(
                roster,
                member,
                roster.groups[member.group].structure,
                {key: views.local(value) for key, value in entry.items()},
                (about or {}).get(id(param)),
            )
        if fitted:
            roster.allocate(members)
            with self._residence.turn():
                entries.write(roster.stream, [members[k] for k in fitted], list(fitted.values()))
            roster.commit(members)
        self._show(state, fitted)

    def update(self, state: State, grads: Sequence[object] = (), applied: bool = True) -> None:
        """Show the state that has come to exist, or has moved."""
        stepped = [k for k in self._incomplete if grads[k] is not None] if grads else []
        if stepped or self._version != self._roster.version:
            self._show(state, stepped)
            self._incomplete -= set(stepped if applied else ())

    @property
    def complete(self) -> bool:
        return not self._incomplete

    def _show(self, state: State, indices: Iterable[int]) -> None:
        members = self._roster.members
        if self._version != self._roster.version:
            indices = self._incomplete = set(range(len(members)))
            used = {b for m in members for _, place in m.places.values() for b in place.buffers}
            for buffer in self._residence.arenas.keys() - used:
                del self._residence.arenas[buffer]
            self._version = self._roster.version
        indices = sorted(indices)
        with self._residence.turn():
            counters = entries.counters(self._roster.stream, [members[k] for k in indices])
        for index, counter in zip(indices, counters, strict=True):
            member, param = members[index], self._binding.params[index]
            keys = [
                name + plane.suffix
                for name, kept in member.states.items()
                for plane in kept.format.planes
                if counter["held"] >> kept.bit & 1
            ]
            keys += [RESIDUAL] if RESIDUAL in member.places and counter["step"] else []
            shown = {key: self._view(member, key, param) for key in keys}
            if shown or counter["step"]:
                shown = {"step": self._view(member, "counter", param), **shown}
            others = {k: v for k, v in state.get(param, {}).items() if k not in self._keys}
            if shown or others:
                state[param] = shown | others
            else:
                state.pop(param, None)
            self._shown[index] = shown
        self._fingerprint = _fingerprint(state)
        self._tensors = [tensor for shown in self._shown for tensor in shown.values()]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))

    def _view(self, member: Member, key: str, param: torch.Tensor) -> torch.Tensor:
        stored, place = member.places[key]
        dtype = views.TORCH_DTYPES.get(stored.dtype, torch.int64)  # A counter starts with its step.
        if place.span:
            raise DeviceError(
                f"the state of {member.weight.label} does not fit one buffer; split it"
            )
        if stored.nbytes:
            memory = self._residence.arenas[place.buffers[0]][place.offset :][: stored.nbytes]
            # A storage of its own, so that saving or sharing this tensor leaves the arena alone.
            memory = dlpack.from_dlpack(dlpack.to_dlpack(memory))  # type: ignore[attr-defined]
            view = memory.view(dtype).as_strided(
                stored.shape, dense_strides(stored.shape, stored.order)
            )
        else:
            device = next(iter(self._residence.arenas.values())).device
            view = torch.empty(stored.shape, dtype=dtype, device=device)
        return sharding.like(param, view) if stored.per == 1 else view
