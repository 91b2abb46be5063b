"""Finding a rule's call of `orthogonalize`, which divides its section in two."""

from collections.abc import Sequence
from typing import NamedTuple

from clopt._programs.tokens import Token, closing, is_call, names, outermost, split_at_commas
from clopt._rules.statements import LOOPS, assigned, statements

# What the kernels call the argument, and the result.
ARGUMENT, RESULT = "_argument", "_orthogonal"


class Iteration(NamedTuple):
    """The call's further arguments. Each is a number, or a hyperparameter's name."""

    steps: float | str
    coefficients: tuple[float | str, ...]  # a, b and c, either once or for each step
    eps: float | str

    @property
    def names(self) -> list[str]:
        return [
            each for each in (self.steps, *self.coefficients, self.eps) if isinstance(each, str)
        ]


_DEFAULTS = 5, 3.4445, -4.775, 2.0315, 1e-7


class Call(NamedTuple):
    name: Token
    before: Sequence[Token]  # the statements above the call's own
    argument: Sequence[Token]
    iteration: Iteration
    after: Sequence[Token]  # from that statement on, with the result in the call's place


def find(tokens: Sequence[Token], *functions: str) -> int | None:
    """The index of the first call of one of these functions."""
    calls = (k for k, token in enumerate(tokens) if token.text in functions and is_call(tokens, k))
    return next(calls, None)


def statement_around(tokens: Sequence[Token], index: int) -> tuple[int, int]:
    """Where the outermost statement that holds this token starts, and where it ends."""
    start = end = 0
    for statement in statements(tokens):
        if end <= index:
            start, end = end, end + len(statement)
    return start, end


def call_in(tokens: Sequence[Token]) -> Call | None:
    if (index := find(tokens, "orthogonalize")) is None:
        return None
    name, end = tokens[index], closing(tokens, index + 1)
    start, _ = statement_around(tokens, index)
    statement = tokens[start:]
    enclosing = {statement[k].text for k in outermost(statement) if k < index - start}
    if enclosing & {"{", ",", *LOOPS}:
        raise name.error("orthogonalize() needs a statement of its own, outside any braces or loop")
    argument, *more = split_at_commas(tokens[index + 2 : end])
    if find(argument, "orthogonalize") is not None:
        raise name.error("orthogonalize() can be called only once in a rule")
    if list(assigned(argument)):
        raise name.error("orthogonalize() cannot assign in its argument; do that on the line above")
    if not names(argument) or (len(more) > len(_DEFAULTS) and len(more) % 3 != 2):
        raise name.error("orthogonalize() takes the elements, and then perhaps steps, a, b, c, eps")
    given = [_setting(name, each) for each in more]
    given += _DEFAULTS[len(given) :]
    iteration = Iteration(given[0], tuple(given[1:-1]), given[-1])
    after = [*tokens[start:index], name._replace(text=RESULT), *tokens[end + 1 :]]
    return Call(name, tokens[:start], argument, iteration, after)


def _setting(call: Token, tokens: Sequence[Token]) -> float | str:
    if [token.kind for token in tokens] == ["name"]:
        return tokens[0].text
    try:
        return float("".join(token.text for token in tokens).removesuffix("f"))
    except ValueError:
        text = " ".join(token.text for token in tokens)
        raise call.error(
            f"orthogonalize() takes a number or a hyperparameter's name, not {text!r}"
        ) from None
