"""The one Jinja environment, through which all OpenCL C is made."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from traceback import walk_tb

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser

from clopt._errors import BuildError
from clopt._programs.source import Source, mark

_PACKAGE = Path(__file__).parent.parent
# Inside the package once installed, and beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

SECTION = "\x01"  # what {% per level %} leaves in the text, before the level's name

_VECTOR = re.compile(r"(u?char|u?short|u?int|u?long|float|double|half|vload|vstore)N(?=\b|_)")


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


def _users_template(name: str) -> tuple[str, str, Callable[[], bool]] | None:
    path = Path(name)
    if not (path.is_absolute() and path.is_file()):
        return None
    text = path.read_text("utf-8-sig")
    # The last line needs its newline to get its mark.
    return text + "\n", name, lambda: path.is_file() and path.read_text("utf-8-sig") == text


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.FunctionLoader(_users_template), jinja2.FileSystemLoader(KERNELS)]
        ),
        undefined=jinja2.StrictUndefined,
        extensions=[_Marks],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def fragment(template: str, context: Mapping[str, object]) -> str:
    """Text for use inside another template. Its lines keep their marks."""
    try:
        return _environment().get_template(template).render(context)
    except jinja2.TemplateSyntaxError as error:
        raise BuildError(f"{error.filename}:{error.lineno}: {error.message}") from None
    except jinja2.TemplateError as error:
        places = [
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in walk_tb(error.__traceback__)
            if "__jinja_exception__" in frame.f_globals
        ]
        raise BuildError(f"{places[-1] if places else template}: {error}") from error


def render(template: str, context: Mapping[str, object], width: int = 4) -> Source:
    """A whole program. Templates write `floatN` for a vector of `width` lanes."""
    return Source(_VECTOR.sub(rf"\g<1>{width}", fragment(template, context)))
