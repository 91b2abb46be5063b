"""Stepping, saving and loading a torch optimizer through the core, wherever its weights are."""

import copy
import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from clopt._change import Action
from clopt._devices.device import Buffer
from clopt._errors import CheckpointError
from clopt._optim.adapter import GLOBAL, STORAGE, Checkpoint
from clopt.torch._state import VisibleState
from clopt.torch._weights import Weights

# In the first group, as JSON: what belongs to no tensor. Only groups and tensors' own state
# survive torch's distributed checkpoints.
HEADER = "clopt"


class TorchAdapter(Weights):
    _takes_addresses = False  # Kernels can reach gradients where torch has put them.
    _runs_ahead = False  # A step returns before it has run, so to read what it did is to wait.

    def __init__(self, optimizer: Any, *arguments: Any) -> None:
        self._arenas: dict[Buffer, torch.Tensor] = {}  # the state's, and the same bytes for torch
        self._header: str | None = None  # as it was last shown
        self._header_is_behind = False
        self._captured: set[int] = set()  # weights that a graph may step at any time
        self._changed: tuple[object, list[int], list[torch.Tensor]] = (None, [], [])
        super().__init__(optimizer, *arguments)
        state = partial(_state_of, self._optimizer)
        self.visible = VisibleState(state, self.state_keys(), self._arenas)

    @abstractmethod
    def _gradient_arrays(self, grads: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        """As arrays, which stay valid for as long as the tensors do."""

    def _rate_on_device(self, lr: object) -> Any:
        """The rate as an array, if the step can read it without the host."""
        return None

    def step(self, grad_scale: float) -> None:
        self.follow_options(leave_rates=not self.overrides_step)
        if self._takes_addresses and not self.overrides_step:
            addresses, _alive = self._gradients.by_address(self.among_weights)
            self.step_by_address(addresses, grad_scale)
            return
        found = self._gradient_arrays(_kept := self._gradients.checked())
        arrays = list(map(found.get, range(len(self.tensors))))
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
            _touch(self._with_parts(self._trained))

    def _with_parts(self, indices: Iterable[int]) -> list[torch.Tensor]:
        params = [self.tensors[index] for index in indices]
        return params + self._local(params) * self._distributed

    def weights_changed(self, which: Sequence[object], result: Any) -> None:
        if which is not self._changed[0]:
            changed = [index for index in self._trained if which[index] is not None]
            # Only a tuple cannot change, and it holds no gradient.
            self._changed = type(which) is tuple and which, changed, self._with_parts(changed)
        _, changed, tensors = self._changed
        _touch(tensors)
        if result is not None:
            self._optimizer.last_step = result
            if self._device.capturing():
                self._captured.update(changed)
            else:
                self._show_step(changed, result)
        if self._runs_ahead and result is not None:
            self._show_header_without_counts()
        else:
            self._show_header()

    def _show_step(self, changed: list[int], result: Any) -> None:
        if not self.visible.complete.issuperset(changed):
            self._show_state(growing := [k for k in changed if k not in self.visible.complete])
            self.visible.complete.update(() if result.skipped else growing)
        for count, step in self.visible.kept_counts():
            self.reclaim()
            count.copy_(step)

    def state_is_read(self) -> None:
        """Show what could not be known without waiting."""
        self.visible.within_reach = True
        if (self._header_is_behind or self._captured) and not self._device.capturing():
            if unshown := self._captured - self.visible.shown:
                self._show_state(sorted(unshown - self._replaced().keys()))
                self.visible.within_reach = True  # The check may have found it untouched.
            if self._optimizer.param_groups[0].get(HEADER) == self._header:
                self._show_header()

    def state_changed(self, indices: Sequence[int]) -> None:
        self._show_state(indices)
        self.visible.complete.clear()
        for buffer in self._arenas.keys() - self.state_buffers():
            del self._arenas[buffer]

    def _show_state(self, indices: Sequence[int]) -> None:
        if indices:
            arrays = dict(zip(indices, self.state_arrays(indices), strict=True))
            self.visible.show(self.tensors, arrays)

    def _show_header(self) -> None:
        self._optimizer.param_groups[0][HEADER] = self._header = self.header()
        self._header_is_behind = False

    def _show_header_without_counts(self) -> None:
        """Whoever loads this one takes `steps` from the tensor that has had the most."""
        if not self._header_is_behind:
            header = json.dumps(json.loads(str(self._header)) | {"steps": 0, "most_steps": 0})
            self._optimizer.param_groups[0][HEADER] = self._header = header
            self._header_is_behind = True

    def follow_options(self, leave_rates: bool = False) -> None:
        """With `leave_rates`, one that is on the device is not read."""
        rates = {}
        for k, (group, own) in enumerate(
            zip(self._optimizer.param_groups, self.core.param_groups, strict=True)
        ):
            self._optimizer._refuse_global(group)
            if (
                leave_rates
                and not callable(own["lr"])
                and (rate := self._rate_on_device(group["lr"]))
            ):
                rates[k], group = rate, group | {"lr": own["lr"]}
            own.update(self._options(group))
        self.rates = rates

    def require_savable(self) -> None:
        self.require_loadable(map(self._options, self._optimizer.param_groups))

    def storage_edited(self) -> bool:
        pairs = zip(self._optimizer.param_groups, self.core.param_groups, strict=False)
        return any(group.get(k, own[k]) != own[k] for group, own in pairs for k in STORAGE)

    def follow_state(self, inherits: bool = False) -> None:
        """Take in the entries that someone replaced. If one does not fit, none is taken."""
        if replaced := self._replaced():
            self.state_is_read()
        header = self._optimizer.param_groups[0].get(HEADER)
        loaded = isinstance(header, str) and (inherits or self._all_of(replaced))
        if replaced or (loaded and header != self._header):
            self._load(Checkpoint(replaced, self.progress_in(header) if loaded else None))
        elif self._header is None:
            self._show_header()
        else:
            self._optimizer.param_groups[0][HEADER] = self._header

    def settle_header(self) -> str:
        """The header that goes with the state as it stands, taken in or not."""
        self.state_is_read()
        group = self._optimizer.param_groups[0]
        header = group.get(HEADER)
        if header != self._header and not (
            isinstance(header, str) and self._all_of(self._replaced())
        ):
            self._show_header()
        return str(group[HEADER])

    def _replaced(self) -> dict[int, dict[str, Any]]:
        return self.visible.replaced(self.tensors)

    def _state_was_replaced(self, indices: Iterable[int]) -> bool:
        return not self._replaced().keys().isdisjoint(indices)

    def _has_state(self, params: Sequence[torch.Tensor]) -> bool:
        return self.visible.within_reach and any(map(_state_of(self._optimizer).get, params))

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
        # Someone may hold the old tensors, unless it is a graph, which is to step the new values.
        spare = self.visible.shown - self._captured
        self.load(saved, [*also, self._show_header], spare)


def _state_of(optimizer: Any) -> Any:
    return optimizer.__dict__["state"]


def _touch(weights: list[torch.Tensor]) -> None:
    """Let autograd notice a graph that saved these weights before they changed."""
    torch.autograd.graph.increment_version(weights)
