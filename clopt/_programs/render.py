"""Rendering templates with Jinja, through which all OpenCL C is made."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from traceback import walk_tb
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser

from clopt._errors import BuildError
from clopt._programs.marks import INCLUDE, MARK, SECTION, SOFT, mark
from clopt._programs.source import Source

_PACKAGE = Path(__file__).parent.parent
# Inside the package once installed, and beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

# How templates write a type or a function for vectors, as in floatN and convert_ushortN_sat.
_VECTOR = re.compile(
    r"(?<![^\W_])(u?char|u?short|u?int|u?long|float|double|half|vload|vstore)N(?![^\W_])"
)
_NEEDLESS_END = re.compile(f"^{SOFT}{MARK.pattern}\n", re.MULTILINE)


class _Marks(Extension):
    """Marks each line with its origin, and adds the tag that divides a rule into sections."""

    tags = {"per"}

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        file = Path(stream.filename or "").as_posix()
        for token in stream:
            if token.type != "data":
                yield token
                continue
            *whole, rest = token.value.split("\n")
            lines = (f"{text}{mark(file, n)}\n" for n, text in enumerate(whole, token.lineno))
            yield Token(token.lineno, "data", "".join(lines) + rest)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        level = parser.stream.expect("name").value
        where = mark(Path(parser.filename or "").as_posix(), line)
        return nodes.Output([nodes.TemplateData(f"{SECTION}{level}{where}\n")], lineno=line)


class _WholeLines(Extension):
    """For rules: every line with C on it ends, even if a tag is the last thing on it.

    Jinja drops the line end after a tag. A // comment would then swallow the next line. Which
    branch is taken is not known here, so it adds soft line ends wherever one may be missing.
    """

    priority = _Marks.priority - 1  # So the line ends that it adds get their marks.

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        unfinished = None  # the last line so far whose C a tag has cut short
        in_comment = False
        for token in stream:
            tag = stream.current.value if token.type == "block_begin" else None
            starts = tag or token.type in ("data", "variable_begin")
            ends_body = tag == "endfor" or (tag == "endmacro" and in_comment)
            if unfinished and starts and (token.lineno > unfinished or ends_body):
                yield Token(unfinished, "data", f"{SOFT}\n")
            if tag == "include":
                where = mark(Path(stream.filename or "").as_posix(), token.lineno)
                yield Token(token.lineno, "data", INCLUDE + where)
            yield token
            if token.type == "data":
                *whole_lines, rest = token.value.split("\n")
                in_comment = "//" in rest or (in_comment and not whole_lines)
            if token.type == "variable_end":
                unfinished = token.lineno
            elif token.type == "data" and not token.value.endswith("\n"):
                unfinished = token.lineno + token.value.count("\n")
        if unfinished:
            yield Token(unfinished, "data", f"{SOFT}\n")


def _users_template(name: str) -> tuple[str, str, Callable[[], bool]] | None:
    path = Path(name)
    if not (path.is_absolute() and path.is_file()):
        return None
    content = path.read_bytes()
    return _decoded(name, content), name, lambda: path.is_file() and path.read_bytes() == content


def _decoded(name: str, content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise BuildError(f"{name}:{line}: this is not UTF-8; save the file as UTF-8") from None
    # Marks are made of these characters. UTF-16 has NULs, and may otherwise pass for UTF-8.
    if found := re.search(f"[\0{SECTION}{INCLUDE}{SOFT}]", text):
        line = len(text[: found.end()].encode().splitlines())
        raise BuildError(
            f"{name}:{line}: this has the control character U+{ord(found[0]):04X}, as a file in "
            "UTF-16 does; save it as UTF-8"
        )
    return text


class OnOrOff:
    """A hyperparameter's number as Jinja sees it. Only whether it is 0 or None is known there."""

    def __init__(self, name: str, on: bool) -> None:
        self._name, self._on = name, on

    def __bool__(self) -> bool:
        return self._on

    def refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"Jinja knows only whether {self._name} is on, as in {{% if {self._name} %}}; use its "
            "value in C"
        )

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = __str__ = refuse


_RATE = jinja2.StrictUndefined("Jinja does not know lr, which may change at any step; use it in C")


class _Environment(jinja2.Environment):
    def join_path(self, template: str, parent: str) -> str:
        """A user's template includes and imports the files beside it."""
        beside = Path(parent).parent / template
        return str(beside) if beside.is_absolute() and beside.is_file() else template


def _refusing_numbers(test: Any) -> Callable[..., object]:
    return lambda x, *rest, **named: x.refuse() if type(x) is OnOrOff else test(x, *rest, **named)


@cache
def _environment(*extensions: type[Extension]) -> jinja2.Environment:
    environment = _Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.FunctionLoader(_users_template), jinja2.FileSystemLoader(KERNELS)]
        ),
        undefined=jinja2.StrictUndefined,
        extensions=[_Marks, *extensions],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    for name in ("none", "true", "false", "sameas", "number", "integer", "float"):
        environment.tests[name] = _refusing_numbers(environment.tests[name])
    for name in ("int", "float"):  # These filters would turn the refusal into a 0.
        environment.filters[name] = _refusing_numbers(environment.filters[name])
    return environment


def _rendered(environment: jinja2.Environment, template: str, context: Mapping[str, object]) -> str:
    try:
        return environment.get_template(template).render(context)
    except jinja2.TemplateSyntaxError as error:
        raise BuildError(f"{error.filename}:{error.lineno}: {error.message}") from None
    except (jinja2.TemplateError, ArithmeticError, TypeError, ValueError) as error:
        places = [
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in walk_tb(error.__traceback__)
            if "__jinja_exception__" in frame.f_globals
        ]
        cause = "there is no file " * isinstance(error, jinja2.TemplateNotFound) + str(error)
        raise BuildError(f"{places[-1] if places else template}: {cause}") from error


def rule(template: str, context: Mapping[str, object]) -> str:
    """An optimizer's rule, for use inside a kernel's template. Its lines keep their marks."""
    text = _rendered(_environment(_WholeLines), template, {"lr": _RATE, **context})
    return _NEEDLESS_END.sub("", text).replace(SOFT, "")


def render_text(template: str, context: Mapping[str, object]) -> str:
    """A header, from which nothing that seems unused is dropped."""
    return MARK.sub("", _rendered(_environment(), template, context)).rstrip() + "\n"


def render(template: str, context: Mapping[str, object], width: int = 4) -> Source:
    """A whole program. Templates write `floatN` for a vector of `width` lanes."""
    return Source(_VECTOR.sub(rf"\g<1>{width}", _rendered(_environment(), template, context)))
