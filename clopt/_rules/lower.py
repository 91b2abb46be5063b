"""Lowering a rule to the passes that run it, in order.

A rule reads as straight-line code. Each reduction in it ends a pass. A pass over the elements
runs every element section written before it, and only the last pass stores: recomputing costs
less than a trip through memory. A call of orthogonalize ends a pass too, which keeps its argument.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from clopt._devices.profile import Profile, Shape
from clopt._dtypes import C_TYPES, DType
from clopt._errors import BuildError
from clopt._launch.kernel import Kernel, Operand
from clopt._ops import elementwise, formats, rows
from clopt._ops.elementwise import Sum, Variable
from clopt._rules.axes import LINES
from clopt._rules.calls import ARGUMENT, RESULT
from clopt._rules.declare import Level
from clopt._rules.parse import Section, words_of
from clopt._rules.passes import AxisPass, ElementPass, LinePass, Pass, TensorPass
from clopt._rules.tensor_rule import StoredState, TensorRule

_GEOMETRY = tuple(f"{level}_{part}" for level in LINES for part in ("length", "inner"))
_EMPTY = Section("tensor")


class Phase(NamedTuple):
    """What runs for all tensors before the next section per optimizer."""

    passes: tuple[Pass, ...]
    summing: Pass | None = None  # takes that section's sums


class Lowered(NamedTuple):
    phases: tuple[Phase, ...]
    # What follows for one batch of matrices after another. The first writes what is to be
    # orthogonalized, with its norm, and the others read the result.
    batched: tuple[Pass, ...] = ()


@lru_cache(256)
def lower(
    profile: Profile,
    rule: TensorRule,
    p: Variable,
    g: Variable | None,
    verdict_type: str | None,
    workspace: tuple[DType, DType] | None,
) -> Lowered:
    """`p` and `g` are as their user stores them, and `verdict_type` is None if there is none.

    `workspace` has the dtypes of the argument of orthogonalize, and of its result.
    Without a gradient it is one pass, which changes the weights alone and counts no step.
    """
    lowering = _Lowering(profile, rule, p, g, verdict_type, workspace)
    return (
        lowering.step() if g else Lowered((Phase((lowering.over_elements(rule.sections, None),)),))
    )


@lru_cache(64)
def lower_across(profile: Profile, rule: TensorRule, verdict_type: str | None) -> tuple[Pass, ...]:
    """For a `shared_rule`: the pass that counts the step, and one for each section."""
    nothing = Variable("p", rule.weight)
    lowering = _Lowering(profile, rule, nothing, nothing, verdict_type, None)
    opening = lowering.per_tensor(_EMPTY, advances=True)
    return opening, *(lowering.per_tensor(section, shared=True) for section in rule.sections)


class _Lowering:
    def __init__(
        self,
        profile: Profile,
        rule: TensorRule,
        p: Variable,
        g: Variable | None,
        verdict_type: str | None,
        workspace: tuple[DType, DType] | None,
    ) -> None:
        self._profile, self._rule, self._p, self._g = profile, rule, p, g
        self._verdict_type, self._ctype = verdict_type, C_TYPES[rule.arithmetic]
        self._argument, self._result = map(formats.plain, workspace or [rule.arithmetic] * 2)
        # Every number that is kept for the tensor, a row, a column or a matrix, as it appears.
        self._levels: dict[str, Level] = {s.name: s.per for s in rule.states if s.per != "element"}
        self._levels |= dict.fromkeys(rule.shared, "optimizer")
        self._scalars: list[str] = []  # the tensor's own, so far
        self._started: set[str] = set()  # states that have had their initial value

    def step(self) -> Lowered:
        sections = list(self._rule.sections)
        opens = sections and sections[0].level == "tensor" and not sections[0].reductions
        passes = [self.per_tensor(sections.pop(0) if opens else _EMPTY, advances=True)]
        if self._g and self._g.summed:
            per_element = [state for state in self._rule.states if state.per == "element"]
            passes += map(self._starting, sorted(per_element, key=lambda state: state.format.ratio))
        phases: list[Phase] = []
        so_far: list[Section] = []
        for section in sections:
            if section.level == "element":
                so_far.append(section)
            elif section.level == "optimizer":
                summing = self.over_elements(so_far, section) if section.reductions else None
                phases, passes = [*phases, Phase(tuple(passes), summing)], []
                self._levels |= dict.fromkeys(section.scalars, "optimizer")
            elif section.iteration:
                phases.append(Phase(tuple(passes)))
                passes = [self.over_elements(so_far, section)]
            elif section.level == "tensor":
                passes += [self.over_elements(so_far, section)] if section.reductions else []
                passes.append(self.per_tensor(section))
            else:
                passes += [self._along_axis(section)] if section.reductions else []
                passes.append(self._per_line(section))
        last = (*passes, self.over_elements(so_far, None))
        if self._rule.iteration:
            return Lowered(tuple(phases), last)
        return Lowered((*phases, Phase(last)))

    def over_elements(self, sections: Sequence[Section], summing: Section | None) -> Pass:
        reductions = summing.reductions if summing else ()
        words = words_of(sections) | (summing.reduced_words if summing else set())
        if self._g and not summing:  # A state that is only summed must get its initial value too.
            words |= {s.name for s in self._rule.states if s.per == "element"}
        divisors = {s.name: s.divisor for s in self._rule.states if s.divisor and s.format.ratio}
        words |= {divisor for name, divisor in divisors.items() if name in words}
        states = [s for s in self._rule.states if s.per == "element" and s.name in words]
        writes = bool(self._g) and not summing
        variables = [
            replace(self._p, format=self._rule.weight, writes=not summing),
            *([self._g] if self._g else []),
            *(
                Variable(s.name, s.format, True, writes, divisor=divisors.get(s.name))
                for s in states
            ),
            *([Variable(ARGUMENT, self._argument, False, True)] if ARGUMENT in words else []),
            *([Variable(RESULT, self._result)] if RESULT in words else []),
        ]
        spread = tuple((name, self._levels[name]) for name in self._mentioned(words, *LINES))
        operands, context = self._uniforms(words, states)
        code = "".join(section.code for section in sections)
        kernel = elementwise.declare(
            self._profile,
            "step/elements.cl.j2",
            "measure" if summing else "update",
            self._rule.arithmetic,
            variables,
            sums=[Sum(r.name, "norm" if r.function == "norm" else "sum") for r in reductions],
            operands=[*operands, *(Operand(name, self._ctype) for name, _ in spread)],
            fields=("random_stream", *_sizes(words), *(_GEOMETRY if spread else ())),
            context=context | {"code": code, "reductions": reductions, "spread": spread},
            rough=any(state.format.random for state in states),
        )
        is_sparse = self._g and self._g.summed
        return ElementPass(rows.walking(kernel, self._profile) if is_sparse else kernel)

    def _starting(self, state: StoredState) -> Pass:
        """Gives all rows of a state their initial value, if the state is new."""
        divisor = state.divisor if state.format.ratio else None
        variables = [Variable(state.name, state.format, False, True, divisor=divisor)]
        variables += [Variable(s.name, s.format) for s in self._rule.states if s.name == divisor]
        if state.initial == "p":
            variables.append(replace(self._p, format=self._rule.weight))
        operands, context = self._uniforms(frozenset(), [state])
        kernel = elementwise.declare(
            self._profile,
            "step/elements.cl.j2",
            "start",
            self._rule.arithmetic,
            variables,
            operands=operands,
            fields=("random_stream", "numel"),
            context=context | {"code": "", "reductions": (), "spread": ()},
        )
        return ElementPass(rows.walking(kernel, self._profile, every_row=True))

    def _along_axis(self, section: Section) -> Pass:
        words = section.reduced_words
        if section.level == "matrix":
            plain = formats.plain(self._rule.arithmetic)
            variables = [Variable(name, plain) for name in self._mentioned(words, "row")]
        else:
            variables = [v for v in (self._p, self._g) if v and v.name in words]
        declared = {"p", "g", *self._levels, *(state.name for state in self._rule.states)}
        allowed = {*(v.name for v in variables), *self._mentioned(words, "tensor", "optimizer")}
        if stray := (words & declared) - allowed:
            what = "numbers per row" if section.level == "matrix" else "p and g"
            raise BuildError(f"{section.where}: this section can sum {what}, not {min(stray)}")
        # A task wanders over the whole tensor, so no operand moves from piece to piece.
        operands = [replace(variable.operands[0], itemsize=0) for variable in variables]
        operands += [Operand(f"{r.name}_parts", self._ctype, True) for r in section.reductions]
        context = {"variables": tuple(variables)}
        return AxisPass(self._by_line("axis", section, words, (), operands, context), section.level)

    def _per_line(self, section: Section) -> Pass:
        own = self._mentioned(section.words, section.level)
        starting = [s for s in self._rule.states if s.name in own and s.name not in self._started]
        operands = [Operand(name, self._ctype, True) for name in (*own, *section.scalars)]
        operands += [Operand(f"{r.name}_parts", self._ctype) for r in section.reductions]
        kernel = self._by_line("lines", section, section.words, starting, operands, {"own": own})
        self._started.update(own)
        self._levels |= dict.fromkeys(section.scalars, section.level)
        sums = tuple(f"{r.name}_parts" for r in section.reductions)
        return LinePass(kernel, section.level, sums=sums)

    def _by_line(
        self,
        name: str,
        section: Section,
        words: frozenset[str],
        starting: Sequence[StoredState],
        operands: Sequence[Operand],
        context: Mapping[str, object],
    ) -> Kernel:
        """A kernel in which each work-item takes its own task or line."""
        shape = self._profile.shape(self._rule.arithmetic.itemsize)
        uniform, shared = self._uniforms(words, starting)
        return Kernel(
            f"step/{name}.cl.j2",
            f"{name}_per_{section.level}",
            self._rule.arithmetic,
            shape,
            max(shape.group, 64),
            (*operands, *uniform),
            (*_sizes(words), "length", "inner", "parts"),
            context=(*shared.items(), *context.items(), ("section", section)),
        )

    def per_tensor(self, section: Section, advances: bool = False, shared: bool = False) -> Pass:
        states = [state for state in self._rule.states if state.per == "tensor"]
        own = tuple(s.name for s in states if advances or s.name in section.words)
        words = section.words.difference(own)
        uniform, context = self._uniforms(words, states if advances else (), writes=True)
        context |= {"section": section, "own": own, "advances": advances}
        context |= {"counted": True, "fans": ()} if shared else {}
        alone = shared or not section.reductions
        group = self._profile.group_of(1 if alone else self._profile.max_group)
        kernel = Kernel(
            "step/tensor.cl.j2",
            "advance" if advances else "per_tensor",
            self._rule.arithmetic,
            Shape(group, 4),
            1,
            (
                *(Operand(name, self._ctype, True) for name in own),
                *(Operand(f"{r.name}_partials", "scalar4") for r in section.reductions),
                *[Operand("numel", "scalar4")] * shared,
                *uniform,
            ),
            ("partials_count",) if shared else (*_sizes(words), "partials_count"),
            context=tuple(context.items()),
        )
        self._scalars += section.scalars
        sums = tuple(f"{r.name}_partials" for r in section.reductions)
        return TensorPass(kernel, advances, sums=sums)

    def _mentioned(self, words: frozenset[str], *levels: Level) -> tuple[str, ...]:
        return tuple(n for n, level in self._levels.items() if n in words and level in levels)

    def _uniforms(
        self, words: frozenset[str], starting: Sequence[StoredState], writes: bool = False
    ) -> tuple[list[Operand], dict[str, object]]:
        """What kernels/step/uniforms.cl.j2 needs. `starting` get their initial value here."""
        rule, tensor_states = self._rule, self._mentioned(words, "tensor", "optimizer")
        words |= {state.initial for state in starting if isinstance(state.initial, str)}
        operands = [
            Operand("numbers", "Numbers"),
            Operand("counter", "Counter", writes),
            Operand("scalars", "Scalars", writes),
            *([Operand("verdict", "Verdict")] if self._verdict_type else []),
            *(Operand(name, self._ctype) for name in tensor_states),
        ]
        return operands, {
            "rule": rule,
            "numbers": tuple(name for name in rule.numbers if name in words),
            "scalars": tuple(name for name in self._scalars if name in words),
            "tensor_states": tensor_states,
            "fans": _sizes(words)[1:],
            "counted": False,
            "counts": "step" in words,
            "starting": tuple(starting),
            "maybe_new": tuple(
                s.name for s in rule.states if s in starting or f"{s.name}_is_new" in words
            ),
            "verdict_type": self._verdict_type,
            "stepping": self._g is not None,
        }


def _sizes(words: frozenset[str]) -> tuple[str, ...]:
    """The names of a tensor's sizes that code with these words can use."""
    return "numel", *(name for name in ("fan_out", "fan_in") if name in words)
