"""What an optimizer says about itself. Kernels, allocation and checkpoint keys follow from it."""

import inspect
import math
import re
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from clopt import _checks

Level = Literal["element", "row", "column", "matrix", "tensor", "optimizer"]
LEVELS: tuple[Level, ...] = get_args(Level)

# Names that mean something in every rule, or in the kernels that call it.
RESERVED = frozenset(
    {"p", "g", "step", "numel", "ema", "ema_decay", "maximize", "matrix", "grad_factor", "params"}
    | {"i", "n", "row", "table", "chunk", "first", "end", "start", "tile", "turn", "part", "key"}
    | {"dice", "active", "aligned", "whole_chunk", "rescale", "factor", "p_residual"}
    | {"numbers", "counter", "scalars", "verdict"}
)

# OpenCL C's own, and the macros and types that rules get. A number may have one if only Jinja or
# `constants` uses it.
C_WORDS = frozenset(
    {"auto", "break", "case", "const", "continue", "default", "do", "else", "enum", "extern", "for"}
    | {"goto", "if", "inline", "register", "restrict", "return", "sizeof", "static", "struct"}
    | {"switch", "typedef", "union", "volatile", "while", "true", "false", "signed", "unsigned"}
    | {"bool", "char", "short", "int", "long", "half", "float", "double", "void"}
    | {"kernel", "global", "local", "constant", "private", "generic"}
    | {"read_only", "write_only", "read_write"}
    | {"real", "scalar", "EPSILON", "INFINITY", "NAN", "GROUP", "WIDTH", "WHOLE", "LANES"}
)

_LEAST_LOG = -200.0  # for a beta of 0: its powers vanish, and its products stay finite


@dataclass(frozen=True)
class Hyper:
    """A hyperparameter: a number, a tuple of numbers, or (if its default is a bool) a flag.

    Without a default it is required; a default of None makes None a valid value. `within` is
    an interval such as "[0, 1)", or one for each member of a tuple. A template knows the
    members of `betas` as `beta1`, `beta2` and so on.
    """

    default: Any = inspect.Parameter.empty
    within: str | tuple[str, ...] = "[0, inf)"

    def __post_init__(self) -> None:
        for interval in [self.within] if isinstance(self.within, str) else self.within:
            _checks.bounds(interval)

    def _type(self) -> Any:
        """The type of its values, for the constructor's signature."""
        if isinstance(self.default, tuple):
            return Sequence[float | None] if None in self.default else Sequence[float]
        return {bool: bool, type(None): float | None}.get(type(self.default), float)

    def _checked(self, name: str, value: Any) -> Any:
        if isinstance(self.default, bool):
            return _checks.flag(name, value)
        if not isinstance(self.default, tuple):
            return _optional(name, value, self.default, str(self.within))
        length = len(self.default)
        if isinstance(value, str) or not hasattr(value, "__iter__"):
            raise TypeError(f"{name} must be {length} numbers, not {value!r}")
        if len(value := tuple(value)) != length:
            raise ValueError(f"{name} must be {length} numbers, not {value!r}")
        intervals = [self.within] * length if isinstance(self.within, str) else self.within
        members = enumerate(zip(value, self.default, intervals, strict=True))
        return tuple(_optional(f"{name}[{k}]", *member) for k, member in members)

    def _members(self, name: str, value: Any) -> dict[str, Any]:
        """What a template knows of a checked value, by name."""
        if not isinstance(self.default, tuple):
            return {name: value}
        stem = name.removesuffix("s") if len(name) > 3 else name  # betas, but eps
        return {f"{stem}{k}": member for k, member in enumerate(value, 1)}


class Triples(Hyper):
    """Three numbers, or a sequence of such triples. Jinja sees a list of all the numbers' names."""

    def _type(self) -> Any:
        return Sequence[float] | Sequence[Sequence[float]]

    def _checked(self, name: str, value: Any) -> Any:
        check = super()._checked
        if isinstance(value, Iterable) and not isinstance(value, str):
            value = tuple(value)
            if value and all(np.ndim(each) for each in value):
                return tuple(check(f"{name}[{k}]", each) for k, each in enumerate(value))
        return check(name, value)

    def _members(self, name: str, value: Any) -> dict[str, Any]:
        members = super()._members(name, value)
        if np.ndim(value[0]):
            members = {f"{n}_{k}": x for n, xs in members.items() for k, x in enumerate(xs, 1)}
        return members | {name: tuple(members)}


class HyperOrNone(Hyper):
    """A number that may be None, though its default is not."""

    def _type(self) -> Any:
        return float | None

    def _checked(self, name: str, value: Any) -> Any:
        return _optional(name, value, None, str(self.within))


class Count(Hyper):
    """A whole number."""

    def _type(self) -> Any:
        return int

    def _checked(self, name: str, value: Any) -> Any:
        return _checks.whole(name, value, str(self.within))


@dataclass(frozen=True)
class Choice(Hyper):
    """One of several names, which only Jinja sees."""

    among: tuple[str | None, ...] = ()

    def _type(self) -> Any:
        return Literal[self.among]

    def _checked(self, name: str, value: Any) -> Any:
        return _checks.choice(name, value, self.among)


class LaterHyper(Hyper):
    """A hyperparameter that was added after a release, so that old checkpoints lack it."""


class Stacking(LaterHyper):
    """The hyperparameter `stacked`: True, False, or None for a user who has not said."""

    def _type(self) -> Any:
        return bool | None

    def _checked(self, name: str, value: Any) -> Any:
        return None if value is None else _checks.flag(name, value)


def _optional(name: str, value: Any, default: Any, interval: str) -> float | None:
    return None if value is None and default is None else _checks.number(name, value, interval)


