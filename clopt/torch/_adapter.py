"""Stepping, saving and loading a torch optimizer through the core, wherever its weights are."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from clopt._change import Action
from clopt._devices.device import Buffer
from clopt._devices.driver import guard
from clopt._errors import CheckpointError
from clopt._optim.adapter import GLOBAL, STORAGE, Checkpoint, kept_on_load
from clopt.torch._gradients import Gradients
from clopt.torch._header import HEADER, VisibleHeader, VisibleNumbers
from clopt.torch._options import plain
from clopt.torch._state import VisibleState
from clopt.torch._weights import Weights, require_filled

# Of gradient release. Each looks at all weights, so without a bound a step would be quadratic.
MOST_BUCKETS = 64


class _Stepped(NamedTuple):
    """The weights of the last step, which are usually those of the next."""

    which: object
    indices: list[int]
    tensors: list[torch.Tensor]


class TorchAdapter(Weights):
    _takes_addresses = False  # Kernels can reach gradients where torch has put them.
    _runs_ahead = False  # A step returns before it has run, so to read what it did is to wait.

    def __init__(self, optimizer: Any, *arguments: Any) -> None:
        self._arenas: dict[Buffer, torch.Tensor] = {}  # the state's, and the same bytes for torch
        self.captured: set[int] = set()  # weights that a graph may step at any time
        self._stepped = _Stepped(None, [], [])
        super().__init__(optimizer, *arguments)
        self.follow_release()
        self.visible = VisibleState(self._optimizer, self.state_keys(), self._arenas)
        self._header = VisibleHeader(self._optimizer)
        self._numbers = VisibleNumbers(self._optimizer)

    @abstractmethod
    def _gradient_arrays(self, grads: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        """As arrays, which stay valid for as long as the tensors do."""

    def _rate_on_device(self, lr: object) -> Any:
        """The rate as an array, if the step can read it without the host."""
        return None

    def follow_release(self) -> None:
        self.set_releasing(MOST_BUCKETS if self._optimizer._settings["gradient_release"] else None)

    def step(self, grad_scale: float, only: Sequence[torch.Tensor] | None = None) -> None:
        """`only` are the parameters to update, if gradient release has updated the others."""
        self.follow_options(leave_rates=not self.overrides_step)
        grads, _alive = self._found(self._gradients if only is None else self._gradients.of(only))
        if self.overrides_step:  # It may use the weights before the core does, or after.
            self._optimizer.last_step = self.call("step", grads, grad_scale=grad_scale)
        else:
            self.core.step(grads, grad_scale=grad_scale)

    def step_some(self, params: Sequence[torch.Tensor]) -> None:
        self.follow_options(leave_rates=True)
        grads, _alive = self._found(self._gradients.of(params))
        self.step_bucket(grads)

    def _found(self, gradients: Gradients) -> tuple[Any, object]:
        """As the core takes them, and the tensors that must live for as long."""
        if self._takes_addresses and not self.overrides_step:
            return gradients.by_address(self.among_weights)
        arrays = self._gradient_arrays(tensors := gradients.checked())
        return list(map(arrays.get, range(len(self.tensors)))), tensors

    def call(self, name: str, *arguments: Any, **options: Any) -> Any:
        """A method of the core, which may do anything to the weights."""
        try:
            self.lend()
            return getattr(self.core, name)(*arguments, **options)
        finally:
            self.reclaim()
            _touch(self._with_shards(self._trained))

    def _with_shards(self, indices: Iterable[int]) -> list[torch.Tensor]:
        params = [self.tensors[index] for index in indices]
        return params + self._local(params) * self._distributed

    def weights_changed(self, which: Sequence[object], result: Any) -> None:
        if which is not self._stepped.which:
            indices = [index for index in self._trained if which[index] is not None]
            # A list may change, and would keep gradients alive. A tuple is of layouts.
            kept = which if isinstance(which, tuple) else None
            self._stepped = _Stepped(kept, indices, self._with_shards(indices))
        changed = self._stepped.indices
        _touch(self._stepped.tensors)
        if result is not None:
            self._optimizer.last_step = result
            if release := self._optimizer._release:
                updated = ((k, self.tensors[k], self._gradients.labels[k]) for k in changed)
                release.note_update(updated, self.gradient_norms)
            if self._device.capturing():
                self.captured.update(changed)
            else:
                self._show_step(changed, result)
        if self._runs_ahead and result is not None:
            self._header.fall_behind()
            self._show_numbers(waits=False)
        else:
            self._show_header()

    def _show_step(self, changed: list[int], result: Any) -> None:
        if not self.visible.complete.issuperset(changed):
            self._show_state(growing := [k for k in changed if k not in self.visible.complete])
            self.visible.complete.update(() if result.skipped else growing)
        if self.visible.has_kept_counts():
            self.reclaim()
            self.visible.update_counts()

    def state_is_read(self) -> None:
        """Show what could not be known without waiting."""
        self._follow_numbers()
        if (self._header.is_behind or self.captured) and not self._device.capturing():
            with torch.no_grad(), guard:
                if unshown := self.captured - self.visible.shown:
                    self._show_state(sorted(unshown - self._replaced().keys()))
                if not self._header.was_edited:
                    self._show_header()
                self.visible.update_counts()
        self.visible.within_reach = True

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
        self._header.show(self.header())
        self._show_numbers()

    def _show_numbers(self, waits: bool = True) -> None:
        if self.shared_states:
            when: Any = "at each use" if self.captured else "now" if waits else "later"
            self._numbers.show(self.shared_numbers(when))

    def _follow_numbers(self) -> None:
        if edits := self._numbers.edits():
            with guard:
                self.set_shared_numbers(edits)
                if self._header.was_edited:
                    self._show_numbers()
                else:
                    self._show_header()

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
        self._follow_numbers()
        if replaced := self._replaced():
            self.state_is_read()
        header = self._header.found if inherits or self._all_of(replaced) else None
        progress = None
        if isinstance(header, str) and (replaced or self._header.was_edited):
            progress = self.progress_in(header)
        if replaced or progress:
            self._load(Checkpoint(replaced, progress))
        elif self._header.shown is None:
            self._show_header()
        else:
            self._header.undo_edit()

    def settle_header(self) -> str:
        """The header that goes with the state as it stands, taken in or not."""
        self.state_is_read()
        loaded = isinstance(self._header.found, str)
        if self._header.was_edited and not (loaded and self._all_of(self._replaced())):
            self._show_header()
        return str(self._header.found)

    def _replaced(self) -> dict[int, dict[str, Any]]:
        return self.visible.replaced(self.tensors)

    def _state_was_replaced(self, indices: Iterable[int]) -> bool:
        return not self._replaced().keys().isdisjoint(indices)

    def _has_state(self, params: Sequence[torch.Tensor]) -> bool:
        return self.visible.has_entry(params)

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
        thawed = [k for k, entry in entries.items() if entry and k not in self._trained]
        require_filled(self.tensors, self._names, thawed)
        if not self.hand_over(thawed):
            raise CheckpointError("there is state for a frozen weight that is on another device")
        actions: list[Action] = [optimizer.state.clear, partial(optimizer.state.update, others)]
        for group, its_saved in zip(optimizer.param_groups, saved.groups, strict=True):
            kept = {"params", "param_names", HEADER, *GLOBAL, *self.switches, *self.shared_states}
            kept |= kept_on_load(group)
            options = {k: copy.deepcopy(v) for k, v in its_saved.items() if k not in kept}
            if self.captured and self._rate_on_device(group["lr"]) and "lr" in options:
                rate = group["lr"]  # A graph reads this very tensor.
                actions.append(partial(rate.fill_, plain(options.pop("lr"))))
            actions.append(partial(group.update, options))
        self.follow_options()
        self._load(saved._replace(entries=entries), *actions)

    def _load(self, saved: Checkpoint, *also: Action) -> None:
        # Someone may hold the old tensors, unless it is a graph, which is to step the new values.
        spare = self.visible.shown - self.captured
        self.load(saved, [*also, self._show_header], spare)
        if self.captured:
            self.visible.update_counts()


def _touch(weights: list[torch.Tensor]) -> None:
    """Let autograd notice a graph that saved these weights before they changed."""
    torch.autograd.graph.increment_version(weights)
