"""A rule as it applies to one tensor: all that decides that tensor's kernels and its state."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import dropwhile
from typing import Any, NamedTuple

from clopt import _checks
from clopt._dtypes import FLOAT32, DType, arithmetic
from clopt._errors import BuildError
from clopt._ops import formats
from clopt._ops.formats import Format
from clopt._ops.orthogonalize import Settings
from clopt._programs import render
from clopt._rules import parse
from clopt._rules.axes import LINES
from clopt._rules.calls import Iteration
from clopt._rules.declare import C_WORDS, Choice, Declaration, Level, Triples
from clopt._rules.order import require_order
from clopt._rules.parse import Reduction, Section
from clopt._rules.statements import assigns_existing
from clopt._tensors.layout import Layout


class Structure(NamedTuple):
    """What of a group's options is more than a number."""

    flags: tuple[tuple[str, object], ...]  # A number is on unless it is 0 or None.
    averages: bool
    master_bits: int
    stochastic_rounding: bool
    state_dtype: str | None
    numbers: tuple[str, ...]  # the names of all that the group has to offer
    stacked: bool | None  # whether only a weight's last two axes are its matrix


def structure_of(declaration: Declaration, options: Mapping[str, Any]) -> Structure:
    """The rate must be a number. That it is 0 is an ordinary point of a schedule."""
    members, declared = declaration.members(options), declaration.hyperparameters
    choices = [name for name in declared if isinstance(declared[name], Choice | Triples)]
    return Structure(
        tuple((n, v if n in choices else bool(v)) for n, v in members.items() if n != "lr"),
        options["ema_decay"] is not None,
        options["master_bits"],
        options["stochastic_rounding"],
        options["state_dtype"],
        tuple(declaration.numbers(options)),
        None if members.get("stacked") is None else bool(members["stacked"]),
    )


class StoredState(NamedTuple):
    """A declared state, with the format in which one tensor keeps it."""

    name: str
    per: Level
    format: Format
    initial: float | str
    bit: int  # in the tensor's mask of states that hold a value
    divisor: str | None  # the second moment, for a format that is a ratio


@dataclass(frozen=True)
class TensorRule:
    sections: tuple[Section, ...]
    arithmetic: DType
    weight: Format
    states: tuple[StoredState, ...]
    numbers: tuple[str, ...]  # what the kernels read of the group's, in order
    shared: tuple[str, ...] = ()  # the states per optimizer that it mentions
    stacked: bool = False  # Each matrix of the last two axes is orthogonalized by itself.

    @cached_property
    def iteration(self) -> Iteration | None:
        return next((section.iteration for section in self.sections if section.iteration), None)

    @cached_property
    def sums(self) -> bool:
        """Whether it sums over the tensor, or along one of its axes."""
        return any(map(_sums, self.sections))

    @cached_property
    def sums_after_iteration(self) -> bool:
        return any(map(_sums, dropwhile(lambda section: not section.iteration, self.sections)))

    @cached_property
    def across(self) -> tuple[Section, ...]:
        return _across(self.sections)

    @property
    def scalars(self) -> tuple[str, ...]:
        """What its sections per tensor leave for later ones."""
        return tuple(name for s in self.sections if s.level == "tensor" for name in s.scalars)


def _sums(section: Section) -> bool:
    return bool(section.reductions) and section.level != "optimizer" and not section.iteration


def _across(sections: Iterable[Section]) -> tuple[Section, ...]:
    """The sections per optimizer, as those of a tensor that is handed its sums."""
    return tuple(
        replace(s, level="tensor", reductions=tuple(map(_handed, s.reductions)), reduced=())
        for s in sections
        if s.level == "optimizer"
    )


def _handed(reduction: Reduction) -> Reduction:
    return reduction._replace(argument="")


def stored_state(
    declaration: Declaration, structure: Structure, name: str, dtype: DType
) -> StoredState:
    state, format = declaration.all_states[name], formats.plain(arithmetic(dtype))
    wide = state.wide_if and dict(structure.flags).get(state.wide_if)
    least_bits = state.least_bits if wide or not state.wide_if else None
    if state.moment and structure.state_dtype and (least_bits or not wide):
        format = formats.for_moment(state.moment, structure.state_dtype, least_bits or 0)
    divisor = state.int4 if isinstance(state.int4, str) else None
    if format.packed and divisor:
        format = formats.RATIO
    bit = list(declaration.all_states).index(name)
    return StoredState(name, state.per, format, state.initial, bit, divisor)


def sections_of(
    template: str, structure: Structure, dtype: DType, matrix: bool
) -> tuple[Section, ...]:
    numbers = {name for name, value in structure.flags if value is not None} & {*structure.numbers}
    flags = {
        name: render.OnOrOff(name, bool(value)) if name in numbers else value
        for name, value in structure.flags
    }
    texts = [render.rule(template, flags | {"matrix": matrix})]
    if structure.averages:
        texts.append(render.rule("step/ema.cl.j2", {}))
    single = arithmetic(dtype) == FLOAT32
    return tuple(section for text in texts for section in parse.parse(text, single))


