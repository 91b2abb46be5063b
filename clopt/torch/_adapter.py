"""Between a torch optimizer's tensors, groups and state, and the core that steps them."""

import copy
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from clopt._devices.choice import host_queue
from clopt._devices.device import Buffer, Device
from clopt._devices.opencl import Queue, device_of
from clopt._optim.adapter import FROZEN, GLOBAL, STORAGE, Adapter, Checkpoint, Param, defaults_of
from clopt._tensors.layout import Layout
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._state import VisibleState

# In the first group, as JSON: what belongs to no tensor. Only groups and tensors' own state
# survive torch's distributed checkpoints.
HEADER = "clopt"

Groups = Sequence[dict[str, Any]]
Grads = Sequence[torch.Tensor | None]


def all_params(groups: Groups) -> list[torch.Tensor]:
    return [param for group in groups for param in group["params"]]


def _names_of(groups: Groups) -> list[str | None]:
    return [
        n for group in groups for n in group.get("param_names") or [None] * len(group["params"])
    ]


def labels_of(groups: Groups) -> list[str]:
    return [f"params[{k if name is None else name!r}]" for k, name in enumerate(_names_of(groups))]


def trained_among(params: Sequence[torch.Tensor], state: Mapping[Any, Any]) -> list[int]:
    return [
        k for k, p in enumerate(params) if p.requires_grad or p.grad is not None or state.get(p)
    ]


