"""Remembering which template line each rendered line came from, so that errors can name it.

While text is being rendered, each line ends in a mark: a number between two NUL characters.
"""

import re

MARK = re.compile("\0(\\d+)\0")

# What the tags {% per level %} and {% include %} leave in a rule's text.
SECTION, INCLUDE = "\x01", "\x02"
SOFT = "\x03"  # before a line end that is kept only if its line has any text

_origins: list[tuple[str, int]] = []


def mark(file: str, line: int) -> str:
    origin = (file, line)
    _origins.append(origin)
    # Another thread may have appended since.
    return f"\0{next(k for k in reversed(range(len(_origins))) if _origins[k] is origin)}\0"


def origin_of(marked: str) -> tuple[str, int] | None:
    """The file and line at which the first line of this text was written."""
    found = MARK.search(marked)
    return _origins[int(found[1])] if found else None
