"""Reading a rule's template: its sections, and the reductions that divide it into passes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from clopt._errors import BuildError
from clopt._programs import render, source
from clopt._rules import calls
from clopt._rules.axes import LINES
from clopt._rules.calls import Iteration
from clopt._rules.declare import LEVELS, RESERVED, Level

_REDUCTION = re.compile(r"\b(sum|mean|norm)\s*\(")
_SCALAR = re.compile(r"\bscalar\s+(\w+)\s*[=;]")
_DECLARED = re.compile(r"\b(?:real|scalar|float|double|u?int)\s+(\w+)\s*[=;,]")
_LITERAL = re.compile(r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])")
_END_OF_LINE = re.compile("\0\\d+\0\n")


class Reduction(NamedTuple):
    """A call of sum, mean or norm, which the section's code now knows as `name`."""

    name: str
    function: str
    argument: str
    end_of_line: str  # with the mark of the line that it was on


@dataclass(frozen=True)
class Section:
    level: Level
    code: str
    reductions: tuple[Reduction, ...]
    scalars: tuple[str, ...]  # what it declares for later sections
    where: str
    iteration: Iteration | None = None  # It stands for a call of orthogonalize, and takes its norm.

    @cached_property
    def words(self) -> frozenset[str]:
        return source.words(self.code) | self.reduced_words

    @cached_property
    def reduced_words(self) -> frozenset[str]:
        return source.words(" ".join(each.argument for each in self.reductions))


def words_of(sections: Iterable[Section]) -> frozenset[str]:
    return frozenset().union(*(section.words for section in sections))


def require_order(sections: Iterable[Section], levels: Mapping[str, Level]) -> None:
    """Refuse a rule that passes could not run as it is written. `levels` is its state."""
    levels = {"p": "element", "g": "element", **levels}
    unset = {name for name, level in levels.items() if level in LINES}
    by_elements: set[str] = set()
    elements_seen = iterated = False
    for section in sections:
        level, words = section.level, source.words(section.code)
        own = {name for name in words if levels.get(name) == level}
        unset -= own
        if stray := unset & section.words:
            _fail(section, f"{min(stray)} is used before the section that updates it")
        if level == "element":
            _refuse_hiding(section, own - {"g"})
            by_elements |= words
            elements_seen = True
            continue
        visible = {level, "optimizer"} | (set() if level == "optimizer" else {"tensor"})
        if stray := {name for name in words if levels.get(name, level) not in visible}:
            _fail(section, f"{min(stray)} is not one number here; take its sum, mean or norm")
        if stray := own & by_elements:
            _fail(section, f"{min(stray)} changes after elements used it; keep a copy for them")
        if level in LINES and elements_seen:
            _fail(section, f"a section per {level} must come before any per element")
        if iterated and section.iteration:
            _fail(section, "orthogonalize() can be called only once in a rule")
        if iterated and level == "optimizer":
            _fail(section, "a section per optimizer must come before orthogonalize()")
        iterated |= section.iteration is not None
        levels |= dict.fromkeys(section.scalars, level)


def _refuse_hiding(section: Section, stored: set[str]) -> None:
    """A variable of such a name would be stored in its place."""
    code = source.without_comments(section.code)
    for found in _DECLARED.finditer(code):
        before = code[: found.start()]
        if found[1] in stored and before.count("{") == before.count("}"):
            raise BuildError(
                f"{source.where(code[found.start() :])}: {found[1]} is declared already, and is "
                "stored for you; assign to it without a type, or use another name"
            )


def _fail(section: Section, message: str) -> None:
    raise BuildError(f"{section.where}: {message}")


@lru_cache(256)
def parse(marked: str, single: bool) -> tuple[Section, ...]:
    """With `single`, literals become float32, so that one rule serves both precisions."""
    if single:
        marked = _LITERAL.sub(r"\1f", marked)
    opening, *parts = marked.split(render.SECTION)
    sections: list[Section] = []
    iterates = calls.calls_ours(marked)
    bodies = [("element", opening, opening)]
    bodies += [(part.partition("\0")[0], part.partition("\n")[2], part) for part in parts]
    for level, code, marked_part in bodies:
        if level not in LEVELS:
            raise BuildError(
                f"{source.where(marked_part)}: per {level}: use one of {', '.join(LEVELS)}"
            )
        where = source.where(marked_part)
        while iterates and (call := calls.call_in(code)):
            if level != "element":
                raise BuildError(
                    f"{source.where(call.rest)}: orthogonalize() belongs in a section per element"
                )
            sections += [_section(level, call.before, where, ()), _iteration(call)]
            code = call.after
        if source.words(code):
            sections.append(_section(level, code, where, sections))
    return tuple(sections)


def _iteration(call: calls.Call) -> Section:
    where = source.where(call.rest)
    _section("element", call.argument + call.rest, where, ())  # It may have a sum or a mean.
    argument = f"{calls.ARGUMENT} = {call.argument}"
    norm = Reduction(f"{calls.ARGUMENT}_norm", "norm", argument, _end_of_line(call.rest))
    return Section("tensor", "", (norm,), (), where, call.iteration)


def _end_of_line(marked: str) -> str:
    return found[0] if (found := _END_OF_LINE.search(marked)) else "\n"


def _section(level: Level, code: str, where: str, earlier: Iterable[Section]) -> Section:
    if level == "element":
        if found := _REDUCTION.search(bare := source.without_comments(code)):
            raise BuildError(
                f"{source.where(bare[found.start() :])}: {found[1]}() belongs in a section per "
                "tensor, row, column, matrix or optimizer"
            )
        return Section(level, code, (), (), where)
    code = source.without_comments(code)
    # Sums over all tensors have the same names for each, whatever others it takes.
    shared = level == "optimizer"
    count = sum(len(s.reductions) for s in earlier if (s.level == "optimizer") == shared)
    reductions: list[Reduction] = []
    while found := _REDUCTION.search(code):
        rest = code[found.end() :]
        length = source.until_closed(rest)
        changed = source.ASSIGNED.findall(code[: found.start()])
        if early := source.words(rest[:length]).intersection(changed):
            raise BuildError(
                f"{source.where(rest)}: {found[1]}() is taken before its section runs, and so "
                f"before {min(early)} is set; start another section above this line"
            )
        name = f"{'_total_' * shared}{found[1]}_{count + len(reductions)}"
        reductions.append(Reduction(name, found[1], rest[:length], _end_of_line(rest)))
        code = code[: found.start()] + name + rest[length + 1 :]
    outermost = code
    while (fewer := re.sub(r"\{[^{}]*\}|\([^()]*\)", "", outermost)) != outermost:
        outermost = fewer
    scalars = tuple(_SCALAR.findall(outermost))
    if taken := RESERVED.intersection(scalars):
        raise BuildError(f"{where}: kernels cannot use the name {min(taken)!r}; rename it")
    return Section(level, code, tuple(reductions), scalars, where)
