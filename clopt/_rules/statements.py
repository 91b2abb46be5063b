"""What clopt needs to know of C's statements: where they end, and what they declare or assign."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from clopt._programs.tokens import Token, outermost, split_at_commas

LOOPS = frozenset({"for", "while", "do"})

_KEYWORDS = LOOPS | {"if", "else", "switch", "break", "continue", "typedef"}
_TYPES = frozenset({"real", "scalar", "float", "double", "int", "uint", "long", "bool"})
_ASSIGNING = frozenset({"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="})
_COUNTING = frozenset({"++", "--"})


class Declared(NamedTuple):
    name: Token
    is_scalar: bool  # a plain `scalar`, and not an array of them, a pointer or another type


def statements(tokens: Sequence[Token]) -> list[Sequence[Token]]:
    """A section's outermost statements. Raises BuildError unless each of them is complete."""
    for token in tokens:
        if token.text in ("return", "goto"):
            raise token.error(f"{token.text} would skip storing the results; use if and else")
    found, start, initializes = [], 0, False
    for index in outermost(tokens):
        text, following = tokens[index].text, [t.text for t in tokens[index + 1 : index + 2]]
        # After an assignment, braces hold an initializer and not a block.
        initializes = text != ";" and (initializes or text in _ASSIGNING)
        ends = text == ";" or (text == "}" and not initializes)
        if (ends and following != ["else"]) or tokens[index].kind == "pragma":
            found.append(tokens[start : index + 1])
            start = index + 1
    if start < len(tokens):
        raise tokens[-1].error("this statement is not complete; end it with a semicolon")
    return found


def declarations(tokens: Sequence[Token]) -> Iterator[Declared]:
    """The variables that a section declares outside any braces."""
    for statement in statements(tokens):
        first = statement[0]
        if not (first.text in _TYPES or (len(statement) > 1 and _follows_type(statement, 1))):
            continue
        parts = split_at_commas(statement[:-1])
        heads = [list(takewhile(lambda token: token.text != "=", part)) for part in parts]
        of_scalars = any(token.text == "scalar" for token in heads[0])
        for head in heads:
            before_size = takewhile(lambda token: token.text != "[", head)
            if named := [token for token in before_size if token.kind == "name"]:
                plain = not any(token.text in ("*", "[") for token in head)
                yield Declared(named[-1], of_scalars and plain)


def declared_anywhere(tokens: Sequence[Token]) -> frozenset[str]:
    """The names that directly follow a type, inside braces too."""
    return frozenset(tokens[k].text for k in range(1, len(tokens)) if _follows_type(tokens, k))


def assigned(tokens: Sequence[Token]) -> Iterator[int]:
    """The indices of the variables that are given a value, or whose address is taken."""
    texts = ["", *(token.text for token in tokens), "", ""]
    for index, token in enumerate(tokens):
        if token.kind != "name" or texts[index] == ".":
            continue
        after = index + 2
        while texts[after] in (")", "."):  # as in (p) = x, or p.s0 = x
            after += 2 if texts[after] == "." else 1
        operator = texts[after] in _ASSIGNING or texts[after] in _COUNTING
        if operator or texts[index] in _COUNTING or _takes_address(tokens, index):
            yield index


def assigns_existing(tokens: Sequence[Token], name: str) -> bool:
    """Whether the code assigns to a variable of this name, other than in declaring one."""
    # Only `=` can declare. After a missing semicolon, `g p -= x` is for the compiler to report.
    return any(
        tokens[k].text == name and not (_follows_type(tokens, k) and tokens[k + 1].text == "=")
        for k in assigned(tokens)
    )


def _follows_type(tokens: Sequence[Token], index: int) -> bool:
    """Two names in a row are a type and a variable, unless the first is a word such as `else`."""
    if index == 0:
        return False
    before, name = tokens[index - 1], tokens[index]
    return before.kind == name.kind == "name" and before.text not in _KEYWORDS


def _takes_address(tokens: Sequence[Token], index: int) -> bool:
    return index > 1 and tokens[index - 1].text == "&" and tokens[index - 2].text in ("(", ",", "=")
