"""Refusing a rule whose passes would not do what its text says, read from top to bottom."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from clopt._errors import BuildError
from clopt._programs.tokens import Token, names
from clopt._rules.axes import LINES
from clopt._rules.declare import Level
from clopt._rules.parse import Section
from clopt._rules.statements import declarations, declared_anywhere


def require_order(
    sections: Sequence[Section], states: Mapping[str, Level], numbers: Collection[str]
) -> None:
    """`states` gives each state's level, and `numbers` are the names of the group's numbers."""
    _require_section_order(sections)
    levels: dict[str, Level] = {"p": "element", "g": "element", **states}
    not_updated = {name for name, level in levels.items() if level in LINES}
    in_elements: list[Token] = []  # the code of the sections per element so far
    for section in sections:
        level, code = section.level, section.tokens
        own = {name for name in names(code) if levels.get(name) == level}
        not_updated -= own
        _refuse(
            [*section.reduced, *code],
            not_updated,
            "is used before the section that updates it. A tensor of fewer than two axes has no "
            "rows or columns, and needs a state of another name",
        )
        declared = [each.name for each in declarations(code)]
        _refuse(
            declared,
            levels.keys() - {"g"},
            "is declared already; assign to it without a type, or use another name",
        )
        if level == "element":
            in_elements += code
            # Such a variable hides the number from here on, in all sections.
            levels |= {name.text: level for name in declared if name.text in numbers}
            continue
        visible = {level, "optimizer"} | (set() if level == "optimizer" else {"tensor"})
        hidden = {name for name, its_level in levels.items() if its_level not in visible}
        _refuse(
            code,
            hidden,
            "is not one number here; take its sum, mean or norm. A state that this section "
            f"changes needs per={level!r}",
        )
        _refuse(code, own & names(in_elements), "changes after elements used it; keep a copy")
        outer = {each.name.text for each in declarations(in_elements)}
        _refuse(declared, outer & {*section.scalars}, "is declared already; use another name")
        undeclared = {*section.scalars} - declared_anywhere(in_elements)
        _refuse(in_elements, undeclared, "is used above its declaration; move that up")
        levels |= dict.fromkeys(section.scalars, level)


def _refuse(tokens: Iterable[Token], wrong: Collection[str], reason: str) -> None:
    for token in tokens:
        if token.kind == "name" and token.text in wrong:
            raise token.error(f"{token.text} {reason}")


def _require_section_order(sections: Iterable[Section]) -> None:
    elements_seen = iterated = False
    for section in sections:
        level, where = section.level, section.where
        if level in LINES and elements_seen:
            raise BuildError(f"{where}: a section per {level} must come before any per element")
        if iterated and section.iteration:
            raise BuildError(f"{where}: orthogonalize() can be called only once in a rule")
        if iterated and level == "optimizer":
            raise BuildError(f"{where}: a section per optimizer must come before orthogonalize()")
        iterated |= section.iteration is not None
        elements_seen |= level == "element" or iterated
