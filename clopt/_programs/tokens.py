"""The one tokenizer for OpenCL C, and ways to find the brackets and commas among its tokens."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from clopt._errors import BuildError
from clopt._programs.marks import INCLUDE, SECTION, origin_of

TOKEN = re.compile(
    rf"""
      (?P<comment> //[^\n\0]* | /\*.*?\*/ )
    | (?P<string>  "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*' )
    | (?P<number>  \.?[0-9](?:[eEpP][-+]|[\w.])* )
    | (?P<name>    [^\W\d]\w* )
    | (?P<section> {SECTION}\w+ )
    | (?P<newline> \n )
    | (?P<space>   [ \t\f\v{INCLUDE}]+ )
    | (?P<unclosed> /\* | ["'] )
    | (?P<digraph> <% | %> | <: | :> | %: | \?\?[=/'()!<>-] )
    | (?P<symbol>  <<= | >>= | \.\.\. | -> | \+\+ | -- | << | >> | && | \|\| | \#\#
                 | [-+*/%&|^<>=!]=? | [][(){{}}~?:;,.\#] )
    | (?P<stray>   . )
    """,
    re.VERBOSE | re.DOTALL,
)

# A line's mark, with the backslash by which C would join that line to the next.
_END_OF_LINE = re.compile("(\\\\[ \t]*(?=\0\\d+\0\n))?(\0\\d+\0)(\n?)")

_CLOSING = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    kind: str  # the name of a group of TOKEN, or "pragma"
    text: str
    mark: str  # of the line on which it starts
    spaced: bool = False  # Space or a comment came before it.

    @property
    def where(self) -> str:
        return "{}:{}".format(*origin_of(self.mark) or ("the rule", 1))

    def error(self, message: str) -> BuildError:
        return BuildError(f"{self.where}: {message}")


def tokenize(marked: str) -> list[Token]:
    """The tokens of a rendered rule, without its comments and spaces.

    Raises BuildError for anything that is not a token of C.
    """
    text, ends, marks = _joined_lines(marked)
    tokens, spaced = [], False
    for found in TOKEN.finditer(text):
        line = min(bisect_right(ends, found.start()), len(marks) - 1)
        token = Token(str(found.lastgroup), found[0], marks[line], spaced)
        _require_valid(token)
        spaced = token.kind in ("space", "comment", "newline")
        if token.kind not in ("space", "comment"):
            tokens.append(token)
    return tokens


def _joined_lines(marked: str) -> tuple[str, list[int], list[str]]:
    """The text as C reads it, and for each line as written, its end in that text and its mark."""
    text, ends, marks, start = "", [], [], 0
    for found in _END_OF_LINE.finditer(marked):
        backslash, mark, newline = found.groups()
        text += marked[start : found.start()] + ("" if backslash else newline)
        ends.append(len(text))
        marks.append(mark)
        start = found.end()
    return text + marked[start:], ends, marks or [""]


def _require_valid(token: Token) -> None:
    kind, text = token.kind, token.text
    if kind == "stray":
        name = unicodedata.name(text, "a control character").lower()
        raise token.error(f"U+{ord(text):04X} ({name}) is no part of C; retype or delete it")
    if kind == "unclosed":
        raise token.error(f"this {text} is not closed")
    if kind == "digraph":
        raise token.error(f"C reads {text} as another character; write that one, or add a space")
    # In a // comment, an included file would lose its first line and keep the others.
    if kind in ("comment", "string") and (
        SECTION in text or (INCLUDE in text and text[:2] != "/*")
    ):
        raise token.error(
            f"Jinja obeys a tag even inside a C {kind}; move the tag to a line of its own, or "
            "comment it out with {# and #}"
        )


def joined(tokens: Iterable[Token]) -> str:
    """The tokens as text, on their own lines. The last line still needs its mark and its end."""
    text, last = "", None
    for token in tokens:
        if last and (token.mark != last.mark or "pragma" in (token.kind, last.kind)):
            text += f"{last.mark}\n"
        elif last and (token.spaced or _would_merge(last, token)):
            text += " "
        text, last = text + token.text, token
    return text


def _would_merge(first: Token, second: Token) -> bool:
    return next(TOKEN.finditer(first.text + second.text))[0] != first.text


def names(tokens: Iterable[Token]) -> frozenset[str]:
    return frozenset(token.text for token in tokens if token.kind == "name")


def closing(tokens: Sequence[Token], start: int) -> int:
    """The index of the bracket that closes the one at `start`."""
    waiting: list[Token] = []
    for index in range(start, len(tokens)):
        token = tokens[index]
        if token.text in _CLOSING:
            waiting.append(token)
        elif token.text in _CLOSING.values():
            if token.text != _CLOSING[waiting[-1].text]:
                break
            waiting.pop()
            if not waiting:
                return index
    raise waiting[-1].error(f"this {waiting[-1].text} is not closed within its section")


def outermost(tokens: Sequence[Token]) -> Iterator[int]:
    """The indices of the tokens that no brackets enclose. Those include the outermost brackets."""
    index = 0
    while index < len(tokens):
        token = tokens[index]
        if token.text in _CLOSING.values():
            raise token.error(f"this {token.text} closes nothing within its section")
        yield index
        if token.text in _CLOSING:
            yield (index := closing(tokens, index))
        index += 1


def split_at_commas(tokens: Sequence[Token]) -> list[Sequence[Token]]:
    """The parts between the commas that no brackets enclose."""
    commas = [index for index in outermost(tokens) if tokens[index].text == ","]
    return [tokens[a + 1 : b] for a, b in zip([-1, *commas], [*commas, len(tokens)], strict=True)]


def is_call(tokens: Sequence[Token], index: int) -> bool:
    """Whether a parenthesis follows the token at this index."""
    return index + 1 < len(tokens) and tokens[index + 1].text == "("
