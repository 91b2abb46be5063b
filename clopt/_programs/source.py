"""Rendered OpenCL C: laid out for reading, with the template line that each line came from."""

import re
from dataclasses import dataclass
from functools import lru_cache

from clopt._programs.marks import MARK, origin_of
from clopt._programs.tokens import TOKEN

_PLACE = re.compile(r"(?:<[\w ]+>|\S+?):(\d+):\d+:?")  # in a compiler's log
_MACRO_PLACE = re.compile(r" <Spelling=[^>]*>")  # PoCL adds where a macro was defined.


@dataclass(frozen=True)
class _Line:
    text: str
    origin: tuple[str, int] | None = None


class Source:
    def __init__(self, marked: str) -> None:
        self._lines = [
            line for paragraph in _needed(_paragraphs(marked)) for line in (*paragraph, _Line(""))
        ]
        self.text = _join(self._lines)

    def traced(self, log: str) -> str:
        """A compiler's log, with places in this text turned into places in the templates.

        #line marks would do it on most compilers, but NVIDIA's ignores them.
        """

        def trace(place: re.Match[str]) -> str:
            lines = self._lines[int(place[1]) - 1 :][:1]
            return "{}:{}:".format(*lines[0].origin) if lines and lines[0].origin else place[0]

        return _PLACE.sub(trace, _MACRO_PLACE.sub("", log))


def _join(lines: list[_Line]) -> str:
    return "\n".join(line.text for line in lines)


def _paragraphs(marked: str) -> list[list[_Line]]:
    """Indent by nesting, which templates that include each other cannot, and split at the top."""
    paragraphs: list[list[_Line]] = [[]]
    depth = 0
    for raw in marked.split("\n"):
        text, lines = MARK.sub("", raw).strip(), paragraphs[-1]
        if not text:
            if lines and depth == 0:
                paragraphs.append([])
            elif lines and lines[-1].text and not lines[-1].text.endswith("{"):
                lines.append(_Line(""))
            continue
        closes = text[0] in "})"
        if closes and lines and not lines[-1].text:
            lines.pop()
        lines.append(_Line("    " * (depth - closes) + text, origin_of(raw)))
        depth += sum(map(_texts(text).count, "{(")) - sum(map(_texts(text).count, "})"))
    return [lines for lines in paragraphs if lines]


def _needed(paragraphs: list[list[_Line]]) -> list[list[_Line]]:
    """Drop helpers that are repeated or unused, so that templates can include freely."""
    distinct = {_join(lines): lines for lines in paragraphs}
    kept = []
    used: set[str] = set()
    for lines in reversed(distinct.values()):
        defined = {name for line in lines if (name := _defined_by(line.text))}
        if not defined or defined & used:
            kept.append(lines)
            used.update(word for line in lines for word in _texts(line.text))
    return kept[::-1]


def _defined_by(line: str) -> str | None:
    """The helper function, macro or type that this line names, if it is not indented."""
    match () if line.startswith(" ") else _texts(line):
        case ("static", *rest) if "(" in rest:
            return rest[rest.index("(") - 1]
        case ("#", "define", name, *_) | ("}", name, ";") | ("typedef", _, name, ";"):
            return name
    return None


@lru_cache(4096)
def _texts(line: str) -> tuple[str, ...]:
    """The texts of a line's tokens. Most lines recur in many programs."""
    tokens = TOKEN.finditer(line.strip())
    return tuple(found[0] for found in tokens if found.lastgroup not in ("space", "comment"))
