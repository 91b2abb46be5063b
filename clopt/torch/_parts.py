"""Keeping the core's weights and state the same as those that torch shows, in both directions.

The `follow_` methods pass a user's edits to the core. The core calls the methods of `Owner` when it
has changed something, and those show the change to torch.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from clopt._change import Action
from clopt._checkpoint import load, matching
from clopt._checkpoint.matching import Checkpoint
from clopt._devices.driver import guard
from clopt._errors import CheckpointError, ShapeError
from clopt._optim import template
from clopt._optim.step import Stepper
from clopt._params.backend import Owner
from clopt._params.groups import warn_of_unused_bits
from clopt._params.param import Param
from clopt._rules.tensor_rule import TensorRule
from clopt._tensors.shards import Shard
from clopt.torch._backends.base import TorchBackend
from clopt.torch._header import HEADER, VisibleHeader
from clopt.torch._options import Options
from clopt.torch._sharding.roll_call import Peers, sharing
from clopt.torch._sharding.sums import Summing, summing
from clopt.torch._state import State, UnreadState, VisibleState
from clopt.torch._weights import Weights, trained_among


class Parts(Owner):
    """What a torch optimizer has for one device. If its weights go to another, it gets new parts.

    Call everything with autograd off, and under the optimizer's lock.
    """

    def __init__(self, optimizer: Any, backend: TorchBackend, trained: Sequence[int]) -> None:
        # In a cycle, the state would outlive the optimizer until the next collection.
        self._optimizer: Any = weakref.proxy(optimizer)
        kind, groups, settings = optimizer._kind, optimizer.param_groups, optimizer._settings
        declaration = template.fresh_declaration(kind, kind._declaration)
        self._declaration, self.backend, self.weights = declaration, backend, Weights(backend)
        self.options = Options(declaration, settings)
        self.captured: set[int] = set()  # the weights that a CUDA graph may step at any time
        self._summing: Summing | None = None
        self._peers: Peers = {}
        self._peers_key: object = None  # The peers are found again when this changes.
        new, accept = self.weights.new_groups(groups, [*map(self.options.checked, groups)], trained)
        self.stepper = Stepper(declaration, backend, weakref.proxy(self), new, settings)
        accept()
        self.params = self.stepper.params
        self.state = VisibleState(self.params, self.weights.tensors, backend)
        self.header = VisibleHeader(self.params, self.captured)
        self.stepper.arrays_are_fixed = True
        self.stepper.set_releases(settings["gradient_release"])
        self.find_ranks()
        self.weights.watch()
        # A rank's share, or a model with frozen weights, may lack the weights that others have.
        shared_out = optimizer._zero_group is not None or settings["process_group"]
        if not shared_out and 0 < len(trained) == len(self.weights.tensors):
            warn_of_unused_bits(
                self.params.groups, (t.element_size() for t in self.weights.tensors)
            )
        # Compiling needs room on the card, which activations may soon take.
        if backend.runs_ahead and not declaration.only_sparse:
            self.stepper.compile()

    @property
    def entries(self) -> State:
        state: State = self._optimizer._entries()
        return state

    @property
    def state_was_read(self) -> bool:
        state = self._optimizer.__dict__["state"]
        return not isinstance(state, UnreadState) or state.was_read

    def follow_weights(self, only: Sequence[torch.Tensor] | None = None) -> bool:
        """Returns False if the weights have changed so much that new parts are needed.

        If `only` some weights are about to be updated, edits of the others may go unnoticed.
        """
        groups, weights = self._optimizer.param_groups, self.weights
        if not weights.is_prefix_of(groups):
            return False
        if len(groups) == len(self.params.groups) and weights.unchanged(self.entries, only):
            return True
        changed = weights.changed()
        if changed and not self.state.replaced(self.entries).keys().isdisjoint(changed):
            return False  # Its state was replaced too. New parts will check that the two fit.
        if not self.update_weights(changed + weights.thawed(self.entries)):
            return False
        if not all(map(self.add_group, groups[len(self.params.groups) :])):
            return False
        weights.watch()
        return True

    def update_weights(self, indices: Sequence[int]) -> bool:
        """Returns False, and does nothing, if one of them is on another device."""
        tensors = [self.weights.tensors[index] for index in indices]
        if not self.weights.are_on_this_device(tensors):
            return False
        if indices:
            self.find_ranks(tensors)
            self.weights.update(self.params, indices)
        return True

    def add_group(self, group: dict[str, Any]) -> bool:
        """Returns False, and does nothing, if one of its weights is on another device."""
        trained = trained_among(group["params"], self.entries)
        if not self.weights.are_on_this_device(tensors := [group["params"][k] for k in trained]):
            return False
        new, accept = self.weights.new_groups([group], [self.options.checked(group)], trained)
        self.find_ranks(tensors)
        self.params.add(new, [accept])
        return True

    def resize(self, index: int, new: torch.Tensor, keep: Any, place: Action) -> None:
        """Other weights may be waiting for their own turn, so this follows no edit of theirs."""
        old, entries = self.weights.tensors[index], self.entries
        self.backend.join_buckets()
        if index in self.weights.thawed(entries):
            self.update_weights([index])
        if index in self.weights.trained and self.state.is_replaced(entries, index):
            self.load(Checkpoint({index: self.state.own_part(entries.get(old, {}))}))
        entry = entries.get(old)

        def show() -> None:
            place()
            entries.pop(old, None)
            entries.update({new: entry} if entry else {})

        self.weights.resize(self.params, index, new, keep, show)

    def find_ranks(self, joining: Iterable[torch.Tensor] = (), needed: bool = False) -> None:
        """Work out over which ranks a sum over all tensors must be added up."""
        if needed or self.stepper.sums_over_tensors:
            trained = [*(self.weights.tensors[index] for index in self.weights.trained), *joining]
            zero, given = self._optimizer._zero_group, self._optimizer._settings["process_group"]
            self.params.sum_across = self._summing = summing(trained, zero, given)

    def peers(self) -> Peers:
        """The ranks that would be left waiting, if this one did not take a step."""
        summed = self._summing if self._summing and self.stepper.sums_over_tensors else None
        key = self.params.version, summed, (releases := bool(self._optimizer._release))
        if key != self._peers_key:
            sharded = [p for p in self.params.all if p.shard and (p.cuts or summed or releases)]
            others = {g: False for g in (summed.groups if summed else ()) if len(g.members) > 1}
            self._peers = others | sharing(self.weights.tensors[p.index] for p in sharded)
            self._peers_key = key
        return {} if self._peers and self.backend.device.capturing() else self._peers

    def follow_options(self, leave_rates: bool = False) -> None:
        """With `leave_rates`, a rate in a tensor on the device stays there for kernels to read."""
        options, rates = [], {}
        for k, group in enumerate(self._optimizer.param_groups):
            known = self.params.groups[k].options["lr"]
            may_stay = leave_rates and not callable(known)
            if may_stay and (rate := self.backend.rate_array(group["lr"])):
                rates[k], group = rate, group | {"lr": known}
            options.append(self.options.of(group))
        self.stepper.rates = rates
        self.params.set_options(options)

    def follow_state(self, inherits: bool = False) -> None:
        """Take in the entries that someone has replaced. If one does not fit, none is taken.

        New parts pass `inherits`, to load the header too, which the old parts have left.
        """
        groups = self._optimizer.param_groups
        self.backend.join_buckets()
        self.header.follow_shared_state(groups)
        may_differ = inherits or self.state_was_read
        if replaced := self.state.replaced(self.entries) if may_differ else {}:
            self.show_all()
        header, progress = groups[0].get(HEADER), None
        is_load = inherits or self._is_load(replaced)
        if is_load and isinstance(header, str) and (replaced or self.header.was_edited(groups)):
            progress = matching.progress_in(self.params, header)
        if replaced or progress:
            try:
                self.load(Checkpoint(replaced, progress))
            except ShapeError as error:
                raise CheckpointError(
                    f"not all of optimizer.state for {error.label} has the shape that this weight "
                    "needs. To keep, drop or add rows, leave the state as it was, and call "
                    "optimizer.resize"
                ) from None
        elif self.header.shown is None:
            self._show_header()
        else:
            groups[0][HEADER] = self.header.shown

    def _is_load(self, replaced: Mapping[int, Any]) -> bool:
        """Whether all entries were replaced, as ZeRO loads. Only then does a new header count."""
        if not self.weights.tensors:
            return True
        return any(replaced.values()) and self.state.shown <= replaced.keys()

    def load(
        self, saved: Checkpoint, options: Sequence[Any] = (), extra_actions: Iterable[Action] = ()
    ) -> None:
        def reallocate() -> set[tuple[int, str]]:
            # A graph is meant to step the new values, so its state stays where it is.
            loading = {k: entry for k, entry in saved.entries.items() if k not in self.captured}
            return self.state.viewed_elsewhere(self.entries, loading)

        load.load(self.params, saved, options, [*extra_actions, self._show_header], reallocate)
        if self.captured:
            self.state.update_counts()

    def show_all(self) -> None:
        """Make the updates of the header and the state that steps have put off. This may wait."""
        groups = self._optimizer.param_groups
        self.header.follow_shared_state(groups)
        if (self.header.is_behind or self.captured) and not self.backend.device.capturing():
            with torch.no_grad(), guard:
                self.backend.settle_state()
                if unshown := self.captured - self.state.shown:
                    replaced = self.state.replaced(self.entries)
                    self.state.show(self.entries, sorted(unshown - replaced.keys()))
                if not self.header.was_edited(groups):
                    self._show_header()
                self.state.update_counts()

    def settled_header(self) -> str:
        """The header to save: a user's own if they have replaced all the state too, else ours."""
        self.show_all()
        groups = self._optimizer.param_groups
        if self.header.was_edited(groups) and not (
            isinstance(groups[0].get(HEADER), str)
            and self._is_load(self.state.replaced(self.entries))
        ):
            self._show_header()
        return str(groups[0][HEADER])

    def _show_header(self) -> None:
        if self.backend.runs_ahead:  # While the header is true, `show_all` does not wait.
            self.backend.settle_state()
        self.header.show(self._optimizer.param_groups)

    def is_complex(self, index: int) -> bool:
        return self.weights.is_complex(index)

    def shard_of(self, index: int) -> Shard | None:
        return self.weights.shard_of(index)

    def check(self, param: Param, as_matrix: Callable[[], TensorRule]) -> None:
        limit = self.backend.device.profile.max_buffer
        if any(array.nbytes > limit for _, array in param.wanted()):
            raise ValueError(
                f"the state of {param.weight.label} must be one tensor, and does not fit in the "
                f"device's largest buffer, of {limit} bytes; split the weight"
            )
        self.weights.require_steppable(param, as_matrix, self._declaration)

    def weights_changed(self, which: Sequence[object], result: Any) -> None:
        optimizer, changed = self._optimizer, self.weights.touch(which)
        if result is not None:
            optimizer.last_step = result
            if release := optimizer._release:
                tensors, labels = self.weights.tensors, self.weights.gradients.labels
                updated = ((k, tensors[k], labels[k]) for k in changed)
                release.note_update(updated, self.stepper.gradient_norms)
            if self.backend.device.capturing():
                self.captured.update(changed)
            else:
                self.state.show_step(self.entries, changed, result)
        if self.backend.runs_ahead and result is not None:
            self.header.show_without_waiting(optimizer.param_groups)
        else:
            self._show_header()

    def state_changed(self, indices: Sequence[int]) -> None:
        self.state.show_change(self.entries, indices)
