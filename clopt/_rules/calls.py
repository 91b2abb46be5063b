"""Finding a rule's call of `orthogonalize`, which divides its section in two."""

import re
from typing import NamedTuple

from clopt._errors import BuildError
from clopt._programs import source

# What the kernels call the argument, and the result.
ARGUMENT, RESULT = "_argument", "_orthogonal"

CALL = re.compile(r"\borthogonalize\s*\(")
_OWN = re.compile(r"#\s*define\s+orthogonalize\b")
_BOUNDARY = re.compile(r"[(){};,]|^[ \t]*#.*\n", re.MULTILINE)
_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)f?")


class Iteration(NamedTuple):
    """The call's further arguments. Each is a number, or a hyperparameter's name."""

    steps: float | str = 5
    a: float | str = 3.4445
    b: float | str = -4.775
    c: float | str = 2.0315
    eps: float | str = 1e-7


class Call(NamedTuple):
    before: str  # the statements above the call's own
    argument: str
    iteration: Iteration
    after: str  # from that statement on, with the result in the call's place
    rest: str  # from the call on, for its line's mark


def calls_ours(rule: str) -> bool:
    bare = source.without_comments(rule)
    return bool(CALL.search(bare)) and not _OWN.search(bare)


def call_in(code: str) -> Call | None:
    if not (found := CALL.search(code := source.without_comments(code))):
        return None
    rest = code[found.end() :]

    def refuse(reason: str) -> BuildError:
        return BuildError(f"{source.where(rest)}: orthogonalize() {reason}")

    start, alone = _statement(code[: found.start()])
    if not alone or re.search(r"\b(for|while|do)\b", code[start : found.start()]):
        raise refuse("needs a statement of its own, outside any braces or loop")
    length = source.until_closed(rest)
    argument, *more = _arguments(rest[:length])
    if CALL.search(argument):
        raise refuse("can be called only once in a rule")
    if source.ASSIGNED.search(argument):
        raise refuse("cannot assign in its argument; do that on the line above")
    if not source.words(argument) or len(more) > len(Iteration._fields):
        raise refuse(f"takes the elements, and then perhaps {', '.join(Iteration._fields)}")
    settings: list[float | str] = []
    for text in map(source.unmarked, more):
        if not ((number := _NUMBER.fullmatch(text)) or text.isidentifier()):
            raise refuse(f"takes a number or a hyperparameter's name, not {text!r}")
        settings.append(float(number[1]) if number else text)
    after = code[start : found.start()] + RESULT + rest[length + 1 :]
    return Call(code[:start], argument, Iteration(*settings), after, rest)


def _statement(code: str) -> tuple[int, bool]:
    """Where the last one starts, and whether no brace is open and no comma has divided it."""
    start, braces, parentheses, divided = 0, 0, 0, False
    for found in _BOUNDARY.finditer(code):
        braces += (found[0] == "{") - (found[0] == "}")
        parentheses += (found[0] == "(") - (found[0] == ")")
        if not (braces or parentheses or found[0] == ")"):
            start, divided = (start, True) if found[0] == "," else (found.end(), False)
    return start, not (braces or divided)


def _arguments(text: str) -> list[str]:
    arguments: list[str] = []
    for part in text.split(","):
        if arguments and arguments[-1].count("(") > arguments[-1].count(")"):
            arguments[-1] += "," + part
        else:
            arguments.append(part)
    return arguments
