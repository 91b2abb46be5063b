"""A clopt optimizer behind torch's optimizer interface."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, ClassVar

import torch

from clopt import _checks
from clopt._checkpoint import save
from clopt._devices.cards.unavailable import UnavailableError
from clopt._devices.driver import guard
from clopt._errors import CheckpointError, Error
from clopt._optim import ema
from clopt._optim.clipping import checked_max_norm
from clopt._optim.given import index_of
from clopt._optim.optimizer import DEFAULT, Optimizer, require_constructed
from clopt._optim.signature import Keywords
from clopt._params.groups import STORAGE, checked_option, defaults_of
from clopt._tensors.tensor import dotted
from clopt.torch import _options as options
from clopt.torch import _saving as saving
from clopt.torch import _views as views
from clopt.torch._backends.table import backends
from clopt.torch._callers import constructing_zero, drop_gathered_copies
from clopt.torch._grad_scaler import WorksWithGradScaler
from clopt.torch._header import HEADER
from clopt.torch._keywords import OWN_KEYWORDS, positional_names, split_arguments, torch_class
from clopt.torch._parts import Parts
from clopt.torch._release import limits
from clopt.torch._release.hooks import Release, take_over
from clopt.torch._sharding.roll_call import RollCall, sharing
from clopt.torch._state import State, UnreadState
from clopt.torch._weights import (
    all_params,
    is_filled,
    label_of,
    names_of,
    require_filled,
    trained_among,
)


class StateDictError(CheckpointError, ValueError):
    """torch raises ValueError for a state dict that does not fit, so programs catch that."""


class TorchOptimizer(WorksWithGradScaler):
    """The base of every optimizer in clopt.torch. `_kind` is the core's class, with the rule."""

    _kind: ClassVar[type[Optimizer]]
    _OWN_KEYWORDS = OWN_KEYWORDS

    @classmethod
    def _keywords(cls, core: Keywords) -> tuple[Keywords, list[str]]:
        rate = core["lr"][0] | torch.Tensor, core["lr"][1]
        return {**core, **OWN_KEYWORDS, "lr": rate}, positional_names(cls._kind)

    def __init__(self, params: Any, lr: Any = DEFAULT, *positional: Any, **keywords: Any) -> None:
        keywords |= {} if lr is DEFAULT else {"lr": lr}
        self._settings, defaults = split_arguments(self._kind, positional, keywords)
        self._reset()
        if self._settings["gradient_release"]:
            limits.require_possible(self)
        if zero := constructing_zero(params):
            self._zero_group = zero.process_group
            zero.register_state_dict_pre_hook(self._give_header_to)
        super().__init__(
            dotted(params).items() if isinstance(params, Mapping) else params, defaults
        )
        self.state = UnreadState(self.state)
        if self._has_lazy_parameters():
            declaration = self._kind._declaration
            for group in self.param_groups:
                for name in group.keys() & defaults_of(declaration):
                    checked_option(declaration, name, options.plain(group[name], name))
        else:
            with self._locked():
                self._current().follow_options()
        self._hook_weights()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._parts: Parts | None = None  # None until the weights tell which device to open
        self._release: Release | None = None
        self._retired: list[Parts] = []  # Graphs may still use their memory.
        self._schedules: options.Schedules = {}  # as they were last seen
        self._zero_group = self.last_step = None
        self._has_called_roll = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every weight that has a gradient, and return what `closure` returns.

        On a card, a step after the first does not usually wait. `last_step` tells the gradients'
        norm, and whether the step was skipped. A gradient or an option that does not fit raises
        before anything changes.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # torch.compile is to run the step as it is, and cannot see into it.
        (self._untraced_step if torch.compiler.is_compiling() else self._take_step)()
        return loss

    def _take_step(self) -> None:
        if vars(self).get("found_inf"):  # GradScaler has called a wrapper of this optimizer.
            self._skip()
            return
        self._scaler_skips, scale = 0, getattr(self, "grad_scale", None)
        with self._roll_call() as roll_call:
            self._schedules = options.schedules_in(self.param_groups, self._schedules)
            self._require_no_stale_replay()
            only = self._release.prepare_end() if self._release else None
            with self._locked():
                parts = self._current(only=only)
                if capturing := parts.backend.device.capturing():
                    self._require_capturable()
                grads, _alive = self._gradients(parts, only)
                factor = 1.0 if scale is None else 1 / float(scale)
                parts.stepper.step(grads, factor, ready=roll_call.answer)
                if parts.state_was_read and not capturing:
                    parts.backend.settle_state()  # Someone may use its tensors on the host.
        self._warn_of_stale_graphs()

    _untraced_step = torch._disable_dynamo(_take_step)  # type: ignore[attr-defined]

    def _roll_call(self) -> RollCall:
        """The first asks all ranks, as weights that were on meta have not told what they need."""
        is_first, self._has_called_roll = not self._has_called_roll, True
        is_first = is_first and not (self._parts and self._parts.backend.device.capturing())
        at_least = sharing(all_params(self.param_groups)) if is_first else {}
        return RollCall(lambda: self._parts.peers() if self._parts else {}, at_least)

    def _step_bucket(self, params: Sequence[torch.Tensor]) -> None:
        """For gradient release: update these weights, and leave it to `step` to count the step."""
        with self._locked():
            # To check all the state for each bucket would slow the backward pass.
            parts = self._current(state=False, only=params)
            indices = parts.weights.gradients.of(params).among if parts.state_was_read else ()
            if any(parts.state.is_replaced(parts.entries, index) for index in indices):
                parts.follow_state()
            grads, alive = self._gradients(parts, params)
            parts.backend.start_bucket(alive)
            parts.stepper.step(grads, ends=False)

    def _join_buckets(self) -> None:
        """For gradient release: make later work wait for the updates that run beside it."""
        if self._parts:
            with self._locked():
                self._parts.backend.join_buckets()

    def _gradients(self, parts: Parts, only: Sequence[torch.Tensor] | None) -> tuple[Any, object]:
        parts.follow_options(leave_rates=True)
        found = parts.weights.gradients
        return parts.backend.gradients(found if only is None else found.of(only), parts.stepper)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Surrounds every use of the parts."""
        with torch.no_grad(), guard, self._lock:
            yield

    def _current(self, state: bool = True, only: Sequence[torch.Tensor] | None = None) -> Parts:
        """The parts, once they have taken up the user's edits of the weights and the `state`.

        Weights that went to another device, or were taken out of a group, need new parts. Those
        start from nothing, and take in `optimizer.state` as they would a checkpoint.
        """
        if (old := self._parts) and old.follow_weights(only):
            if state:
                old.follow_state()
            return old
        if old:
            if old.params.set_aside is not None:
                raise Error(
                    "weights were moved or taken out inside averaged(), and keep the average"
                )
            if state:  # A load does not ask for it, and is the way to recover.
                old.params.require_whole()
            old.settled_header()
        self._parts = parts = self._new_parts()
        if old and old.stepper.graphs:
            self._retired.append(old)
            old.stepper.graphs.warn_if_stale(None)
        return parts

    def _new_parts(self) -> Parts:
        params, names = all_params(self.param_groups), names_of(self.param_groups)
        trained = trained_among(params, self._entries())
        trained = trained or [index for index, param in enumerate(params) if is_filled(param)]
        require_filled(params, names, trained)
        where = views.local(params[trained[0]]).device if trained else torch.device("cpu")
        for opener in backends(where, self._settings["queue"], self._settings["offload"]):
            try:
                backend, scaler = opener(), self._parts and self._settings["scaler"]
                with scaler._handed_over(backend.device) if scaler else nullcontext():
                    (parts := Parts(self, backend, trained)).follow_state(inherits=True)
                return parts
            except UnavailableError as error:
                reason = str(error)
        label = label_of(names, trained[0])
        raise ValueError(f"{label} cannot be stepped in place on {where}: {reason}")

    def _any_parts(self) -> Parts:
        """The parts as they are. Saving must not fail on what has been done to the weights."""
        return self._parts or self._current()

    def _has_lazy_parameters(self) -> bool:
        """Lazy and meta weights do not tell yet which device to open."""
        return not (self._parts or all(map(is_filled, all_params(self.param_groups))))

    def _require_capturable(self) -> None:
        if not any(each.get("capturable") for each in (self._settings, *self.param_groups)):
            raise RuntimeError(
                "a step is being captured in a CUDA graph; pass capturable=True to the optimizer"
            )

    def _warn_of_stale_graphs(self) -> None:
        if self._parts and self._parts.stepper.graphs:
            self._parts.stepper.graphs.warn_if_stale(self._parts.params)

    def _require_no_stale_replay(self) -> None:
        for parts in (*self._retired, self._parts):
            if parts and parts.stepper.graphs:
                parts.stepper.graphs.require_no_stale_replay()

    def _require_scalable(self) -> None:
        if self._release:
            raise limits.needs_all_gradients("GradScaler", "train in bfloat16, which needs none")

    def _hook_weights(self) -> None:
        if self._settings["gradient_release"]:
            limits.require_possible(self)
            self._release = self._release or Release(self)
            self._release.follow_weights()
        take_over(all_params(self.param_groups), self._release)

    def accumulating(self) -> AbstractContextManager[None]:
        """A `with` block in which, under `gradient_release`, backward passes only add gradients."""
        return self._release.accumulating() if self._release else nullcontext()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. Raises `clopt.Error` if it is used to skip a step that release has begun."""
        super().zero_grad(set_to_none)
        if self._release:
            self._release.refuse_skipping()

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the loss times the current scale of the `scaler`, if any. It does not wait."""
        if (scaler := self._settings["scaler"]) is None:
            return loss
        with self._locked():
            self._any_parts()  # That puts the scale where the weights are.
        on_device = getattr(scaler.array, "tensor", None)
        scale = scaler.scale if on_device is None else on_device.to(loss.device, copy=True)
        scaled: torch.Tensor = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
        return scaled

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's. A group that is refused leaves the optimizer as it was."""
        options.refuse_settings(param_group, self._settings)
        super().add_param_group(param_group)
        param_group |= {k: options.kept(v) for k, v in param_group.items() if k in self.defaults}
        param_group.pop(HEADER, None)  # A copy of another optimizer's group has that one's.
        if parts := self._parts:
            try:
                with self._locked():
                    checked_option(parts.params.declaration, "lr", options.plain(param_group["lr"]))
                    # The short way does not look at the other groups, which may be thousands.
                    is_next = len(self.param_groups) == len(parts.params.groups) + 1
                    if not (is_next and parts.add_group(param_group)):
                        self._current()
            except Exception:
                self.param_groups.pop()
                raise
            first = self.param_groups[0]
            param_group |= {name: first[name] for name in parts.params.declaration.shared_states}
            take_over(param_group["params"], self._release)
        if callable(param_group["lr"]):
            self._schedules[len(self.param_groups) - 1] = param_group["lr"]
        if self._release:
            self._release.follow_weights()

    def resize(self, old: torch.Tensor, new: torch.Tensor, keep: Any = None) -> None:
        """Step the weight `new` in the place of `old`, with the state of the rows that it keeps.

        `keep` is the indices of the old rows that `new` starts with, or a mask of them. By default
        it is all. Any further rows get fresh state. If a weight was resized in place, pass it as
        both. Raises ValueError, and changes nothing, if the shapes do not fit.
        """
        if self._release:
            self._release.require_between_steps("resize a weight")
        if not (isinstance(new, torch.Tensor) and new.is_leaf):
            raise TypeError("new must be a leaf tensor; make it with torch.nn.Parameter")
        index = index_of(old, all_params(self.param_groups))
        members = next(g["params"] for g in self.param_groups if id(old) in map(id, g["params"]))
        position = index_of(old, members)
        with self._locked():
            parts = self._parts
            if not (parts and views.identical(parts.weights.tensors[index:][:1], [old])):
                parts = self._parts_for_resizing(old is new)
            keep = keep.cpu() if isinstance(keep, torch.Tensor) else keep
            parts.resize(index, new, keep, partial(members.__setitem__, position, new))
        self._hook_weights()
        self._warn_of_stale_graphs()

    def _parts_for_resizing(self, in_place: bool) -> Parts:
        try:
            return self._current()
        except CheckpointError as error:
            if not in_place:
                raise
            raise ValueError(
                "this optimizer has not seen the weight's old shape, as it was just copied or its "
                "groups were edited; put the old rows back, and pass a new weight"
            ) from error

    def state_dict(self, portable: bool = False) -> dict[str, Any]:
        """As torch's. With `portable`, a copy with narrow state decoded, for torch's optimizers."""
        if self._release:
            self._release.require_between_steps("save")
        self._require_no_stale_replay()
        with self._locked():
            parts = self._current() if portable else self._any_parts()
            parts.stepper.strays.report()
            edited = list(map(parts.options.of, self.param_groups))
            save.require_loadable(parts.params, edited)
            pairs = zip(edited, parts.params.groups, strict=False)
            if any(new[name] != old.options[name] for new, old in pairs for name in STORAGE):
                with suppress(ValueError):  # The rate may have ended below 0.
                    (parts := self._current()).follow_options()
            header, peer = parts.settled_header(), torch_class(self._kind)
            saved = saving.build_state_dict(parts, header, super().state_dict(), portable, peer)
        self._warn_of_stale_graphs()
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from clopt's or torch's state dict. Each array keeps its dtype.

        Raises CheckpointError, and changes nothing, if it is damaged or does not fit.
        """
        state_dict = copy.copy(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        try:
            with self._locked():
                saving.load(self._current(state=False), self.param_groups, state_dict)
        except CheckpointError as error:
            raise StateDictError(*error.args) from error.__cause__
        if self._release:
            self._release.abandon()
        self._warn_of_stale_graphs()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    @property
    def state(self) -> Any:
        """As torch's. On a card, reading it waits for the last step."""
        if "state" not in vars(self):  # A wrapper, such as Lightning's, then passes the read on.
            raise AttributeError("state")
        if isinstance(state := vars(self)["state"], UnreadState):
            self.state = state = state.data
        if self._parts:
            with self._lock:  # Not `_locked`: a forked child may read, if that needs no device.
                self._parts.show_all()
        return state

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state

    def _entries(self) -> State:
        """`state` for clopt's own use, which neither waits nor counts as a read."""
        if (state := vars(self).get("state")) is None:  # a wrapper, which passes the read on
            state = self.state
        return state.entries if isinstance(state, UnreadState) else state

    @property
    def lr(self) -> float:
        """The first group's next rate. Setting it, to a number or a schedule, sets every group."""
        lr = self.param_groups[0]["lr"]
        return float(lr(self.steps) if callable(lr) else lr)

    @lr.setter
    def lr(self, lr: float | torch.Tensor | Callable[[int], float]) -> None:
        require_constructed(self, "param_groups", "lr")
        checked_option(self._kind._declaration, "lr", lr)
        for group in self.param_groups:
            if isinstance(group["lr"], torch.Tensor) and not callable(lr):
                group["lr"].fill_(float(lr))  # A graph may be reading this very tensor.
            else:
                group["lr"] = lr
        self._schedules.clear()
        self._schedules.update(options.schedules_in(self.param_groups, {}))

    @property
    def max_grad_norm(self) -> float | None:
        """The limit of the gradients' global norm, or None. A new one holds from the next step."""
        limit: float | None = self._settings["max_grad_norm"]
        return limit

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        require_constructed(self, "param_groups", "max_grad_norm")
        if (limit := checked_max_norm(limit)) and self._release:
            raise limits.needs_all_gradients("max_grad_norm")
        if not self._has_lazy_parameters():
            with self._locked():
                (parts := self._current()).find_ranks(needed=limit is not None)
                parts.stepper.set_max_norm(limit)
        for each in (self._settings, *self.param_groups):
            if "max_grad_norm" in each:
                each["max_grad_norm"] = limit

    @property
    def gradient_release(self) -> bool:
        """Whether weights are updated inside the backward pass. It can be set between steps."""
        return bool(self._settings["gradient_release"])

    @gradient_release.setter
    def gradient_release(self, releases: bool) -> None:
        require_constructed(self, "param_groups", "gradient_release")
        if releases := _checks.flag("gradient_release", releases):
            limits.require_possible(self)
        if self._release:
            self._release.require_between_steps("set gradient_release")
            self._release.stop()
        self._settings["gradient_release"], self._release = releases, None
        self._hook_weights()
        if self._parts:
            self._parts.stepper.set_releases(releases)

    @property
    def steps(self) -> int:
        """How many steps were applied. Skipped ones do not count, so this may wait for a step."""
        with self._locked():
            (parts := self._current()).stepper.strays.report()
            return parts.params.progress.steps

    @property
    def state_nbytes(self) -> int:
        """Bytes of state on the device, residuals and the average included."""
        with self._locked():
            (parts := self._current()).follow_options()
            return sum(param.nbytes for param in parts.params.all)

    def ema(self) -> list[torch.Tensor]:
        """Returns a copy of each weight's running average, in the order of the weights.

        Raises ValueError if no group has an `ema_decay`.
        """
        if all(group["ema_decay"] is None for group in self.param_groups):
            raise ValueError("there is no average of the weights; pass ema_decay to the optimizer")
        with self._lock:
            state = self.state
            return [
                state.get(p, {})
                .get("ema", p.detach())
                .to(p.device, torch.promote_types(p.dtype, torch.float32), copy=True)
                for p in all_params(self.param_groups)
            ]

    def averaged(self) -> AbstractContextManager[None]:
        """A `with` block inside which the weights hold their running average.

        On leaving it, they get every bit back. A step or a load inside it raises `clopt.Error`.
        """
        with self._locked():
            return ema.swapped(self._any_parts().params, self._swap_average)

    def _swap_average(self, inward: bool) -> None:
        with self._locked():
            parts = self._current()
            if inward:
                parts.follow_options()
            parts.backend.fetch_weights()
            (ema.swap_in if inward else ema.swap_out)(parts.params)
            drop_gathered_copies(parts.weights.tensors)

    def _change_mode(self, training: bool, template: str) -> None:
        with self._locked():
            (parts := self._current()).follow_options()
            parts.backend.fetch_weights()
            parts.stepper.change_mode(training, template)
            drop_gathered_copies(parts.weights.tensors)

    def _shared_state(self) -> dict[str, float]:
        with self._locked():
            return self._current().params.progress.shared.read()

    def _give_header_to(self, zero: Any) -> None:
        """ZeRO saves its own copy of the groups, which it took as the last step returned."""
        with self._locked():
            zero.param_groups[0][HEADER] = self._any_parts().settled_header()

    def __setattr__(self, name: str, value: Any) -> None:
        """A scheduler's constructor announces itself only by wrapping `step`."""
        if name == "step" and hasattr(value, "_wrapped_by_lr_sched"):
            options.refuse_scheduler(self.param_groups, self._schedules)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        if self._release:
            self._release.require_between_steps("copy the optimizer")
        if self._parts:
            with self._locked():
                self._parts.params.require_whole()
                self._parts.settled_header()
        # A queue cannot be copied, so the copy takes the default one.
        return super().__getstate__() | {"_settings": self._settings | {"queue": None}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._reset()
        super().__setstate__(state)
        # A pickle of an earlier release lacks the later settings.
        self._settings = {
            name: default for name, (_, default) in OWN_KEYWORDS.items()
        } | self._settings
        self._schedules = options.schedules_in(self.param_groups, {})
        self._hook_weights()
