"""`optimizer.state`: real tensors that view the core's state, and that anyone may replace.

torch's distributed wrappers and checkpoints read and write `state` directly. If it were a copy,
or empty, a resume through them would be silently wrong. So once anyone has read or saved it, every
step looks for replaced tensors.
"""

import copy
import weakref
from collections import UserDict
from collections.abc import KeysView, Mapping, MutableMapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import dlpack

from clopt._checkpoint import load
from clopt._checkpoint.save import step_dtype
from clopt._optim.clipping import StepResult
from clopt._params import state as core_state
from clopt._params.param import LAYOUT, RESIDUAL, Param, StateArray
from clopt._params.params import Params
from clopt._tensors.layout import dense_strides
from clopt._tensors.view import View
from clopt.torch import _views as views
from clopt.torch._backends.base import TorchBackend
from clopt.torch._sharding import tensors as sharding

State = MutableMapping[torch.Tensor, Any]


class UnreadState(UserDict[torch.Tensor, Any]):
    """Holds `optimizer.state` in the optimizer's `__dict__`, until the attribute is first read.

    Nobody can replace a tensor that they have not seen, so until then steps need not look. It is
    a mapping itself, for code that goes to the `__dict__`, and then notes that it was read.
    """

    def __init__(self, entries: State) -> None:
        self.entries, self.was_read = entries, False

    @property
    def data(self) -> State:  # type: ignore[override]
        self.was_read = True
        return self.entries

    def __getitem__(self, weight: torch.Tensor) -> Any:
        return self.data[weight]  # It is a defaultdict.

    def copy(self) -> Any:
        return copy.copy(self.data)


class _Shown(NamedTuple):
    """One tensor of an entry."""

    source: tuple[StateArray, View] | None  # the core's array that it views
    tensor: torch.Tensor
    facts: tuple[object, ...]  # as it was shown


class _Snapshot:
    """Tells quickly whether `state` holds the same objects, and `tensors` have the same facts."""

    def __init__(self, state: State, tensors: list[torch.Tensor]) -> None:
        entries = [entry for entry in state.values() if isinstance(entry, dict)]
        self._state, self._tensors, self._watch = state, tensors, views.Watch(tensors)
        self._dict_views: list[Any] = [state.keys(), state.values(), *map(dict.values, entries)]
        self._members = list(chain.from_iterable(self._dict_views))

    def matches(self, state: State) -> bool:
        members = list(chain.from_iterable(self._dict_views))
        same = state is self._state and views.identical(members, self._members)
        return same and self._watch.unchanged(self._tensors)


