"""Stepping, saving and loading a torch optimizer through the core, wherever its weights are."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from clopt._change import Action
from clopt._devices.device import Buffer
from clopt._errors import CheckpointError
from clopt._optim.adapter import GLOBAL, STORAGE, Checkpoint
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._state import VisibleState
from clopt.torch._weights import Weights, label_of

# In the first group, as JSON: what belongs to no tensor. Only groups and tensors' own state
# survive torch's distributed checkpoints.
HEADER = "clopt"


class TorchAdapter(Weights):
    def __init__(self, *arguments: Any) -> None:
        self._arenas: dict[Buffer, torch.Tensor] = {}  # the state's, and the same bytes for torch
        self._lent = False
        self._header: str | None = None  # as it was last shown
        super().__init__(*arguments)
        self.visible = VisibleState(self.state_keys(), self._arenas)

    @abstractmethod
    def _gradients(self, grads: list[torch.Tensor | None]) -> list[Any]:
        """As arrays, which stay valid for as long as the list does."""

    def step(self, grad_scale: float) -> None:
        grads = [param.grad for param in self.tensors]
        for index, grad in enumerate(grads):
            if grad is not None and (
                self._distributed
                or grad.layout != torch.strided
                or grad.dtype not in views.NUMPY_DTYPES
            ):
                label = label_of(self._names, index).replace("params", "grads", 1)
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
            self._touch(self._trained)

    def _touch(self, indices: Iterable[int]) -> None:
        """Let autograd notice a graph that saved these weights before they changed."""
        params = [self.tensors[index] for index in indices]
        torch.autograd.graph.increment_version(params + self._local(params) * self._distributed)

    def weights_changed(self, which: Sequence[object], result: Any) -> None:
        self._touch(changed := [index for index in self._trained if which[index] is not None])
        if result is not None:
            self._optimizer.last_step = result
            if growing := [index for index in changed if index not in self.visible.complete]:
                self._show_state(growing)
                self.visible.complete.update(() if result.skipped else growing)
            if self.visible.counts:
                self.reclaim()
                self.visible.update_counts()
        self._show_header()

    def state_changed(self, indices: Sequence[int]) -> None:
        self._show_state(indices)
        self.visible.complete.clear()
        for buffer in self._arenas.keys() - self.state_buffers():
            del self._arenas[buffer]

    def _show_state(self, indices: Sequence[int]) -> None:
        if indices:
            arrays = dict(zip(indices, self.state_arrays(indices), strict=True))
            self.visible.show(self._optimizer.state, self.tensors, arrays)

    def _show_header(self) -> None:
        self._optimizer.param_groups[0][HEADER] = self._header = self.header()

    def follow_options(self) -> None:
        for group, own in zip(self._optimizer.param_groups, self.core.param_groups, strict=True):
            self._optimizer._refuse_global(group)
            own.update(self._options(group))

    def require_savable(self) -> None:
        self.require_loadable(map(self._options, self._optimizer.param_groups))

    def storage_edited(self) -> bool:
        pairs = zip(self._optimizer.param_groups, self.core.param_groups, strict=False)
        return any(group.get(k, own[k]) != own[k] for group, own in pairs for k in STORAGE)

    def follow_state(self, inherits: bool = False) -> None:
        """Take in the entries that someone replaced. If one does not fit, none is taken."""
        replaced, header = self._replaced(), self._optimizer.param_groups[0].get(HEADER)
        loaded = isinstance(header, str) and (inherits or self._all_of(replaced))
        if replaced or (loaded and header != self._header):
            self._load(Checkpoint(replaced, self.progress_in(header) if loaded else None))
        elif header != self._header or header is None:
            self._show_header()

    def settle_header(self) -> str:
        """The header that goes with the state as it stands, taken in or not."""
        group = self._optimizer.param_groups[0]
        header = group.get(HEADER)
        if header != self._header and not (
            isinstance(header, str) and self._all_of(self._replaced())
        ):
            self._show_header()
        return str(group[HEADER])

    def _replaced(self) -> dict[int, dict[str, Any]]:
        return self.visible.replaced(self._optimizer.state, self.tensors)

    def _state_was_replaced(self, indices: Iterable[int]) -> bool:
        return not self._replaced().keys().isdisjoint(indices)

    def _all_of(self, replaced: Mapping[int, Any]) -> bool:
        """Whether this is a load by hand, as ZeRO's is. Only then does the header count."""
        return not self.tensors or (
            any(replaced.values()) and self.visible.shown <= replaced.keys()
        )

    def load_state_dict(self, state_dict: Any) -> None:
        optimizer, others = self._optimizer, {}
        # torch lets a user keep more in `state`, beside the entries and inside them.
        if isinstance(state_dict, Mapping) and isinstance(
            state := state_dict.get("state"), Mapping
        ):
            others = {
                key: value
                for key, value in state.items()
                if not (isinstance(value, Mapping | None) or str(key).isdigit())
            }
            state_dict = {**state_dict, "state": {k: state[k] for k in state.keys() - others}}
        saved = self.match(state_dict)
        entries = {index: self.visible.own_part(entry) for index, entry in saved.entries.items()}
        for index, entry in saved.entries.items():
            if extra := {key: value for key, value in entry.items() if key not in entries[index]}:
                others[self.tensors[index]] = extra
        if not self.hand_over(
            [k for k, entry in entries.items() if entry and k not in self._trained]
        ):
            raise CheckpointError("there is state for a frozen weight that is on another device")
        actions: list[Action] = [optimizer.state.clear, partial(optimizer.state.update, others)]
        for group, its_saved in zip(optimizer.param_groups, saved.groups, strict=True):
            kept = {"params", "param_names", HEADER, *STORAGE, *GLOBAL}
            kept |= {"lr"} if callable(group["lr"]) else set()
            options = {k: copy.deepcopy(v) for k, v in its_saved.items() if k not in kept}
            actions.append(partial(group.update, options))
        self.follow_options()
        self._load(saved._replace(entries=entries), *actions)

    def _load(self, saved: Checkpoint, *also: Action) -> None:
        self.load(saved, [*also, self._show_header], spare=self.visible.shown)