@lru_cache(256)
def tensor_rule(
    declaration: Declaration, structure: Structure, dtype: DType, matrix: bool
) -> TensorRule:
    sections = sections_of(declaration.template, structure, dtype, matrix)
    lines = [section for section in sections if section.level in LINES]
    if lines and not matrix:
        raise BuildError(
            f"{lines[0].where}: a tensor of fewer than two axes has no {lines[0].level}; "
            "put this section under {% if matrix %}"
        )
    for section in sections:
        _require_iterable(section, structure, matrix)
    words = parse.words_of(sections)
    names = [name for name in declaration.all_states if name in words]
    states = tuple(stored_state(declaration, structure, name, dtype) for name in names)
    numbers = {*structure.numbers, "step", "numel"}
    require_order(sections, {state.name: state.per for state in states}, numbers)
    if not any(assigns_existing(section.tokens, "p") for section in sections):
        which = "two or more axes" if matrix else "fewer than two axes"
        raise BuildError(
            f"{declaration.template}:1: for a weight of {which} with these options, the rule "
            "never assigns to p, and so would move nothing. Look for a missing semicolon, or if "
            "that is meant, write p = p;"
        )
    return TensorRule(
        sections,
        arithmetic(dtype),
        formats.for_weight(dtype, structure.master_bits, structure.stochastic_rounding),
        tuple(state for state in states if state.per != "optimizer"),
        _numbers(declaration, structure, words, states),
        tuple(state.name for state in states if state.per == "optimizer"),
        bool(structure.stacked) and any(section.iteration for section in sections),
    )


@lru_cache(64)
def shared_rule(declaration: Declaration, structure: Structure, dtype: DType) -> TensorRule:
    """What runs once for a whole optimizer, in the form of one tensor's rule."""
    sections = tensor_rule(declaration, structure, dtype, True).across
    states = tuple(
        stored_state(declaration, structure, name, dtype)._replace(per="tensor")
        for name in declaration.shared_states
    )
    numbers = _numbers(declaration, structure, parse.words_of(sections), states)
    return TensorRule(sections, dtype, formats.plain(dtype), states, numbers)


def _numbers(
    declaration: Declaration,
    structure: Structure,
    words: frozenset[str],
    states: Sequence[StoredState],
) -> tuple[str, ...]:
    names, used = [state.name for state in states], words | {state.initial for state in states}
    numbers = [name for name in structure.numbers if name in used and name not in names]
    if taken := C_WORDS.intersection([*numbers, *names]):
        raise BuildError(f"{declaration.name}: OpenCL C has the name {min(taken)!r}; rename it")
    return ("grad_factor", *numbers)


def _require_iterable(section: Section, structure: Structure, matrix: bool) -> None:
    if section.iteration and not matrix:
        raise BuildError(
            f"{section.where}: a tensor of fewer than two axes cannot be orthogonalized; "
            "put this under {% if matrix %}"
        )
    for name in section.iteration.names if section.iteration else ():
        if name not in dict(structure.flags):
            raise BuildError(
                f"{section.where}: orthogonalize() takes a number or the name of a hyperparameter "
                f"other than lr, not {name!r}"
            )


def require_suitable(
    label: str, layout: Layout, declaration: Declaration, structure: Structure, rule: TensorRule
) -> None:
    """Raise ValueError if a group with this structure would train the weight wrongly."""
    shape, name = layout.shape, declaration.name
    if rule.iteration and len(shape) == 3 and structure.stacked is None:
        declare = f'add "stacked": Hyper(False) to {name}.hyperparameters, and '
        raise ValueError(
            f"{label} has shape {shape}, which may be a stack of matrices or a convolution's "
            f"kernel; {'' if 'stacked' in declaration.hyperparameters else declare}give its group "
            "stacked=True for a stack, as of experts, or stacked=False for a convolution"
        )
    for state in rule.states:
        if state.format.packed and not _stands_int4(declaration, rule, state):
            raise ValueError(
                f"{label}: {name} cannot keep {state.name} in int4, which would fail where "
                'gradients differ greatly in size; give its group state_dtype="int8". (The author '
                "of a rule allows int4 with State(int4=...).)"
            )
    rounds_to_nearest = structure.master_bits == 16 and not structure.stochastic_rounding
    if declaration.needs_small_steps and layout.dtype.itemsize == 2 and rounds_to_nearest:
        raise ValueError(
            f"{label} is {layout.dtype.name}, and with master_bits=16 {name}'s first steps would "
            "be rounded away, so it would never move; pass stochastic_rounding=True, or more bits"
        )


def _stands_int4(declaration: Declaration, rule: TensorRule, state: StoredState) -> bool:
    if state.divisor:
        return any(each.name == state.divisor for each in rule.states)
    return bool(declaration.all_states[state.name].int4)


def settings_of(iteration: Iteration, members: Mapping[str, Any]) -> Settings:
    """The call's arguments as they are for one group."""

    def value(given: float | str) -> tuple[str, Any]:
        return (
            (given, members[given]) if isinstance(given, str) else ("orthogonalize's number", given)
        )

    numbers = [_checks.number(*value(each)) for each in iteration.coefficients]
    triples = tuple(zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True))
    steps = _checks.whole(*value(iteration.steps), "[0, 100)")
    if len(triples) not in (1, steps):
        raise ValueError(f"orthogonalize() has {steps} steps, and coefficients for {len(triples)}")
    eps = _checks.number(*value(iteration.eps), _checks.NOT_NEGATIVE)
    return Settings(triples * (steps // len(triples)), eps)


def possible_states(
    declaration: Declaration, structure: Structure, layout: Layout
) -> Iterator[frozenset[str]]:
    """The states that a weight's rule would have with one flag changed, with none, or with all."""
    flags = dict(structure.flags)
    switches = [name for name, value in flags.items() if not isinstance(value, tuple)]
    edits = [{name: not flags[name]} for name in switches]
    for edit in [*edits, dict.fromkeys(switches, False), dict.fromkeys(switches, True)]:
        other = structure._replace(flags=tuple((flags | edit).items()), averages=False)
        try:
            rule = tensor_rule(declaration, other, layout.dtype, len(layout.shape) >= 2)
        except BuildError:  # A rule need not work with options that are not in use.
            continue
        yield frozenset(state.name for state in rule.states)