def _plain(value: Any) -> Any:
    """torch's schedulers may keep a number in a tensor, or a pair in a list, and edit it there."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return value.item() if isinstance(value, torch.Tensor) else value


class TorchAdapter(Adapter):
    """For CPU tensors, stepped where they are. Its subclasses are the other two ways.

    Call it with autograd off. Indices count all the optimizer's tensors, frozen or not.
    """

    def __init__(
        self, optimizer: Any, device: torch.device, trained: Sequence[int], options: dict[str, Any]
    ) -> None:
        self._optimizer, self._torch_device = weakref.proxy(optimizer), device
        self._options = tuple(defaults_of(optimizer._kind._declaration))
        self._opencl = device_of(self._queue(options["queue"]))
        self._arenas: dict[Buffer, torch.Tensor] = {}  # the state's, and the same bytes for torch
        self._lent, self._header = False, None
        groups = optimizer.param_groups
        self.tensors, self._names = all_params(groups), _names_of(groups)
        self._sizes = [len(group["params"]) for group in groups]
        # For each weight that is trained: its facts as the core has it, and its memory. A weight
        # that torch moves leaves that behind, still valid and still ours.
        self._trained: dict[int, tuple[object, Any]] = {}
        self._sharded: dict[int, Any] = {}  # the arrays of such weights, by their ids
        self._watched: tuple[list[int], list[torch.Tensor], list[torch.Tensor], object] | None = (
            None
        )
        self._grad_arrays: dict[int, tuple[int, object, Layout, Any]] = {}
        self.whole_model = optimizer._zero is None and 0 < len(trained) == len(self.tensors)
        arrays = self._take(trained)
        own, first = [], 0
        for group in groups:
            own.append(self._group(group, arrays, first))
            first += len(group["params"])
            if isinstance(own[-1]["lr"], float):  # A scheduler may have run past its end.
                own[-1]["lr"] = max(own[-1]["lr"], 0.0)
        self.create(optimizer._kind, own, **options | {"queue": self._opencl.queue})
        self.visible = VisibleState(self.state_keys(), self._arenas)
        self._find_ranks()
        self._taken(arrays)

    # Following the weights

    def follow_weights(self) -> bool:
        """False if they have changed too much to be followed."""
        groups, state = self._optimizer.param_groups, self._optimizer.state
        ids = [*map(id, all_params(groups)), *[len(group["params"]) for group in groups]]
        if self._watched:
            before, trained, frozen, facts = self._watched
            thawed = any(param.grad is not None or state.get(param) for param in frozen)
            if ids == before and not thawed and facts == self._facts(trained):
                return True
        self._watched = None
        count = len(self.core.param_groups)
        known = list(map(id, self.tensors[: sum(self._sizes[:count])]))
        sizes = [len(group["params"]) for group in groups[:count]]
        if list(map(id, all_params(groups[:count]))) != known or sizes != self._sizes[:count]:
            return False
        changed = [
            k
            for k, param in enumerate(self.tensors[: len(known)])
            if (
                self._trained[k][0] != views.facts([views.local(param)])
                if k in self._trained
                else param.grad is not None or state.get(param)
            )
        ]
        if self._trained.keys() & changed & self.visible.replaced(state, self.tensors).keys():
            return False  # Someone has fitted the state to the new weight, or will be told to.
        if not (self._hand_over(changed) and all(map(self._add, groups[count:]))):
            return False
        trained = [self.tensors[k] for k in self._trained]
        frozen = [param for k, param in enumerate(self.tensors) if k not in self._trained]
        self._watched = ids, trained, frozen, self._facts(trained)
        return True

    def add_last_group(self) -> bool:
        """The short way, which does not look at the other groups. False if that will not do."""
        groups = self._optimizer.param_groups
        return len(groups) == len(self.core.param_groups) + 1 and self._add(groups[-1])

    def _add(self, group: dict[str, Any]) -> bool:
        count = len(self.core.param_groups)
        first, self._watched = sum(self._sizes[:count]), None
        for index in range(first, len(self.tensors)):  # An earlier attempt may have failed.
            self._trained.pop(index, None)
        self._sizes[count:], self.tensors[first:] = [len(group["params"])], group["params"]
        self._names[first:] = _names_of([group])
        trained = [first + k for k in trained_among(group["params"], self._optimizer.state)]
        if not self._on_device(trained):
            return False
        try:
            arrays = self._take(trained)
            self.add_group(self._group(group, arrays, first))
        except Exception:
            for index in trained:
                self._trained.pop(index, None)
            del self._sizes[count:], self.tensors[first:], self._names[first:]
            raise
        self._taken(arrays)
        return True

    def _hand_over(self, indices: Sequence[int]) -> bool:
        if not self._on_device(indices):
            return False
        self.set_weights(arrays := self._take(indices))
        self._taken(arrays)
        return True

    def _on_device(self, indices: Iterable[int]) -> bool:
        return all(views.local(self.tensors[k]).device == self._torch_device for k in indices)

    def _take(self, indices: Sequence[int]) -> dict[int, Any]:
        """These weights, checked, as arrays. Until `_taken`, they count as changed."""
        weights = {index: views.local(self.tensors[index]) for index in indices}
        for index, weight in weights.items():
            views.require_plain(label := self._label(index), weight)
            if not views.layout(weight).dense:
                raise ValueError(f"{label} has gaps, or elements that overlap; pass a dense copy")
            if weight.device != self._torch_device:
                raise ValueError(
                    f"{label} is on {weight.device} and {self._label(indices[0])} on "
                    f"{self._torch_device}; give each device an optimizer of its own"
                )
        self._trained |= {k: (None, self._trained.get(k, (None, None))[1]) for k in indices}
        arrays = self._arrays(weights) if weights else {}
        sharded = [arrays[k] for k in indices if sharding.is_sharded(self.tensors[k])]
        self._sharded |= {id(array): array for array in sharded}
        if indices and hasattr(self, "core"):
            self._find_ranks()
        return arrays

    def _taken(self, indices: Iterable[int]) -> None:
        for index in indices:
            weight = views.local(self.tensors[index])
            self._trained[index] = views.facts([weight]), weight.untyped_storage()
        self.visible.expect(indices)

    def _find_ranks(self) -> None:
        if self.takes_norm:
            trained = [self.tensors[index] for index in self._trained]
            self.sum_across = sharding.sum_across(trained, self._optimizer._zero)

    def _facts(self, params: list[torch.Tensor]) -> object:
        plain = not params or set(map(type, params)).isdisjoint([DTensor])
        return views.facts(params if plain else list(map(views.local, params)))

    def _label(self, index: int) -> str:
        return f"params[{index if self._names[index] is None else self._names[index]!r}]"

    def _group(
        self, group: dict[str, Any], arrays: Mapping[int, Any], first: int
    ) -> dict[str, Any]:
        params = [arrays.get(first + k, FROZEN) for k in range(len(group["params"]))]
        return {name: _plain(group[name]) for name in self._options} | {"params": params}

    # Following the groups and the state

    def follow_options(self) -> None:
        for group, own in zip(self._optimizer.param_groups, self.core.param_groups, strict=True):
            self._optimizer._refuse_global(group)
            own.update({name: _plain(group[name]) for name in self._options})

    def follow_state(self, inherits: bool = False) -> None:
        """Take in the entries that someone replaced. If one does not fit, none is taken."""
        replaced = self.visible.replaced(self._optimizer.state, self.tensors)
        header = self._optimizer.param_groups[0].get(HEADER)
        loaded = isinstance(header, str) and (inherits or self._all_of(replaced))
        if replaced or (loaded and header != self._header):
            progress = self.progress_in(header) if loaded else None
            self._load(Checkpoint(replaced, progress))
        elif header != self._header or header is None:
            self._show_header()

    def settle_header(self) -> str:
        """The header that goes with the state as it stands, taken in or not."""
        group = self._optimizer.param_groups[0]
        if group.get(HEADER) != self._header:
            replaced = self.visible.replaced(self._optimizer.state, self.tensors)
            if not (isinstance(group.get(HEADER), str) and self._all_of(replaced)):
                self._show_header()
        return str(group[HEADER])

    def _all_of(self, replaced: Mapping[int, Any]) -> bool:
        """Whether this is a load by hand, as ZeRO's is. Only then does the header count."""
        return not self.tensors or (
            any(replaced.values()) and self.visible.shown <= replaced.keys()
        )

    def _show_header(self) -> None:
        self._optimizer.param_groups[0][HEADER] = self._header = self.header()

    def load_state_dict(self, state_dict: Any) -> None:
        optimizer, others = self._optimizer, {}
        if isinstance(state_dict, Mapping) and isinstance(
            state := state_dict.get("state"), Mapping
        ):
            # torch lets a user keep more in `state`, beside the entries and inside them.
            others = {k: v for k, v in state.items() if not isinstance(v, Mapping | None)}
            others = {k: v for k, v in others.items() if not str(k).isdigit()}
            state_dict = {
                **state_dict,
                "state": {k: v for k, v in state.items() if k not in others},
            }
        saved = self.match(state_dict)
        entries = {index: self.visible.own_part(entry) for index, entry in saved.entries.items()}
        thawing = [
            index for index, entry in entries.items() if entry and index not in self._trained
        ]
        self._watched = None
        if not self._hand_over(thawing):
            self._take([*self._trained, *thawing])  # This names the one on another device.
        for index, entry in saved.entries.items():
            if extra := {key: value for key, value in entry.items() if key not in entries[index]}:
                others[self.tensors[index]] = extra
        actions: list[Any] = [optimizer.state.clear, partial(optimizer.state.update, others)]
        for group, own, its in zip(
            optimizer.param_groups, self.core.param_groups, saved.groups, strict=True
        ):
            own.update({name: _plain(group[name]) for name in self._options})
            kept = {
                "params",
                "param_names",
                HEADER,
                *STORAGE,
                *GLOBAL,
                *["lr"] * callable(group["lr"]),
            }
            options = {k: copy.deepcopy(v) for k, v in its.items() if k not in kept}
            actions.append(partial(group.update, options))
        self._load(saved._replace(entries=entries), *actions)

    def _load(self, saved: Checkpoint, *also: Any) -> None:
        self.load(saved, [*also, self._show_header], spare=self.visible.shown)

    # Stepping

    def step(self, grad_scale: float) -> None:
        grads = [param.grad for param in self.tensors]
        for index, grad in enumerate(grads):
            if grad is not None and (
                type(grad) is not torch.Tensor
                or self._sharded
                or grad.layout != torch.strided
                or grad.dtype not in views.NUMPY_DTYPES
            ):
                label = self._label(index).replace("params", "grads", 1)
                views.require_plain(label, grad)
                sharding.require_reduced(label, self.tensors[index], grad)
                grads[index] = views.local(grad)
        arrays = self._gradients(grads)
        if self.overrides_step:  # It may use the weights before the core does, or after.
            self._optimizer.last_step = self.call("step", arrays, grad_scale=grad_scale)
        else:
            self.core.step(arrays, grad_scale=grad_scale)

    def call(self, name: str, *arguments: Any, **options: Any) -> Any:
        """A method of the core, which may do anything to the weights."""
        try:
            self.lend()
            return getattr(self.core, name)(*arguments, **options)
        finally:
            self.reclaim()
            self._touch([self.tensors[index] for index in self._trained])

    def _touch(self, params: list[torch.Tensor]) -> None:
        """Let autograd notice a graph that saved these weights before they changed."""
        shards = [param.to_local() for param in params if isinstance(param, DTensor)]
        torch.autograd.graph.increment_version(params + shards)

    # What differs with where the weights are

    def _queue(self, given: Queue | None) -> Queue:
        return given or host_queue()

    def _arrays(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        for weight in weights.values():
            # Mapped from a file, it may be unaligned, and would be copied twice at every step.
            if weight.data_ptr() % weight.element_size():
                weight.data = weight.data.clone()
        return {k: views.host_array(views.layout(w), w.data_ptr()) for k, w in weights.items()}

    def _gradients(self, grads: list[torch.Tensor | None]) -> list[Any]:
        """They stay valid for as long as the list does."""
        grads[:] = [g.resolve_neg() if g is not None and g.is_neg() else g for g in grads]
        return [None if grad is None else self._host_array(k, grad) for k, grad in enumerate(grads)]

    def _host_array(self, index: int, grad: torch.Tensor) -> Any:
        """The same array for the same memory, so that a step on it only enqueues."""
        address, form = grad.data_ptr(), (grad.dtype, grad.shape, grad.stride())
        last = self._grad_arrays.get(index)
        if last is None or last[0] != address or last[1] != form:
            layout = last[2] if last and last[1] == form else views.layout(grad)
            last = self._grad_arrays[index] = (
                address,
                form,
                layout,
                views.host_array(layout, address),
            )
        return last[3]

    # As a Framework

    def allocate(self, device: Device, nbytes: int) -> Buffer:
        arena = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        direct = device.profile.uses_host_memory
        self._arenas[buffer := device.wrap(arena.numpy()) if direct else device.zeros(nbytes)] = (
            arena
        )
        return buffer

    def name_of(self, index: int) -> str | None:
        return self._names[index]

    def check(self, param: Param) -> None:
        if id(param.weight.array) in self._sharded:
            sharding.require_shardable(param, self._optimizer._kind.__name__)

    def lend(self) -> None:
        self.reclaim()
        for buffer, arena in () if self._opencl.profile.uses_host_memory else self._arenas.items():
            self._opencl.upload(buffer, 0, arena.numpy())
        self._lent = True

    def reclaim(self) -> None:
        if self._lent:
            for buffer, arena in (
                () if self._opencl.profile.uses_host_memory else self._arenas.items()
            ):
                self._opencl.download(buffer, 0, arena.numpy())
            self._opencl.wait()
            self._lent = False

    def weights_changed(self, which: Sequence[object], result: Any) -> None:
        self._touch([self.tensors[k] for k in self._trained if which[k] is not None])
        if result is not None:
            self._optimizer.last_step = result
            if growing := [k for k in self.visible.growing if which[k] is not None]:
                self._show_state(growing)
                self.visible.growing.difference_update(() if result.skipped else growing)
            self.visible.update_counts()
        self._show_header()

    def state_changed(self, indices: Sequence[int]) -> None:
        self._show_state(indices)
        self.visible.expect(self._trained)
        for buffer in self._arenas.keys() - self.state_buffers():
            del self._arenas[buffer]

    def _show_state(self, indices: Sequence[int]) -> None:
        if indices:
            arrays = dict(zip(indices, self.state_arrays(indices), strict=True))
            self.visible.show(self._optimizer.state, self.tensors, arrays)