class VisibleState:
    def __init__(
        self, params: Params, weights: Sequence[torch.Tensor], backend: TorchBackend
    ) -> None:
        self._params, self._weights, self._backend = params, weights, backend
        self._arenas = backend.arenas
        self._earlier: list[tuple[int, str, StorageWeakRef]] = []  # tensors that were once shown
        self._own_keys = {"step", RESIDUAL, LAYOUT, *load.keys_of(params.declaration)}
        self._shown: dict[int, dict[str, _Shown]] = {}
        self._snapshot: _Snapshot | None = None  # from when nothing was found replaced
        self._counts: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []
        self._complete: set[int] = set()  # A step adds nothing to these weights' entries.

    @property
    def shown(self) -> KeysView[int]:
        """The weights that have an entry."""
        return self._shown.keys()

    def own_part(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """The entry without what a user keeps in it beside the optimizer's state."""
        return {key: views.local(value) for key, value in entry.items() if key in self._own_keys}

    def users_part(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """The rest of the entry."""
        return {key: value for key, value in entry.items() if key not in self._own_keys}

    def replaced(self, state: State) -> dict[int, dict[str, Any]]:
        """The entries in which someone has added, removed, replaced or reshaped a tensor."""
        if self._snapshot and self._snapshot.matches(state):
            return {}
        self._snapshot = None
        indices = (k for k in range(len(self._weights)) if self.is_replaced(state, k))
        found = {k: self.own_part(state.get(self._weights[k], {})) for k in indices}
        if not found:
            tensors = [
                views.local(s.tensor) for each in self._shown.values() for s in each.values()
            ]
            self._snapshot = _Snapshot(state, tensors)
        return found

    def is_replaced(self, state: State, index: int) -> bool:
        """Whether `replaced` would list this weight."""
        entry, shown = state.get(self._weights[index], {}), self._shown.get(index, {})
        return entry.keys() & self._own_keys != shown.keys() or not all(
            entry[key] is tensor and views.facts(views.local(tensor)) == facts
            for key, (_, tensor, facts) in shown.items()
        )

    def viewed_elsewhere(
        self, state: State, loading: Mapping[int, Mapping[str, Any]]
    ) -> set[tuple[int, str]]:
        """The index and key of each array that a load would overwrite while someone views it.

        Those need new memory. All others are loaded in place, so that memory does not double.
        """
        self._forget_dead_counts()
        overwritten = self._overwritten(loading)
        untouched = [k for k in {k for k, _ in overwritten} if not self.is_replaced(state, k)]
        # Let go of the tensors, and show new ones. The old ones then die unless someone has them.
        self._snapshot, gone = None, _Shown(None, torch.empty(0), ())
        for index, key in overwritten:
            storage = StorageWeakRef(views.local(self._shown[index][key].tensor).untyped_storage())
            self._earlier.append((index, key, storage))
            self._shown[index][key] = gone
        self.show(state, untouched)
        self._earlier = [each for each in self._earlier if not each[2].expired()]
        viewed = overwritten & {(index, key) for index, key, _ in self._earlier}
        return {(index, "counter" if key == "step" else key) for index, key in viewed}

    def _overwritten(self, loading: Mapping[int, Mapping[str, Any]]) -> set[tuple[int, str]]:
        """The arrays that are not loaded from themselves, as a distributed checkpoint's are."""
        counted = {id(ref()): step for ref, step in self._counts}

        def is_itself(value: object, shown: _Shown) -> bool:
            tensor = counted.get(id(value), value)
            return isinstance(tensor, torch.Tensor) and views.facts(tensor)[:3] == shown.facts[:3]

        return {
            (index, key)
            for index, entry in loading.items()
            for key, shown in self._shown.get(index, {}).items()
            if key != LAYOUT and not is_itself(entry.get(key), shown)
        }

    def show(self, state: State, indices: Sequence[int]) -> None:
        """Give these weights entries for all their state that holds a value. This waits."""
        if not indices:
            return
        self._snapshot, params = None, [self._params.all[index] for index in indices]
        with self._params.reading():
            held = core_state.held(self._params.device, params)
        for param, (step, keys) in zip(params, held, strict=True):
            weight, shown = self._weights[param.index], self._entry(param, step, keys)
            others = self.users_part(state.get(weight, {}))
            if shown or others:
                state[weight] = {key: each.tensor for key, each in shown.items()} | others
            else:
                state.pop(weight, None)
            if shown:
                self._shown[param.index] = shown
            else:
                self._shown.pop(param.index, None)

    @torch.inference_mode(False)  # Tensors that are made in that mode could not be edited later.
    def _entry(self, param: Param, step: int, keys: list[str]) -> dict[str, _Shown]:
        if not (step or keys):
            return {}
        before, entry = self._shown.get(param.index, {}), {}
        for key in ("step", *keys):
            array, view = source = param.arrays["counter" if key == "step" else key]
            if key in before and before[key].source == source:
                entry[key] = before[key]
                continue
            tensor, weight = self._tensor(array, view), self._weights[param.index]
            visible = sharding.visible(weight, param, key, tensor)
            entry[key] = _Shown(source, visible, views.facts(views.local(visible)))
        if param.is_packed(keys):
            # A new one each time, as a loader may have written into the last.
            tensor = torch.from_numpy(core_state.saved_layout(param.weight.layout))
            entry[LAYOUT] = _Shown(None, tensor, views.facts(tensor))
        return entry

    def _tensor(self, array: StateArray, view: View) -> torch.Tensor:
        dtype = views.TORCH_DTYPES.get(array.dtype, torch.int64)  # A counter starts with its step.
        if not array.nbytes:
            return next(iter(self._arenas.values())).new_empty(array.shape, dtype=dtype)
        memory = self._arenas[view.memory[0]][view.offset :][: array.nbytes]
        # A storage of its own, so that saving or sharing this tensor leaves the arena alone.
        memory = dlpack.from_dlpack(dlpack.to_dlpack(memory))  # type: ignore[attr-defined]
        return memory.view(dtype).as_strided(array.shape, dense_strides(array.shape, array.order))

    def show_step(self, state: State, indices: Sequence[int], result: StepResult) -> None:
        """After a step: show the state of weights for which it was the first."""
        if not self._complete.issuperset(indices):
            self.show(state, growing := [k for k in indices if k not in self._complete])
            self._complete.update(() if result._was_skipped() else growing)
        if self._counts:
            self.update_counts()

    def show_change(self, state: State, indices: Sequence[int]) -> None:
        """After a load or a change of format: show the new state, and free the old."""
        self.show(state, indices)
        self._complete.clear()
        arrays = [array for param in self._params.all for array in param.arrays.values()]
        in_use = {buffer for _, view in arrays for buffer in view.memory}
        for buffer in self._arenas.keys() - in_use:
            del self._arenas[buffer]

    @torch.inference_mode(False)
    def count_on_host(self, step: Any) -> torch.Tensor:
        """A step count for a state dict, in the form that torch's optimizers want.

        The moments in a state dict follow later steps, so `update_counts` makes this follow too.
        """
        count = torch.tensor(int(step), dtype=getattr(torch, step_dtype(int(step))), device="cpu")
        if isinstance(step, torch.Tensor) and step.dtype == torch.int64:
            self._counts.append((weakref.ref(count), step))
        return count

    def update_counts(self) -> None:
        """Update the counts of the state dicts that are still alive. If there are any, it waits."""
        self._forget_dead_counts()
        if alive := [(count, step) for ref, step in self._counts if (count := ref()) is not None]:
            self._backend.settle_state()
            values = torch.stack([step for _, step in alive]).tolist()  # One wait, not one each.
            for (count, _), value in zip(alive, values, strict=True):
                count.fill_(value)

    def _forget_dead_counts(self) -> None:
        self._counts = [(ref, step) for ref, step in self._counts if ref() is not None]