@dataclass(frozen=True)
class State:
    """Something that a rule keeps from step to step. It exists only if the rule mentions it.

    `per` is what there is one of it for. `initial` is a number, the name of a hyperparameter,
    or "p" for the weight, taken at the tensor's first step. `moment` lets `state_dtype` narrow
    it: 1 for a signed average, 2 for one that is never negative. It keeps `least_bits` all
    the same. With `wide_if`, it does so only while that flag is set, and by default keeps them all.

    A moment is refused in int4 unless `int4` says that it stands so few bits. For a first moment
    that the step divides by the root of a second one, give that one's name. Otherwise give True.
    """

    per: Level = "element"
    initial: float | str = 0
    moment: Literal[1, 2] | None = None
    wide_if: str | None = None
    least_bits: Literal[8, 16] | None = None
    int4: bool | str = False

    def __post_init__(self) -> None:
        _checks.choice("per", self.per, LEVELS)
        _checks.choice("moment", self.moment, (1, 2, None))
        _checks.choice("least_bits", self.least_bits, (8, 16, None))
        if not isinstance(self.initial, str):
            _checks.number("initial", self.initial)
        if self.per != "element" and (self.moment or self.initial == "p"):
            raise ValueError(
                "only state per element can be a moment, or start from the weight; leave out "
                'moment and initial="p"'
            )
        if isinstance(self.int4, str) and self.moment != 1:
            raise ValueError("only a state with moment=1 can name another as its int4")


_EMA = State(initial="p")


@dataclass(frozen=True, eq=False)
class Declaration:
    """An `Optimizer` subclass's class attributes, checked."""

    name: str
    template: str
    hyperparameters: Mapping[str, Hyper]
    states: Mapping[str, State]
    check: Callable[[Mapping[str, Any]], None]
    constants: Callable[[Mapping[str, Any]], Mapping[str, float]]
    needs_small_steps: bool  # The rule cannot start if its first, tiny steps are rounded away.
    # Whether, with these options, a gradient of 0 leaves an element and its state as they are.
    rests: Callable[[Mapping[str, Any]], bool]
    only_sparse: bool

    def __post_init__(self) -> None:
        if "lr" not in self.hyperparameters:
            raise TypeError(f"{self.name}.hyperparameters must include 'lr'")
        for kind, declared in ((Hyper, self.hyperparameters), (State, self.states)):
            for name, value in declared.items():
                if not isinstance(value, kind):
                    raise TypeError(f"{self.name}: {name!r} must be a clopt.{kind.__name__}")
                if name in RESERVED or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
                    raise TypeError(f"{self.name}: kernels cannot use the name {name!r}; rename it")
        defaults = {name: hyper.default for name, hyper in self.hyperparameters.items()}
        known = self.members(defaults)
        if len(known) < sum(len(h._members(n, h.default)) for n, h in self.hyperparameters.items()):
            raise TypeError(
                f"{self.name}: a hyperparameter has the name of a tuple's member, as beta1 has "
                "beside betas; rename it"
            )
        derived = {prefix + name for name in known for prefix in ("one_minus_", "log_")}
        if taken := derived & {*known, *self.states}:
            raise TypeError(f"{self.name}: clopt derives a number named {min(taken)!r}; rename it")
        for name, state in self.states.items():
            if name in known or name.removesuffix("_scale") in self.states.keys() - {name}:
                raise TypeError(f"{self.name}: the name {name!r} is taken; rename the state")
            for other in (state.initial, state.wide_if):
                if isinstance(other, str) and other not in ("p", *known):
                    raise TypeError(
                        f"{self.name}: {name!r} names {other!r}, which is neither a hyperparameter "
                        f"nor p; to start from something else, test {name}_is_new in the rule"
                    )
            if isinstance(state.int4, str) and self.states.get(state.int4, _EMA).moment != 2:
                raise TypeError(f"{self.name}: {name!r} names {state.int4!r}, no second moment")

    @property
    def all_states(self) -> dict[str, State]:
        """Its own, and the average of the weights, which any optimizer can keep."""
        return {"ema": _EMA, **self.states}

    @property
    def tensor_states(self) -> dict[str, State]:
        return {name: state for name, state in self.all_states.items() if state.per != "optimizer"}

    @property
    def shared_states(self) -> tuple[str, ...]:
        return tuple(name for name, state in self.states.items() if state.per == "optimizer")

    def members(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Each hyperparameter's value, with tuples taken apart."""
        members: dict[str, Any] = {}
        for name, hyper in self.hyperparameters.items():
            members |= hyper._members(name, options[name])
        return members

    def numbers(self, options: Mapping[str, Any]) -> dict[str, float]:
        """Every number that a rule may use. They are derived here, in double precision."""
        numbers: dict[str, float] = {}
        for name, value in (self.members(options) | {"ema_decay": options["ema_decay"]}).items():
            if not isinstance(value, bool | str | tuple):
                number = numbers[name] = math.nan if value is None else value
                numbers[f"one_minus_{name}"] = 1 - number
                numbers[f"log_{name}"] = math.log(number) if number > 0 else _LEAST_LOG
        numbers.update(self.constants(options))
        return numbers

    def derived_from_rate(self, options: Mapping[str, Any]) -> set[str]:
        """The numbers, beside lr itself, that may change with it."""
        constants = self.constants(watched := _Watched(options))
        return {"one_minus_lr", "log_lr", *(constants if watched.rate_was_read else ())}


class _Watched(UserDict[str, Any]):
    rate_was_read = False

    def __getitem__(self, name: str) -> Any:
        self.rate_was_read |= name == "lr"
        return super().__getitem__(name)
