"""Rule times storage: everything about one tensor that decides its kernels and its state."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from clopt._dtypes import FLOAT32, DType, arithmetic
from clopt._errors import BuildError
from clopt._launch import formats
from clopt._launch.formats import Format
from clopt._launch.layout import Layout
from clopt._optim import rule
from clopt._optim.declare import Declaration, Level, State
from clopt._optim.rule import Rule
from clopt._runtime import render

_EMA = State(initial="p")


class Structure(NamedTuple):
    """What of a group's options is more than a number."""

    flags: tuple[tuple[str, bool], ...]  # A number is on unless it is 0 or None.
    averages: bool
    master_bits: int
    stochastic_rounding: bool
    state_dtype: str | None


def structure_of(declaration: Declaration, options: Mapping[str, Any]) -> Structure:
    members = declaration.members(options)
    return Structure(
        # A rate of 0 is an ordinary point of a schedule.
        tuple((name, bool(value)) for name, value in members.items() if name != "lr"),
        options["ema_decay"] is not None,
        options["master_bits"],
        options["stochastic_rounding"],
        options["state_dtype"],
    )


class Kept(NamedTuple):
    """One state of one tensor."""

    name: str
    per: Level
    format: Format
    initial: float | str
    bit: int  # in the tensor's mask of states that hold a value


@dataclass(frozen=True)
class Recipe:
    rule: Rule
    arithmetic: DType
    weight: Format
    states: tuple[Kept, ...]
    numbers: tuple[str, ...]  # what the kernels read from the group's record, in order


def all_states(declaration: Declaration) -> dict[str, State]:
    return {"ema": _EMA, **declaration.states}


def kept_as(declaration: Declaration, structure: Structure, name: str, dtype: DType) -> Kept:
    states = all_states(declaration)
    state, stored = states[name], formats.plain(arithmetic(dtype))
    wide = state.wide_if and dict(structure.flags).get(state.wide_if)
    if state.moment and structure.state_dtype and not wide:
        stored = formats.MOMENTS[structure.state_dtype][state.moment - 1]
    return Kept(name, state.per, stored, state.initial, list(states).index(name))


def rule_of(template: str, structure: Structure, dtype: DType, matrix: bool) -> Rule:
    text = render.fragment(template, {**dict(structure.flags), "matrix": matrix})
    if structure.averages:
        text += render.fragment("step/ema.cl.j2", {})
    return rule.parse(text, arithmetic(dtype) == FLOAT32)


def recipe_of(
    declaration: Declaration, structure: Structure, numbers: tuple[str, ...], layout: Layout
) -> Recipe:
    """`numbers` names all that the group has to offer."""
    return _recipe(declaration, structure, numbers, layout.dtype, len(layout.shape) >= 2)


@lru_cache(256)
def _recipe(
    declaration: Declaration,
    structure: Structure,
    numbers: tuple[str, ...],
    dtype: DType,
    matrix: bool,
) -> Recipe:
    parsed = rule_of(declaration.template, structure, dtype, matrix)
    lines = [s for s in parsed.sections if s.level not in ("element", "tensor")]
    if lines and not matrix:
        raise BuildError(
            f"{lines[0].where}: a tensor of fewer than two axes has no {lines[0].level}; "
            "put this section under {% if matrix %}"
        )
    names = [name for name in all_states(declaration) if name in parsed.words]
    states = tuple(kept_as(declaration, structure, name, dtype) for name in names)
    parsed.require_order({kept.name: kept.per for kept in states})
    used = parsed.words | {kept.initial for kept in states}
    return Recipe(
        parsed,
        arithmetic(dtype),
        formats.for_weight(dtype, structure.master_bits, structure.stochastic_rounding),
        states,
        ("grad_factor", *(name for name in numbers if name in used)),
    )
