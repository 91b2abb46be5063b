"""The class that every optimizer, built in or a user's own, derives from."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar, Self

from clopt import _checks
from clopt._change import Change
from clopt._checkpoint import file, load, matching, save
from clopt._devices.arrays import device_for
from clopt._devices.driver import guard
from clopt._errors import warn
from clopt._optim import ema, template
from clopt._optim.clipping import Clipping, StepResult, checked_max_norm
from clopt._optim.step import Stepper
from clopt._params.framework import Framework
from clopt._params.groups import (
    COMMON,
    GLOBAL,
    Group,
    as_groups,
    checked_option,
    defaults_of,
    rate_at,
    refuse_unknown,
)
from clopt._params.params import Params
from clopt._params.progress import Progress
from clopt._params.shared import SharedState
from clopt._rules.declare import Declaration, Hyper, State
from clopt._setting import Setting
from clopt._tensors.tensor import Readable

Rate = float | Callable[[int], float]
Grads = Iterable[Readable | None] | Mapping[str, Any]

DEFAULT: Any = inspect.Parameter.empty


class Optimizer:
    """Updates weights in place, with one fused kernel for many tensors.

    `params` is an iterable of tensors, a mapping from name to tensor, or a sequence of groups
    `{"params": ..., **overrides}`. `lr` is a number, or a function of `steps`. The keywords are
    the subclass's hyperparameters, and those that docs/reference.md lists for every optimizer.

    A subclass sets `template`, `hyperparameters` and `states`, and may define `check` and
    `constants`. See docs/writing-an-optimizer.md.
    """

    template: ClassVar[str | os.PathLike[str]]
    hyperparameters: ClassVar[Mapping[str, Hyper]]
    states: ClassVar[Mapping[str, State]] = {}

    _declaration: ClassVar[Declaration]
    _needs_small_steps: ClassVar[bool] = False
    _framework = Framework()

    @staticmethod
    def check(options: Mapping[str, Any]) -> None:
        """Raise ValueError if a group's options, each valid alone, do not go together."""

    @staticmethod
    def constants(options: Mapping[str, Any]) -> Mapping[str, float]:
        """More numbers for the template, derived from a group's options in double precision."""
        return {}

    def __init_subclass__(cls) -> None:
        if not (hasattr(cls, "template") and hasattr(cls, "hyperparameters")):
            return
        author = template.author_of(cls)
        if taken := cls.hyperparameters.keys() & (COMMON | GLOBAL).keys():
            raise TypeError(f"{cls.__name__}: every optimizer has {min(taken)!r} already")
        cls._declaration = Declaration(
            author.__name__,
            template.find(author),
            dict(cls.hyperparameters),
            dict(cls.states),
            cls.check,
            cls.constants,
            cls._needs_small_steps,
        )
        if cls.__init__ is Optimizer.__init__:
            cls.__signature__ = signature_of(cls._declaration)  # type: ignore[attr-defined]

    def __init__(self, params: Any, lr: Rate = DEFAULT, **options: Any) -> None:
        if not hasattr(self, "_declaration"):
            raise TypeError(f"{type(self).__name__} must set `template` and `hyperparameters`")
        declaration = template.as_it_is_now(type(self), self._declaration)
        defaults = defaults_of(declaration)
        refuse_unknown(type(self).__name__, options, defaults | GLOBAL)
        options = defaults | GLOBAL | options | ({} if lr is DEFAULT else {"lr": lr})
        # A default that every group overrides is checked all the same.
        self._defaults = {
            name: value if value is DEFAULT else checked_option(declaration, name, value)
            for name, value in options.items()
            if name in defaults
        }
        groups = [Group(declaration, given, self._defaults) for given in as_groups(params)]
        seed = _checks.integer("seed", options["seed"], -(2**63), 2**64 - 1)
        missing = _checks.choice("missing_grad", options["missing_grad"], ("skip", "error"))
        if self._framework.whole_model:
            _require_sense(groups)
        self._lock = threading.RLock()
        with guard:
            device = device_for((a for group in groups for a in group.arrays), options["queue"])
            clipping = Clipping(
                device, options["max_grad_norm"], options["scaler"], options["skip_nonfinite"]
            )
            progress = Progress(seed, clipping.scaler, SharedState(device, declaration))
            self._params = Params(declaration, device, self._framework, progress)
            self._params.add(groups)
        self._stepper = Stepper(self._params, clipping, require_grads=missing == "error")
        if clipping.scaler:
            clipping.scaler._serve(self._stepper)

    @classmethod
    def _for_framework(cls, framework: Framework, *arguments: Any, **options: Any) -> Self:
        """The constructor for adapters. A subclass's own `__init__` might not pass a keyword on."""
        optimizer = cls.__new__(cls)
        optimizer._framework = framework
        cls.__init__(optimizer, *arguments, **options)
        return optimizer

    def step(
        self, grads: Grads, *, grad_scale: float = 1.0, zero_grads: bool = False
    ) -> StepResult:
        """Unscale, check, clip and update. With device arrays it does not wait for the device,
        unless a schedule needs to know how many steps were skipped.

        `grads` is a sequence in the order of the weights, or a mapping by name. None, or an
        absent name, leaves that weight, its state and its step count alone. `grad_scale`
        multiplies the gradients as they are read. `zero_grads` clears them afterwards.
        """
        grad_scale = _checks.number("grad_scale", grad_scale)
        with guard, self._lock:
            return self._stepper.step(grads, grad_scale, zero_grads)

    @property
    def lr(self) -> float:
        """The first group's next rate. Setting it, to a number or a schedule, sets every group."""
        lr = self.param_groups[0]["lr"]
        return rate_at(self._declaration, lr, self.steps if callable(lr) else 0)

    @lr.setter
    def lr(self, lr: Rate) -> None:
        lr = checked_option(self._declaration, "lr", lr)
        with self._lock:
            Change(partial(group.update, lr=lr) for group in self.param_groups).make()

    def _max_norm(self) -> float | None:
        """The limit of the gradients' global norm, or None. A new one holds from the next step."""
        return self._stepper.clipping.max_norm

    def _set_max_norm(self, limit: float | None) -> None:
        with self._lock:
            self._stepper.set_max_norm(checked_max_norm(limit))

    max_grad_norm = Setting(_max_norm, _set_max_norm)

    @property
    def steps(self) -> int:
        """How many steps were applied. Skipped ones do not count, so this may wait for one."""
        with guard, self._lock:
            return self._params.progress.steps

    def _shared_state(self) -> dict[str, float]:
        with guard, self._lock:
            return self._params.progress.shared.read()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's tensors and options. An edit to an option holds from the next step."""
        return self._params.live

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add `{"params": ..., **overrides}`. Its gradients follow those of the earlier groups."""
        with guard, self._lock:
            self._params.add([Group(self._declaration, param_group, self._defaults)])

    def ema(self) -> Any:
        """A copy of the weights' running average: a dict if they have names, else a list."""
        with guard, self._lock:
            self._params.refresh()
            names, copies = self._params.names, ema.averages(self._params)
            return dict(zip(names, copies, strict=True)) if names else copies

    def averaged(self) -> AbstractContextManager[None]:
        """Inside, the weights hold their running average. On leaving they get every bit back."""
        return ema.swapped(self._params, self._swap_average)

    def _swap_average(self, inward: bool) -> None:
        with guard, self._lock:
            (ema.swap_in if inward else ema.swap_out)(self._params)

    @property
    def state_nbytes(self) -> int:
        """Bytes of state on the device, residuals and the average included."""
        with guard, self._lock:
            self._params.refresh()
            return sum(param.nbytes for param in self._params.all)

    def state_dict(self, portable: bool = False) -> dict[str, Any]:
        """A snapshot in torch's layout, with NumPy values, that keeps every stored bit.

        With `portable`, narrow state is decoded and residuals are left out, as torch needs.
        Its loader also needs each array as a tensor, from `torch.from_numpy`.
        """
        with guard, self._lock:
            return save.state_dict(self._params, portable)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from clopt's or torch's state dict. On CheckpointError nothing has changed."""
        with guard, self._lock:
            self._params.follow_weights()
            load.load(self._params, matching.match(self._params, state_dict))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state, without the weights, as one safetensors file, atomically."""
        file.save(self.state_dict(), path, self._params)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file that `save` wrote. On CheckpointError nothing has changed."""
        self.load_state_dict(file.load(path, self._params))

    def source(self) -> str:
        """The OpenCL C of a step, for gradients that are stored as their weights are."""
        with guard, self._lock:
            texts = dict.fromkeys(source.text for source, _ in self._stepper.sources())
        return f"\n// {'=' * 77}\n\n".join(texts)

    def __repr__(self) -> str:
        params = self._params
        return f"<{type(self).__name__} of {len(params.all)} tensors on {params.device.name}>"

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer cannot be pickled or copied; use state_dict() or save()")


def _require_sense(groups: list[Group]) -> None:
    arrays = [array for group in groups for array in group.arrays]
    if not arrays:
        raise ValueError("params is empty; if it is a generator, it may have been used up")
    narrow = any(
        getattr(array, "dtype", None) is None or array.dtype.itemsize <= 2 for array in arrays
    )
    if not narrow and any(group.options["master_bits"] != 32 for group in groups):
        warn(
            "master_bits and stochastic_rounding are for 16-bit weights, and there are none; "
            "convert the weights to bfloat16 or float16, or leave these options out",
        )


def signature_of(declaration: Declaration, **more: Any) -> inspect.Signature:
    """The constructor as `help` and editors should show it."""
    parameter = inspect.Parameter
    options = defaults_of(declaration) | GLOBAL | more
    return inspect.Signature(
        [
            parameter("params", parameter.POSITIONAL_OR_KEYWORD),
            parameter("lr", parameter.POSITIONAL_OR_KEYWORD, default=options.pop("lr")),
            *(parameter(name, parameter.KEYWORD_ONLY, default=d) for name, d in options.items()),
        ]
    )
