"""The class that every optimizer, built in or a user's own, derives from."""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from clopt import _checks
from clopt._errors import Error
from clopt._launch.arena import Allocate
from clopt._launch.tensors import AnyArray, stream_for
from clopt._optim import file, members, restore, snapshot
from clopt._optim.averages import averages
from clopt._optim.declare import Declaration, Hyper, State
from clopt._optim.engine import Engine, Stages
from clopt._optim.groups import (
    COMMON,
    GLOBAL,
    Group,
    as_groups,
    checked_option,
    defaults_of,
    refuse_unknown,
)
from clopt._optim.judge import Judge, StepResult
from clopt._optim.roster import Roster
from clopt._runtime.driver import guard

Rate = float | Callable[[int], float]
Grads = Iterable[AnyArray | None] | Mapping[str, AnyArray | None]

DEFAULT: Any = inspect.Parameter.empty
_STEP, _STEP_AND_ZERO = Stages(), Stages(zero=True)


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
    # An adapter sets these before __init__: to put state where its framework can see it, and
    # when it passes only some of a model's tensors, or none.
    _allocate: Allocate | None = None
    _whole_model = True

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
        author = next(base for base in cls.__mro__ if "template" in vars(base))
        if taken := cls.hyperparameters.keys() & (COMMON | GLOBAL).keys():
            raise TypeError(f"{cls.__name__}: every optimizer has {min(taken)!r} already")
        cls._declaration = Declaration(
            author.__name__,
            _find_template(author),
            dict(cls.hyperparameters),
            dict(cls.states),
            cls.check,
            cls.constants,
        )
        if cls.__init__ is Optimizer.__init__:
            cls.__signature__ = signature_of(cls._declaration)  # type: ignore[attr-defined]

    def __init__(self, params: Any, lr: Rate = DEFAULT, **options: Any) -> None:
        if not hasattr(self, "_declaration"):
            raise TypeError(f"{type(self).__name__} must set `template` and `hyperparameters`")
        declaration = self._declaration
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
        if self._whole_model:
            _require_sense(groups)
        self._lock = threading.RLock()
        with guard:
            stream = stream_for((a for group in groups for a in group.arrays), options["queue"])
            judge = Judge(
                stream, options["max_grad_norm"], options["scaler"], options["skip_nonfinite"]
            )
            roster = Roster(declaration, stream, self._allocate or stream.allocate)
            roster.add(groups)
        self._engine = Engine(roster, judge, seed, require_grads=missing == "error")
        if judge.scaler:
            judge.scaler._serve(self._engine)

    def step(
        self, grads: Grads, *, grad_scale: float = 1.0, zero_grads: bool = False
    ) -> StepResult:
        """Unscale, check, clip and update. With device arrays it does not wait for the device.

        `grads` is a sequence in the order of the weights, or a mapping by name. None, or an
        absent name, leaves that weight, its state and its step count alone. `grad_scale`
        multiplies the gradients as they are read. `zero_grads` clears them afterwards.
        """
        grad_scale = _checks.number("grad_scale", grad_scale)
        engine = self._engine
        with guard, self._lock:
            self._require_training()
            stages = _STEP_AND_ZERO if zero_grads else _STEP
            return engine.step(engine.roster.aligned(grads), grad_scale, stages)

    @property
    def lr(self) -> float:
        """The first group's next rate. Setting it, to a number or a schedule, sets every group."""
        with guard, self._lock:
            self._engine.refresh()
            group = self._engine.roster.groups[0]
            return group.rate(self._engine.steps if group.scheduled else 0)

    @lr.setter
    def lr(self, lr: Rate) -> None:
        lr = checked_option(self._declaration, "lr", lr)
        with self._lock:
            for group in self.param_groups:
                group["lr"] = lr

    @property
    def steps(self) -> int:
        """How many steps were applied. Skipped ones do not count, so this may wait for one."""
        with guard, self._lock:
            return self._engine.steps

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's tensors and options. An edit to an option holds from the next step."""
        return self._engine.roster.live

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add `{"params": ..., **overrides}`. Its gradients follow those of the earlier groups."""
        with guard, self._lock:
            self._engine.roster.add([Group(self._declaration, param_group, self._defaults)])

    def ema(self) -> Any:
        """A copy of the weights' running average: a dict if they have names, else a list."""
        with guard, self._lock:
            self._engine.refresh()
            roster = self._engine.roster
            copies = averages(roster)
            return dict(zip(roster.names, copies, strict=True)) if roster.names else copies

    @property
    def state_nbytes(self) -> int:
        """Bytes of state on the device, residuals and the average included."""
        with guard, self._lock:
            self._engine.refresh()
            return members.state_nbytes(self._engine.roster.members)

    def state_dict(self, portable: bool = False) -> dict[str, Any]:
        """A snapshot in torch's layout, with NumPy values, that keeps every stored bit.

        With `portable`, narrow state is decoded and residuals are left out, as torch needs.
        Its loader also needs each array as a tensor, from `torch.from_numpy`.
        """
        with guard, self._lock:
            return snapshot.state_dict(self._engine, portable)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from clopt's or torch's state dict. On CheckpointError nothing has changed."""
        with guard, self._lock:
            restore.load_state_dict(self._engine, state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state, without the weights, as one safetensors file, atomically."""
        file.save(self.state_dict(), path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file that `save` wrote. On CheckpointError nothing has changed."""
        self.load_state_dict(file.load(path))

    def source(self) -> str:
        """The OpenCL C of a step, for gradients that are stored as their weights are."""
        with guard, self._lock:
            return self._engine.source()

    def __repr__(self) -> str:
        roster = self._engine.roster
        device = roster.stream.queue.device.name
        return f"<{type(self).__name__} of {len(roster.members)} tensors on {device}>"

    def __reduce__(self) -> Any:
        raise TypeError("an optimizer cannot be pickled or copied; use state_dict() or save()")

    def _require_training(self) -> None:
        if not self._engine.training:
            raise Error("the weights are in their form for evaluation; call train() first")


def _require_sense(groups: list[Group]) -> None:
    arrays = [array for group in groups for array in group.arrays]
    if not arrays:
        raise ValueError("params is empty; if it is a generator, it may have been used up")
    narrow = any(
        getattr(array, "dtype", None) is None or array.dtype.itemsize <= 2 for array in arrays
    )
    if not narrow and any(group.options["master_bits"] != 32 for group in groups):
        raise ValueError(
            "master_bits and stochastic_rounding are for 16-bit weights, and there are none; "
            "convert the weights to bfloat16 or float16, or leave these options out"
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


def _find_template(author: type[Optimizer]) -> str:
    """A relative path starts beside the class's module, or else in the working folder."""
    module = getattr(sys.modules.get(author.__module__), "__file__", None)
    for folder in ([Path(module).parent] if module else []) + [Path()]:
        if not author.__module__.startswith("clopt.") and (folder / author.template).is_file():
            return str((folder / author.template).resolve())
    return os.fspath(author.template)
