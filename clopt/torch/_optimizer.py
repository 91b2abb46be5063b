"""A clopt optimizer behind torch's optimizer interface."""

import copy
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, ClassVar

import torch

from clopt import _checks
from clopt._devices.driver import guard
from clopt._devices.ptx import UnavailableError
from clopt._errors import CheckpointError, Error, warn
from clopt._optim.adapter import GLOBAL, checked_option, defaults_of, refuse_unknown
from clopt._optim.clipping import checked_max_norm
from clopt._optim.optimizer import DEFAULT, Optimizer
from clopt._setting import Setting
from clopt._tensors.tensor import dotted
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._adapter import TorchAdapter
from clopt.torch._base import Base
from clopt.torch._header import HEADER
from clopt.torch._keywords import OWN_KEYWORDS, sorted_out
from clopt.torch._offload import Offload
from clopt.torch._on_host import OnHost
from clopt.torch._on_stream import OnStream
from clopt.torch._options import kept, plain
from clopt.torch._release import limits
from clopt.torch._release.hooks import Release, take_over
from clopt.torch._saving import finished
from clopt.torch._weights import (
    all_params,
    is_filled,
    label_of,
    names_of,
    require_filled,
    trained_among,
)


class StateDictError(CheckpointError, ValueError):
    """torch raises ValueError for a state dict that does not fit."""


