"""Compiling a recipe into the kernels that run it, in order.

A rule reads as straight-line code. Each reduction in it ends a pass. A pass over the elements
runs every element section written before it, and only the last pass stores: recomputing costs
less than a trip through memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from clopt._dtypes import C_TYPES, DType
from clopt._errors import BuildError
from clopt._launch import elements, formats
from clopt._launch.elements import Sum, Variable
from clopt._launch.kernel import Kernel, Operand
from clopt._optim.declare import Level
from clopt._optim.recipe import Recipe
from clopt._optim.rule import Rule, Section
from clopt._runtime.profile import Profile, Shape

LINES: tuple[Level, ...] = ("row", "column", "matrix")
GEOMETRY = tuple(f"{level}_{part}" for level in LINES for part in ("length", "inner"))


class Pass(NamedTuple):
    kernel: Kernel
    # What a unit of its work is: an element, a task of an axis sum, a line, or the tensor.
    kind: Literal["elements", "axis", "lines", "tensor"]
    level: Level = "tensor"


@dataclass(frozen=True)
class Variant:
    """What tensors must have in common to share launches."""

    recipe: Recipe
    weight: Variable
    grad: Variable | None
    judged: DType | None  # the type of the verdict, if the step has one


@lru_cache(256)
def passes_of(profile: Profile, variant: Variant) -> tuple[Pass, ...]:
    return _Compiler(profile, variant, variant.recipe.rule).step()


@lru_cache(64)
def rewrite_of(profile: Profile, variant: Variant, rule: Rule) -> tuple[Pass, ...]:
    """One pass that changes the weights alone, without a gradient and without counting."""
    return (_Compiler(profile, variant, rule).over_elements(rule.sections, None),)


class _Compiler:
    def __init__(self, profile: Profile, variant: Variant, rule: Rule) -> None:
        self._profile, self._variant, self._rule = profile, variant, rule
        self._recipe = recipe = variant.recipe
        self._ctype = C_TYPES[recipe.arithmetic]
        # Every number that is kept for the tensor, a row, a column or a matrix, as it appears.
        self._levels: dict[str, Level] = {
            kept.name: kept.per for kept in recipe.states if kept.per != "element"
        }
        self._scalars: list[str] = []  # the tensor's own, in the order of their record
        self._started: set[str] = set()  # states that have had their initial value

    def step(self) -> tuple[Pass, ...]:
        sections = list(self._rule.sections)
        opens = sections and sections[0].level == "tensor" and not sections[0].reductions
        opening = sections.pop(0) if opens else Section("tensor", "", (), (), "")
        passes = [self._per_tensor(opening, advances=True)]
        so_far: list[Section] = []
        for section in sections:
            if section.level == "element":
                so_far.append(section)
            elif section.level == "tensor":
                passes += [self.over_elements(so_far, section)] if section.reductions else []
                passes.append(self._per_tensor(section))
            else:
                passes += [self._along_axis(section)] if section.reductions else []
                passes.append(self._per_line(section))
        return (*passes, self.over_elements(so_far, None))

    def over_elements(self, sections: Sequence[Section], summing: Section | None) -> Pass:
        variant, reductions = self._variant, summing.reductions if summing else ()
        words = frozenset().union(*(section.words for section in sections))
        words |= summing.reduced_words if summing else set()
        states = [k for k in self._recipe.states if k.per == "element" and k.name in words]
        words |= {k.initial for k in states if isinstance(k.initial, str)}
        weight = variant.weight
        variables = [
            Variable("p", weight.format, True, not summing, True, weight.strided),
            *([variant.grad] if variant.grad else []),
            *(
                Variable(k.name, k.format, writes=bool(variant.grad) and not summing)
                for k in states
            ),
        ]
        spread = self._mentioned(words, LINES)
        operands, context = self._uniforms(words)
        kernel = elements.declare(
            self._profile,
            "step/elements.cl.j2",
            "measure" if summing else "update",
            self._recipe.arithmetic,
            variables,
            sums=[Sum(r.name, "norm" if r.function == "norm" else "sum") for r in reductions],
            operands=[*operands, *(Operand(name, self._ctype) for name, _ in spread)],
            fields=("stream", "numel", *(GEOMETRY if spread else ())),
            context=context
            | {
                "code": "".join(section.code for section in sections),
                "reductions": reductions,
                "spread": spread,
                "starting": tuple(states),
            },
            rough=any(kept.format.random for kept in states),
        )
        return Pass(kernel, "elements")

    def _along_axis(self, section: Section) -> Pass:
        words, variant = section.reduced_words, self._variant
        if section.level == "matrix":
            names = [name for name, _ in self._mentioned(words, ["row"])]
            variables = [Variable(name, formats.plain(self._recipe.arithmetic)) for name in names]
        else:
            assert variant.grad is not None
            dtype, strided = variant.weight.format.dtype, variant.weight.strided
            weight = Variable("p", formats.plain(dtype), users=True, strided=strided)
            variables = [v for v in (weight, variant.grad) if v.name in words]
        declared = {"p", "g", *self._levels, *(kept.name for kept in self._recipe.states)}
        allowed = {v.name for v in variables} | dict(self._mentioned(words, ["tensor"])).keys()
        if stray := (words & declared) - allowed:
            what = "numbers per row" if section.level == "matrix" else "p and g"
            raise BuildError(f"{section.where}: this section can sum {what}, not {min(stray)}")
        # A task wanders over the whole tensor, so no operand moves from piece to piece.
        planes = [
            Operand(o.name, o.ctype, scattered=o.scattered, strided=o.strided)
            for variable in variables
            for o in variable.operands
        ]
        partials = [Operand(f"{r.name}_parts", self._ctype, True) for r in section.reductions]
        kernel = self._kernel(
            "axis", section, words, planes + partials, {"variables": tuple(variables)}
        )
        return Pass(kernel, "axis", section.level)

    def _per_line(self, section: Section) -> Pass:
        level = section.level
        own = [name for name, _ in self._mentioned(section.words, [level])]
        states = [k for k in self._recipe.states if k.name in own and k.name not in self._started]
        operands = [Operand(name, self._ctype, True) for name in (*own, *section.scalars)]
        operands += [Operand(f"{r.name}_parts", self._ctype) for r in section.reductions]
        words = section.words | {k.initial for k in states if isinstance(k.initial, str)}
        context = {"own": tuple(own), "starting": tuple(states)}
        kernel = self._kernel("lines", section, words, operands, context)
        self._started.update(own)
        self._levels |= dict.fromkeys(section.scalars, level)
        return Pass(kernel, "lines", level)

    def _kernel(
        self,
        name: str,
        section: Section,
        words: frozenset[str],
        operands: Sequence[Operand],
        context: Mapping[str, object],
    ) -> Kernel:
        """A kernel in which each work-item takes its own task or line."""
        shape = self._profile.shape(self._recipe.arithmetic.itemsize)
        uniform, uniforms = self._uniforms(words)
        return Kernel(
            f"step/{name}.cl.j2",
            f"{name}_per_{section.level}",
            self._recipe.arithmetic,
            shape,
            max(shape.group, 64),
            (*operands, *uniform),
            ("numel", "length", "inner", "parts"),
            context=(*uniforms.items(), *context.items(), ("section", section)),
        )

    def _per_tensor(self, section: Section, advances: bool = False) -> Pass:
        states = [k for k in self._recipe.states if k.per == "tensor"]
        own = [k for k in states if advances or k.name in section.words]
        words = section.words | {k.initial for k in own if isinstance(k.initial, str)}
        uniform, context = self._uniforms(words - {k.name for k in states}, writes=True)
        context |= {
            "section": section,
            "own": tuple(k.name for k in own),
            "starting": tuple(own if advances else ()),
            "advances": sum(1 << k.bit for k in self._recipe.states) if advances else None,
            "first_scalar": len(self._scalars),
        }
        kernel = Kernel(
            "step/tensor.cl.j2",
            "advance" if advances else "per_tensor",
            self._recipe.arithmetic,
            Shape(self._profile.group_of(self._profile.max_group if section.reductions else 1), 4),
            1,
            (
                *(Operand(k.name, self._ctype, True) for k in own),
                *(Operand(f"{r.name}_partials", "scalar4") for r in section.reductions),
                *uniform,
            ),
            ("numel", "partials_count"),
            context=tuple(context.items()),
        )
        self._scalars += section.scalars
        return Pass(kernel, "tensor")

    def _mentioned(
        self, words: frozenset[str], levels: Sequence[Level]
    ) -> tuple[tuple[str, Level], ...]:
        return tuple(
            (n, level) for n, level in self._levels.items() if n in words and level in levels
        )

    def _uniforms(
        self, words: frozenset[str], writes: bool = False
    ) -> tuple[list[Operand], dict[str, object]]:
        """What kernels/step/uniforms.cl.j2 needs to declare the tensor's numbers."""
        judged = self._variant.judged
        states = [name for name, _ in self._mentioned(words, ["tensor"])]
        operands = [
            Operand("numbers", self._ctype),
            Operand("counter", "Counter", writes),
            Operand("scalars", self._ctype, writes),
            *([Operand("verdict", "Verdict")] if judged else []),
            *(Operand(name, self._ctype) for name in states),
        ]
        return operands, {
            "words": words,
            "numbers": self._recipe.numbers,
            "scalars": tuple(self._scalars),
            "tensor_states": tuple(states),
            "states": self._recipe.states,
            "judged": judged,
            "stepping": self._variant.grad is not None,
        }
