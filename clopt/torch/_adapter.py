"""A clopt optimizer behind torch's optimizer interface."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from clopt import _checks
from clopt._errors import CheckpointError
from clopt._optim import matching, restore, snapshot
from clopt._optim.groups import GLOBAL, STORAGE, defaults_of, refuse_unknown
from clopt._optim.judge import StepResult
from clopt._optim.optimizer import DEFAULT, Optimizer
from clopt._runtime.driver import guard
from clopt.torch import _sharding as sharding
from clopt.torch import _views as views
from clopt.torch._binding import Binding, all_params
from clopt.torch._state import Window

# In the first group, as JSON: what belongs to no tensor. Only groups and tensors' own state
# survive torch's distributed checkpoints.
_PROGRESS = "clopt"


class Adapter(torch.optim.Optimizer):
    _kind: ClassVar[type[Optimizer]]
    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf`.

    def __init__(
        self, params: Any, lr: Any = DEFAULT, *, offload: bool = False, **options: Any
    ) -> None:
        for name in ("foreach", "fused", "capturable"):
            options.pop(name, None)
        if options.pop("differentiable", False):
            raise ValueError("differentiable=True is not supported: autograd cannot see a step")
        defaults = defaults_of(self._kind._declaration)
        refuse_unknown(type(self).__name__, options, defaults | GLOBAL)
        options |= {} if lr is DEFAULT else {"lr": lr}
        self._settings = {name: options.pop(name, default) for name, default in GLOBAL.items()}
        self._settings["offload"] = _checks.flag("offload", offload)
        self._reset()
        self._zero = sharding.zero_group()
        super().__init__(
            params.items() if isinstance(params, Mapping) else params, defaults | options
        )
        with torch.no_grad(), guard:
            self._sync()

    def _reset(self) -> None:
        self._bound: tuple[Binding, Window] | None = None
        self._progress: str | None = None  # as the optimizer itself last wrote it
        self._zero = None
        #: What the last step found: `.skipped` and `.grad_norm`.
        self.last_step: StepResult | None = None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if float(getattr(self, "found_inf", None) or 0):
            self.last_step = StepResult(None, skipped=True)
            return loss
        scale = getattr(self, "grad_scale", None)
        with guard:
            binding, window = self._sync()
            result, grads = binding.step(1.0 if scale is None else 1 / float(scale))
            self.last_step = result
            if not window.complete:
                window.update(self.state, grads, applied=not result.skipped)
            self._note_progress(binding)
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_global(param_group)
        super().add_param_group(param_group)
        if self._bound:
            try:
                with torch.no_grad(), guard:
                    self._sync()
            except Exception:
                self.param_groups.pop()
                raise

    def state_dict(self, portable: bool = False) -> dict[str, Any]:
        """As torch's. With `portable`, a copy with narrow state decoded, for torch's optimizers."""
        with torch.no_grad(), guard:
            binding, _ = self._sync()
            saved = super().state_dict()
            state = {key: copy.copy(entry) for key, entry in saved["state"].items()}
            if portable:
                keys = [key for group in saved["param_groups"] for key in group["params"]]
                key_of = dict(zip(map(id, all_params(self.param_groups)), keys, strict=True))
                with binding.residence.turn():
                    decoded = binding.core.state_dict(portable=True)["state"]
                for index, entry in decoded.items():
                    param = binding.params[index]
                    state[key_of[id(param)]] = {
                        name: sharding.like(param, torch.from_numpy(array))
                        if array.ndim and array.shape == views.local(param).shape
                        else torch.from_numpy(array)
                        for name, array in entry.items()
                    }
        # torch counts on the host, in floats.
        for entry in [e for e in state.values() if isinstance(e, dict) and "step" in e]:
            step = int(entry["step"])
            entry["step"] = torch.tensor(
                step, dtype=torch.float32 if step <= 2**24 else torch.float64
            )
        for group, own in zip(
            saved["param_groups"], binding.core._engine.roster.groups, strict=True
        ):
            group.pop("scaler", None)
            group["lr"] = own.rate(binding.core.steps) if own.scheduled else group["lr"]
        return saved | {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes clopt's state dicts and torch's. On CheckpointError nothing has changed.

        torch's own loader would cast moments and residuals to the weights' dtype.
        """
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, dict(state_dict)) or state_dict
        with torch.no_grad(), guard:
            self._sync()
            old_groups, old_state = [dict(group) for group in self.param_groups], self.state
            try:
                with restore.well_formed():
                    self._sync(self._stage(state_dict))
            except CheckpointError:
                self.state = old_state
                for group, old in zip(self.param_groups, old_groups, strict=True):
                    group.clear()
                    group.update(old)
                raise
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _stage(self, saved: Mapping[str, Any]) -> dict[int, Any]:
        """Put saved entries and options where `_sync` will find them."""
        groups, about = saved["param_groups"], saved.get("clopt")
        header = about or json.loads(groups[0].get(_PROGRESS, "null"))
        if header:
            snapshot.require_version(header["version"])
        matching.require_same_optimizer(self._kind._declaration, header, groups)
        params = all_params(self.param_groups)
        names = [
            n
            for group in self.param_groups
            for n in group.get("param_names", [None] * len(group["params"]))
        ]
        keys = matching.match_tensors(names, about, groups)
        homes = [k for k, group in enumerate(self.param_groups) for _ in group["params"]]
        matched = matching.match_groups(homes, len(self.param_groups), keys, groups)
        for group, its_saved in zip(self.param_groups, matched, strict=True):
            own = {"params", "param_names", *STORAGE, *GLOBAL, *["lr"] * callable(group["lr"])}
            group.update({k: copy.deepcopy(v) for k, v in its_saved.items() if k not in own})
        pairs = list(zip(params, keys, strict=True))
        state = {param: dict(saved["state"][key]) for param, key in pairs if key in saved["state"]}
        self.state = defaultdict(dict, state)
        if not header:  # torch keeps no count of its own, but a tensor never left out has it.
            steps = max((int(entry.get("step", 0)) for entry in state.values()), default=0)
            header = json.loads(self._progress or "{}") | {"steps": steps}
        self.param_groups[0][_PROGRESS] = json.dumps(header | {"weights": None})
        return {id(param): about["weights"][key] for param, key in pairs} if about else {}

    @property
    def steps(self) -> int:
        """How many steps were applied."""
        with torch.no_grad(), guard:
            return self._sync()[0].core.steps

    @property
    def state_nbytes(self) -> int:
        with torch.no_grad(), guard:
            return self._sync()[0].core.state_nbytes

    def ema(self) -> list[torch.Tensor]:
        """A copy of each weight's running average, in the order of the weights."""
        if all(group["ema_decay"] is None for group in self.param_groups):
            raise ValueError("there is no average of the weights; pass ema_decay to the optimizer")
        return [
            self.state.get(p, {})
            .get("ema", p.detach())
            .to(p.device, torch.promote_types(p.dtype, torch.float32), copy=True)
            for p in all_params(self.param_groups)
        ]

    def __getstate__(self) -> dict[str, Any]:
        # A queue cannot be copied, so the copy takes the default one.
        return super().__getstate__() | {"_settings": self._settings | {"queue": None}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._reset()
        super().__setstate__(state)

    def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        with torch.no_grad(), guard:
            binding, _ = self._sync()
            with binding.residence.turn(weights=True):
                result = getattr(binding.core, name)(*arguments, **options)
            binding.changed(binding.params)
            self._note_progress(binding)
        return result

    def _sync(self, about: Mapping[int, Any] | None = None) -> tuple[Binding, Window]:
        """Catch up with whatever was done to the tensors, the groups and the state."""
        groups, wanted = self.param_groups, {id(p) for p, entry in self.state.items() if entry}
        bound = self._bound
        progress = groups[0].get(_PROGRESS, self._progress)
        if bound is None or not bound[0].fits(groups, wanted):
            bound = self._bind(wanted)
        binding, window = bound
        checked = None
        if progress is not None and (progress != self._progress or bound is not self._bound):
            with restore.well_formed():
                checked = snapshot.checked_progress(json.loads(progress))
        for group in groups:
            self._refuse_global(group)
        binding.follow(groups)
        window.adopt(self.state, about)
        window.update(self.state)
        if checked:
            snapshot.restore_progress(binding.core._engine, checked)
        if checked or groups[0].get(_PROGRESS) is None:
            self._note_progress(binding)
        self._bound = bound
        return bound

    def _refuse_global(self, group: Mapping[str, Any]) -> None:
        # ZeroRedundancyOptimizer repeats the constructor's keywords in each group, and copies them.
        for name in (GLOBAL.keys() & group.keys()) - {"scaler"}:
            if group[name] != self._settings[name]:
                refuse_unknown("a group", [name], {})

    def _bind(self, wanted: set[int]) -> tuple[Binding, Window]:
        """A new binding starts from nothing, and adopts the old one's state like any other."""
        if self._bound and self._settings["scaler"]:
            self._settings["scaler"]._serve(None)
        binding = Binding(self._kind, self.param_groups, self._settings, self._zero, wanted)
        return binding, Window(binding)

    def _note_progress(self, binding: Binding) -> None:
        header = {"version": snapshot.VERSION, "optimizer": self._kind._declaration.name}
        progress = json.dumps(header | snapshot.progress(binding.core._engine))
        self.param_groups[0][_PROGRESS] = self._progress = progress