class TorchOptimizer(Base):
    _kind: ClassVar[type[Optimizer]]

    def __init__(
        self,
        params: Any,
        lr: Any = DEFAULT,
        *positional: Any,
        offload: bool = False,
        **options: Any,
    ) -> None:
        options |= {} if lr is DEFAULT else {"lr": lr}
        self._settings, defaults = sorted_out(self._kind, positional, offload, options)
        self._reset()
        if self._settings["gradient_release"]:
            limits.require_possible(self, None)
        if zero := sharding.constructing_zero():
            self._zero = zero.process_group
            zero.register_state_dict_pre_hook(self._pass_header_on)
        super().__init__(
            dotted(params).items() if isinstance(params, Mapping) else params, defaults
        )
        if self._awaits_weights():
            for group in self.param_groups:
                for name in filter(group.__contains__, defaults_of(self._kind._declaration)):
                    checked_option(self._kind._declaration, name, plain(group[name], name))
        else:
            with torch.no_grad(), guard, self._turn:
                (adapter := self._current()).follow_options()
                adapter.check_options()
        self._hook_weights()

    def _hook_weights(self) -> None:
        if self._settings["gradient_release"]:
            limits.require_possible(self, self._adapter)
            self._release = self._release or Release(self)
            self._release.follow_weights()
        take_over(all_params(self.param_groups), self._release)

    def _awaits_weights(self) -> bool:
        """Lazy and meta weights do not tell yet which device to open."""
        return not (self._adapter or all(map(is_filled, all_params(self.param_groups))))

    def _is_capturable(self) -> bool:
        return any(each.get("capturable") for each in (self._settings, *self.param_groups))

    def _reset(self) -> None:
        self._adapter, self._turn = None, threading.RLock()
        self._retired: list[TorchAdapter] = []  # A graph may still use their memory.
        self._zero = self._release = None
        self._schedules = {}
        self.last_step = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # torch.compile is to run the step as it is, and cannot see into it.
        (self._untraced_step if torch.compiler.is_compiling() else self._take_step)()
        return loss

    def _take_step(self) -> None:
        if getattr(self, "found_inf", None):  # A wrapper of this optimizer has called `step`.
            self._skip()
            return
        self._scaler_skips, scale = 0, getattr(self, "grad_scale", None)
        self._follow_schedules()
        self._require_no_stale_replay()
        only = self._release.prepare_end() if self._release else None
        with torch.no_grad(), guard, self._turn:
            self._current().step(1.0 if scale is None else 1 / float(scale), only)
        self._mind_graphs()

    _untraced_step = torch._disable_dynamo(_take_step)  # type: ignore[attr-defined]

    def _require_scalable(self) -> None:
        if self._release:
            raise limits.needs_all_gradients("GradScaler", "train in bfloat16, which needs none")

    def accumulating(self) -> AbstractContextManager[None]:
        """With `gradient_release`, backward passes inside only add to the gradients."""
        return self._release.accumulating() if self._release else nullcontext()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._release:
            self._release.refuse_skipping()

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the live scale of the `scaler`, if there is one. It does not wait."""
        if (scaler := self._settings["scaler"]) is None:
            return loss
        self._saving_adapter()  # That puts the scale where the weights are.
        on_device = getattr(scaler.array, "tensor", None)
        scale = scaler.scale if on_device is None else on_device.to(loss.device, copy=True)
        scaled: torch.Tensor = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
        return scaled

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_global(param_group)
        super().add_param_group(param_group)
        param_group.update({k: kept(v) for k, v in param_group.items() if k in self.defaults})
        if callable(param_group["lr"]):
            self._schedules[len(self.param_groups) - 1] = param_group["lr"]
        param_group.pop(HEADER, None)  # A copy of another optimizer's group has that one's.
        if self._adapter:
            try:
                with torch.no_grad(), guard, self._turn:
                    if not self._adapter.add_last_group():
                        self._current()
            except Exception:
                self.param_groups.pop()
                raise
            param_group |= {n: self.param_groups[0][n] for n in self._adapter.shared_states}
            take_over(param_group["params"], self._release)
        if self._release:
            self._release.follow_weights()

    def state_dict(self, portable: bool = False) -> dict[str, Any]:
        """As torch's. With `portable`, a copy with narrow state decoded, for torch's optimizers."""
        if self._release:
            self._release.require_between_steps("save")
        self._require_no_stale_replay()
        with torch.no_grad(), guard, self._turn:
            adapter = self._current() if portable else self._saving_adapter()
            adapter.require_savable()
            if adapter.storage_edited():
                with suppress(ValueError):  # The rate may have ended below 0.
                    (adapter := self._current()).follow_options()
                    adapter.check_options()
            header = adapter.settle_header()
            saved = finished(adapter, super().state_dict(), header, portable)
        self._mind_graphs()
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes clopt's state dicts and torch's. On CheckpointError nothing has changed.

        torch's own loader would cast moments and residuals to the weights' dtype.
        """
        state_dict = copy.copy(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        try:
            with torch.no_grad(), guard, self._turn:
                self._current(state=False).load_state_dict(state_dict)
        except CheckpointError as error:
            raise StateDictError(*error.args) from error.__cause__
        if self._release:
            self._release.abandon()
        self._mind_graphs()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _rate(self) -> float:
        """The first group's next rate. Setting it, to a number or a schedule, sets every group."""
        lr = self.param_groups[0]["lr"]
        return float(lr(self.steps) if callable(lr) else lr)

    def _set_rate(self, lr: Any) -> None:
        checked_option(self._kind._declaration, "lr", lr)
        for group in self.param_groups:
            if isinstance(group["lr"], torch.Tensor) and not callable(lr):
                group["lr"].fill_(float(lr))  # A graph may be reading this very tensor.
            else:
                group["lr"] = lr
        self._schedules = dict.fromkeys(range(len(self.param_groups)), lr) if callable(lr) else {}

    def _max_norm(self) -> float | None:
        """The limit of the gradients' global norm, or None. A new one holds from the next step."""
        limit: float | None = self._settings["max_grad_norm"]
        return limit

    def _set_max_norm(self, limit: float | None) -> None:
        if (limit := checked_max_norm(limit)) and self._release:
            raise limits.needs_all_gradients("max_grad_norm")
        if not self._awaits_weights():
            with torch.no_grad(), guard, self._turn:
                self._current().set_max_norm(limit)
        for each in (self._settings, *self.param_groups):
            if "max_grad_norm" in each:
                each["max_grad_norm"] = limit

    def _releases(self) -> bool:
        """Whether weights are updated inside the backward pass. It can be set between steps."""
        return bool(self._settings["gradient_release"])

    def _set_releases(self, releases: bool) -> None:
        if releases := _checks.flag("gradient_release", releases):
            limits.require_possible(self, self._adapter)
        if self._release:
            self._release.require_between_steps("set gradient_release")
            self._release.stop()
        self._settings["gradient_release"], self._release = releases, None
        self._hook_weights()
        if self._adapter:
            self._adapter.follow_release()

    lr, max_grad_norm = Setting(_rate, _set_rate), Setting(_max_norm, _set_max_norm)
    gradient_release = Setting(_releases, _set_releases)

    @property
    def steps(self) -> int:
        """How many steps were applied."""
        with torch.no_grad(), guard, self._turn:
            return self._current().core.steps

    @property
    def state_nbytes(self) -> int:
        with torch.no_grad(), guard, self._turn:
            (adapter := self._current()).follow_options()
            return adapter.core.state_nbytes

    def ema(self) -> list[torch.Tensor]:
        """A copy of each weight's running average, in the order of the weights."""
        if all(group["ema_decay"] is None for group in self.param_groups):
            raise ValueError("there is no average of the weights; pass ema_decay to the optimizer")
        with self._turn:
            return [
                self.state.get(p, {})
                .get("ema", p.detach())
                .to(p.device, torch.promote_types(p.dtype, torch.float32), copy=True)
                for p in all_params(self.param_groups)
            ]

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the weights hold their running average. On leaving they get every bit back."""
        return self._saving_adapter().averaged(self._call)

    def __getstate__(self) -> dict[str, Any]:
        if self._release:
            self._release.require_between_steps("copy the optimizer")
        if self._adapter:
            with self._turn:
                self._adapter.require_whole()
                self._adapter.settle_header()
        # A queue cannot be copied, so the copy takes the default one.
        return super().__getstate__() | {"_settings": self._settings | {"queue": None}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._reset()
        super().__setstate__(state)
        self._settings = OWN_KEYWORDS | self._settings
        self._follow_schedules()
        self._hook_weights()

    def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        with torch.no_grad(), guard, self._turn:
            (adapter := self._current()).follow_options()
            return adapter.call(name, *arguments, **options)

    def _read(self, name: str) -> Any:
        with torch.no_grad(), guard, self._turn:
            (adapter := self._current()).follow_options()
            return getattr(adapter.core, name)

    def _pass_header_on(self, zero: Any) -> None:
        """ZeRO saves its own copy of the groups, which it took as the last step returned."""
        with torch.no_grad(), guard, self._turn:
            zero.param_groups[0][HEADER] = self._saving_adapter().settle_header()

    def _saving_adapter(self) -> TorchAdapter:
        """A checkpoint is not to fail on what has been done to the weights."""
        return self._adapter or self._current()

    def _current(self, state: bool = True) -> TorchAdapter:
        """The adapter, once it has caught up with what was done to the weights and the state.

        Weights that went to another device, or were taken out of a group, need a new one. It
        starts from nothing, and takes in the old one's state as it would any other.
        """
        if self._adapter and self._adapter.follow_weights():
            if state:
                self._adapter.follow_state()
            return self._adapter
        if self._adapter:
            if self._adapter.holds_average:
                raise Error(
                    "weights were moved or taken out inside averaged(), and keep the average"
                )
            self._adapter.settle_header()
            if self._settings["scaler"]:
                self._settings["scaler"]._serve(None)
        (adapter := self._new_adapter()).follow_state(inherits=True)
        old, self._adapter = self._adapter, adapter
        if old and old.captured:
            self._retired.append(old)
            old.note_stale_graphs()
            _warn_of_graphs()
        return adapter

    def _mind_graphs(self) -> None:
        if self._adapter and self._adapter.captured and self._adapter.graphs_fell_behind():
            self._adapter.note_stale_graphs()
            _warn_of_graphs()

    def _require_no_stale_replay(self) -> None:
        for adapter in (self._adapter, *self._retired):
            if adapter and adapter.captured:
                adapter.require_no_stale_replay()

    def _new_adapter(self) -> TorchAdapter:
        options, params = dict(self._settings), all_params(self.param_groups)
        names, trained = names_of(self.param_groups), trained_among(params, self.state)
        trained = trained or [index for index, param in enumerate(params) if is_filled(param)]
        require_filled(params, names, trained)
        device = views.local(params[trained[0]]).device if trained else torch.device("cpu")
        label = label_of(names, trained[0]) if trained else ""
        del options["capturable"], options["gradient_release"]
        kind = Offload if options.pop("offload") else OnHost if device.type == "cpu" else OnStream
        try:
            return kind(self, device, trained, options)
        except UnavailableError as reason:
            raise ValueError(f"{label} cannot be stepped in place on {device}: {reason}") from None

    def _refuse_global(self, group: Mapping[str, Any]) -> None:
        # ZeroRedundancyOptimizer repeats the constructor's keywords in each group, and copies them.
        for name in (GLOBAL.keys() & group.keys()) - {"scaler"}:
            if group[name] != self._settings[name]:
                refuse_unknown("a group", [name], {})


def _warn_of_graphs() -> None:
    warn(
        "the weights, their state's format or the seed have changed since a step was captured, "
        "and that graph does not follow; capture it again",
        RuntimeWarning,
    )
