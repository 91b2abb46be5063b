"""Expanding a rule's macros.

The compiler cannot be left to do it. Sections become separate kernels, so a macro would not
reach them all, and it could hide a reduction or a declaration from clopt.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from clopt._programs.tokens import Token, closing, is_call, joined, names, split_at_commas


class _Macro(NamedTuple):
    parameters: list[str] | None  # None if it is used without parentheses
    body: Sequence[Token]


def preprocessed(tokens: Sequence[Token]) -> list[Token]:
    """The tokens with every macro expanded, and without line ends. A #pragma becomes one token."""
    macros: dict[str, _Macro] = {}
    done: list[Token] = []
    code: list[Token] = []  # since the last directive
    for kind, group in groupby(tokens, lambda t: t.kind in ("newline", "section") and t.kind):
        line = list(group)
        if line[0].text == "#":
            done += _expanded(code, macros)
            done += _obey(line, macros)
            code = []
        elif kind != "newline":
            code += line
    return done + _expanded(code, macros)


def _obey(line: Sequence[Token], macros: dict[str, _Macro]) -> list[Token]:
    """Carry out a directive. Returns what is left of it for the compiler."""
    first, directive = line[0], line[1].text if len(line) > 1 else ""
    if directive == "pragma":
        return [Token("pragma", joined([first, line[1], *_expanded(line[2:], macros)]), first.mark)]
    if directive not in ("define", "undef"):
        raise first.error(
            f"a rule cannot use #{directive}; choose its lines with {{% if %}} or {{% include %}}, "
            "and start a comment with //"
        )
    if len(line) < 3 or line[2].kind != "name":
        raise first.error(f"#{directive} needs a name")
    if directive == "undef":
        macros.pop(line[2].text, None)
    else:
        macros[line[2].text] = _defined(line[2:])
    return []


def _defined(definition: Sequence[Token]) -> _Macro:
    for token in definition:
        if token.text in ("#", "##", "..."):
            raise token.error(f"a rule's macro cannot use {token.text}; use Jinja's {{% macro %}}")
    if not is_call(definition, 0) or definition[1].spaced:
        return _Macro(None, definition[1:])
    end = closing(definition, 1)
    parameters = [token.text for token in definition[2:end] if token.kind == "name"]
    return _Macro(parameters, definition[end + 1 :])


def _expanded(tokens: Sequence[Token], macros: Mapping[str, _Macro]) -> list[Token]:
    return [
        token._replace(kind="name") if token.kind == "kept" else token
        for token in _expand(tokens, macros, frozenset())
    ]


def _expand(
    tokens: Sequence[Token], macros: Mapping[str, _Macro], active: frozenset[str]
) -> list[Token]:
    """As in C, a macro's name within its own expansion is never expanded. It gets kind "kept"."""
    if names(tokens).isdisjoint(macros):
        return list(tokens)
    tokens, index = list(tokens), 0
    while index < len(tokens):
        name = tokens[index]
        macro = macros.get(name.text) if name.kind == "name" else None
        if macro and name.text in active:
            tokens[index] = name._replace(kind="kept")
        elif macro and (macro.parameters is None or is_call(tokens, index)):
            end = index if macro.parameters is None else closing(tokens, index + 1)
            given = [_expand(a, macros, active) for a in split_at_commas(tokens[index + 2 : end])]
            body = _expand(_substituted(name, macro, given), macros, active | {name.text})
            tokens[index : end + 1] = body
            # Its last token may name another macro, whose arguments follow.
            index += max(len(body) - 1, 0)
            continue
        index += 1
    return tokens


def _substituted(name: Token, macro: _Macro, given: Sequence[Sequence[Token]]) -> list[Token]:
    """The macro's body with these arguments, all on the line that uses it."""
    parameters = macro.parameters or []
    if len(given) != max(len(parameters), 1) or (not parameters and given[0]):
        raise name.error(f"the macro {name.text} takes {len(parameters)} arguments")
    arguments = dict(zip(parameters, given, strict=False))
    body = (token for each in macro.body for token in arguments.get(each.text, [each]))
    return [token._replace(mark=name.mark, spaced=True) for token in body]
