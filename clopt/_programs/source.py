"""Rendered OpenCL C: laid out for reading, with the template line that each line came from."""

import re
from dataclasses import dataclass

from clopt._errors import BuildError

# While text is being rendered, each line ends in a mark: its place in `_origins`, between NULs.
_MARK = re.compile("\0(\\d+)\0")
_origins: list[tuple[str, int]] = []

_COMMENT = re.compile(r"//[^\n\0]*|/\*.*?\*/", re.DOTALL)
ASSIGNED = re.compile(r"\b(\w+)\s*(?:[-+*/]?=(?!=)|\+\+|--)")
_PLACE = re.compile(r"(?:<[\w ]+>|\S+?):(\d+):\d+:?")
_DEFINED = re.compile(
    r"^(?:static [\w *]*?(\w+)\(|#define (\w+)|(?:}|typedef \w+) (\w+);)", re.MULTILINE
)


def mark(file: str, line: int) -> str:
    origin = (file, line)
    _origins.append(origin)
    # Another thread may have appended since.
    return f"\0{next(k for k in reversed(range(len(_origins))) if _origins[k] is origin)}\0"


def origin_of(marked: str) -> tuple[str, int] | None:
    """The file and line at which the first line of this text was written."""
    found = _MARK.search(marked)
    return _origins[int(found[1])] if found else None


def where(marked: str) -> str:
    return "{}:{}".format(*origin_of(marked) or ("the rule", 1))


def unmarked(marked: str) -> str:
    return _MARK.sub("", marked).strip()


def until_closed(marked: str) -> int:
    """How far it is to the parenthesis that closes one before the text."""
    depth = 1
    for index, character in enumerate(marked):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return index
    raise BuildError(f"{where(marked)}: a parenthesis is not closed")


def without_comments(marked: str) -> str:
    return _COMMENT.sub(lambda found: "".join(re.findall("\0\\d+\0\n", found[0])), marked)


def words(code: str) -> frozenset[str]:
    """The identifiers that this code mentions."""
    return frozenset(re.findall(r"\b[A-Za-z_]\w*", without_comments(code)))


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

        return _PLACE.sub(trace, log)


def _join(lines: list[_Line]) -> str:
    return "\n".join(line.text for line in lines)


def _paragraphs(marked: str) -> list[list[_Line]]:
    """Indent by nesting, which templates that include each other cannot, and split at the top."""
    paragraphs: list[list[_Line]] = [[]]
    depth = 0
    for raw in marked.split("\n"):
        text, lines = unmarked(raw), paragraphs[-1]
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
        code = without_comments(text)
        depth += sum(map(code.count, "{(")) - sum(map(code.count, "})"))
    return [lines for lines in paragraphs if lines]


def _needed(paragraphs: list[list[_Line]]) -> list[list[_Line]]:
    """Drop helpers that are repeated or unused, so that templates can include freely."""
    distinct = {_join(lines): lines for lines in paragraphs}
    kept = []
    used: set[str] = set()
    for text, lines in reversed(distinct.items()):
        defined = set(map("".join, _DEFINED.findall(text)))
        if not defined or defined & used:
            kept.append(lines)
            used |= words(text)
    return kept[::-1]
