"""Reading a rule's template: its sections, and the reductions that divide it into passes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from clopt._programs.marks import SECTION
from clopt._programs.tokens import Token, closing, joined, names, split_at_commas, tokenize
from clopt._rules import calls
from clopt._rules.calls import Iteration
from clopt._rules.declare import LEVELS, RESERVED, Level
from clopt._rules.macros import preprocessed
from clopt._rules.statements import LOOPS, assigned, declarations

_REDUCTIONS = ("sum", "mean", "norm")


class Reduction(NamedTuple):
    """A call of sum, mean or norm, which the section's code now knows as `name`."""

    name: str
    function: str
    argument: str
    end_of_line: str  # with the mark of the line that it was on


@dataclass(frozen=True)
class Section:
    level: Level
    code: str = ""
    reductions: tuple[Reduction, ...] = ()
    scalars: tuple[str, ...] = ()  # what it declares for later sections
    where: str = ""
    iteration: Iteration | None = None  # It stands for a call of orthogonalize, and takes its norm.
    # Of the code, and of the reductions' arguments. Their texts are compared in their place.
    tokens: Sequence[Token] = field(default=(), compare=False)
    reduced: Sequence[Token] = field(default=(), compare=False)

    @cached_property
    def words(self) -> frozenset[str]:
        return names(self.tokens) | self.reduced_words

    @cached_property
    def reduced_words(self) -> frozenset[str]:
        return names(self.reduced)


def words_of(sections: Iterable[Section]) -> frozenset[str]:
    return frozenset().union(*(section.words for section in sections))


@lru_cache(256)
def parse(marked: str, single: bool) -> tuple[Section, ...]:
    """With `single`, literals become float32, so that one rule serves both precisions."""
    tokens = preprocessed(tokenize(marked))
    if single:
        tokens = list(map(_in_single_precision, tokens))
    if tokens and tokens[0].kind != "section":
        tokens.insert(0, tokens[0]._replace(kind="section", text=f"{SECTION}element"))
    starts = [index for index, token in enumerate(tokens) if token.kind == "section"]
    sections: list[Section] = []
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=False):
        sections += _sections(tokens[start], tokens[start + 1 : end], sections)
    return tuple(sections)


def _in_single_precision(token: Token) -> Token:
    text = token.text.lower()
    fraction_or_exponent = "p" in text if text.startswith("0x") else "." in text or "e" in text
    if token.kind == "number" and fraction_or_exponent and text[-1] in "0123456789.":
        return token._replace(text=f"{token.text}f")
    return token


def _sections(tag: Token, code: Sequence[Token], earlier: Sequence[Section]) -> list[Section]:
    """What follows one {% per %} tag. A call of orthogonalize makes three sections of it."""
    level = tag.text.removeprefix(SECTION)
    if level not in LEVELS:
        raise tag.error(f"per {level}: use one of {', '.join(LEVELS)}")
    if call := calls.call_in(code):
        if level != "element":
            raise call.name.error("orthogonalize() belongs in a section per element")
        return [*_sections(tag, call.before, ()), _iteration(call), *_sections(tag, call.after, ())]
    if not code:
        return []
    if level == "element":
        _refuse_reductions(code)
        return [Section(level, _lines(code), where=tag.where, tokens=code)]
    # Sums over all tensors have the same names for each, whatever others it takes.
    shared = level == "optimizer"
    count = sum(len(s.reductions) for s in earlier if (s.level == "optimizer") == shared)
    code, reductions, reduced = _without_reductions(code, "_total" if shared else "", count)
    scalars = [each.name for each in declarations(code) if each.is_scalar]
    for name in scalars:
        if name.text in RESERVED:
            raise name.error(f"kernels cannot use the name {name.text!r}; rename it")
    exported = tuple(name.text for name in scalars)
    return [Section(level, _lines(code), reductions, exported, tag.where, None, code, reduced)]


def _lines(code: Sequence[Token]) -> str:
    return f"{joined(code)}{code[-1].mark}\n"


def _refuse_reductions(code: Sequence[Token]) -> None:
    if (index := calls.find(code, *_REDUCTIONS)) is not None:
        raise code[index].error(
            f"{code[index].text}() belongs in a section per tensor, row, column, matrix or "
            "optimizer"
        )


def _iteration(call: calls.Call) -> Section:
    _refuse_reductions(call.argument)
    target = call.name._replace(text=calls.ARGUMENT)
    argument = [target, *call.argument]
    stored = f"{calls.ARGUMENT} = {joined(call.argument)}"
    norm = Reduction(f"{calls.ARGUMENT}_norm", "norm", stored, f"{argument[-1].mark}\n")
    return Section("tensor", "", (norm,), (), call.name.where, call.iteration, (), argument)


def _without_reductions(
    code: Sequence[Token], prefix: str, count: int
) -> tuple[Sequence[Token], tuple[Reduction, ...], Sequence[Token]]:
    """The code with a name in each reduction's place, the reductions, and their arguments."""
    reductions: list[Reduction] = []
    reduced: list[Token] = []
    while (index := calls.find(code, *_REDUCTIONS)) is not None:
        function, end = code[index], closing(code, index + 1)
        argument = code[index + 2 : end]
        _require_reducible(code, index, argument)
        name = f"{prefix}_{function.text}_{count + len(reductions)}"
        reductions.append(Reduction(name, function.text, joined(argument), f"{code[end].mark}\n"))
        reduced += argument
        code = [*code[:index], function._replace(text=name), *code[end + 1 :]]
    return code, tuple(reductions), reduced


def _require_reducible(code: Sequence[Token], index: int, argument: Sequence[Token]) -> None:
    """An argument is computed in an earlier pass, which must give what C would give in place."""
    function = code[index]
    if not argument or len(split_at_commas(argument)) > 1 or list(assigned(argument)):
        raise function.error(f"{function.text}() takes one expression, which assigns nothing")
    start, end = calls.statement_around(code, index)
    # In a loop, the lines below the call also run before it.
    earlier = code[: end if names(code[start:index]) & LOOPS else index]
    early = names(argument) & {earlier[k].text for k in assigned(earlier)}
    if (inner := calls.find(argument, *_REDUCTIONS)) is not None:
        early |= {f"the inner {argument[inner].text}()"}
    if early:
        raise function.error(
            f"{function.text}() is taken before its section runs, and so before {min(early)} is "
            "set; start another section above this line"
        )
