"""Keeping `optimizer.state` true: real tensors that view the state, which others may replace.

torch's distributed wrappers and checkpoints read and write `state` directly. Were it a copy,
or empty, a resume through them would be silently wrong.
"""

import sys
import weakref
from collections.abc import Iterable, KeysView, Mapping, MutableMapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch.utils import dlpack

from clopt._devices.device import Buffer
from clopt._errors import DeviceError
from clopt._optim.adapter import LAYOUT, StateArray, saved_layout, step_dtype
from clopt._tensors.layout import dense_strides
from clopt._tensors.view import View
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views

State = MutableMapping[torch.Tensor, Any]
Where = tuple[StateArray, View]


def _entries(state: State) -> list[dict[str, Any]]:
    return [entry for entry in state.values() if isinstance(entry, dict)]


def _members(state: State) -> list[object]:
    return list(chain(state, *map(dict.values, _entries(state))))


def _references(objects: Iterable[object]) -> set[int]:
    """How many there are to each, beside the one that the iterable holds."""
    (least,) = map(sys.getrefcount, [object()])
    return {count - least for count in set(map(sys.getrefcount, objects))}


class VisibleState:
    """Checking every tensor would cost more than a step, so it is done only if one could change.

    That takes a reference: one that was just handed out, or one that someone has kept.
    """

    def __init__(
        self, optimizer: Any, keys: set[str], arenas: Mapping[Buffer, torch.Tensor]
    ) -> None:
        """`keys` are those that are ours in an entry."""
        self._optimizer, self._keys, self._arenas = optimizer, keys, arenas
        # For each weight and key: where the state is, the tensor for it, and that one's facts.
        self._shown: dict[int, dict[str, tuple[Where, torch.Tensor, object]]] = {}
        self._watched: tuple[list[object], list[torch.Tensor], views.Watch] | None = None
        self._counts: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []
        self.complete: set[int] = set()  # A step adds nothing to these entries.
        self.within_reach = True  # of anyone else

    @property
    def shown(self) -> KeysView[int]:
        return self._shown.keys()

    def _state(self) -> State:
        """Not through the attribute, which would count as handing it out."""
        state: State = self._optimizer.__dict__["state"]
        return state

    def has_entry(self, frozen: Sequence[torch.Tensor]) -> bool:
        return self.within_reach and any(map(self._state().get, frozen))

    def own_part(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        return {key: views.local(value) for key, value in entry.items() if key in self._keys}

    def replaced(self, params: Sequence[torch.Tensor]) -> dict[int, dict[str, Any]]:
        """The entries in which someone has added, removed, replaced or reshaped a tensor."""
        if not self.within_reach:
            return {}
        if self._watched:
            members, tensors, watch = self._watched
            if views.identical(_members(self._state()), members) and watch.unchanged(tensors):
                self.within_reach = not self._ours_alone(tensors)
                return {}
        self._watched, found, state = None, {}, self._state()
        for index, param in enumerate(params):
            entry, shown = state.get(param, {}), self._shown.get(index, {})
            if entry.keys() & self._keys != shown.keys() or not all(
                entry[key] is tensor and views.facts(views.local(tensor)) == facts
                for key, (_, tensor, facts) in shown.items()
            ):
                found[index] = self.own_part(entry)
        if not found:
            tensors = [
                views.local(t) for shown in self._shown.values() for _, t, _ in shown.values()
            ]
            self._watched = _members(state), tensors, views.Watch(tensors)
        return found

    def _ours_alone(self, tensors: list[torch.Tensor]) -> bool:
        """Whether each has only its known holders. A local variable would be one more."""
        return (
            _references([self._state()]) == {1}  # the optimizer
            and _references(_entries(self._state())) <= {1}  # the state
            and _references(tensors) <= {3}  # its entry, `_shown`, and the members
            # A DTensor's part has holders of its own.
            and not any(map(views.is_distributed, self._state()))
        )

    def show(
        self, params: Sequence[torch.Tensor], arrays: Mapping[int, Mapping[str, Where]]
    ) -> None:
        self._watched, self.within_reach, state = None, True, self._state()
        for index, entry in arrays.items():
            param, before, shown = params[index], self._shown.get(index, {}), {}
            for key, where in entry.items():
                if key == LAYOUT:  # Anew, as a loader may have written into the last.
                    tensor = torch.from_numpy(saved_layout(where[1].layout))
                    shown[key] = where, tensor, views.facts(tensor)
                elif key in before and before[key][0] == where:
                    shown[key] = before[key]
                else:
                    tensor = self._tensor(*where)
                    visible = sharding.like(param, tensor) if where[0].per == 1 else tensor
                    shown[key] = where, visible, views.facts(tensor)
            others = {k: v for k, v in state.get(param, {}).items() if k not in self._keys}
            if shown or others:
                state[param] = {key: tensor for key, (_, tensor, _) in shown.items()} | others
            else:
                state.pop(param, None)
            if shown:
                self._shown[index] = shown
            else:
                self._shown.pop(index, None)

    def count_on_host(self, step: Any) -> torch.Tensor:
        """A step count as torch's optimizers want it. It stays as live as the moments beside it."""
        count = torch.tensor(int(step), dtype=getattr(torch, step_dtype(int(step))), device="cpu")
        if isinstance(step, torch.Tensor) and step.dtype == torch.int64:
            self._counts.append((weakref.ref(count), step))
        return count

    def has_kept_counts(self) -> bool:
        if self._counts:
            self._counts = [(ref, step) for ref, step in self._counts if ref() is not None]
        return bool(self._counts)

    def update_counts(self) -> None:
        if alive := [(count, step) for ref, step in self._counts if (count := ref()) is not None]:
            values = torch.stack([step for _, step in alive]).tolist()  # One wait, not one each.
            for (count, _), value in zip(alive, values, strict=True):
                count.fill_(value)

    def _tensor(self, array: StateArray, view: View) -> torch.Tensor:
        dtype = views.TORCH_DTYPES.get(array.dtype, torch.int64)  # A counter starts with its step.
        if view.span:
            raise DeviceError("the state of a weight does not fit one buffer; split the weight")
        if not array.nbytes:
            return next(iter(self._arenas.values())).new_empty(array.shape, dtype=dtype)
        memory = self._arenas[view.memory[0]][view.offset :][: array.nbytes]
        # A storage of its own, so that saving or sharing this tensor leaves the arena alone.
        memory = dlpack.from_dlpack(dlpack.to_dlpack(memory))  # type: ignore[attr-defined]
        return memory.view(dtype).as_strided(array.shape, dense_strides(array.shape, array.order))
