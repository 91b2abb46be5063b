"""Finding the file that holds an optimizer's rule."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from clopt._errors import BuildError
from clopt._programs.render import KERNELS
from clopt._rules.declare import Declaration


def is_built_in(thing: object) -> bool:
    """Whether a class or a function is clopt's, and not a user's."""
    return str(getattr(thing, "__module__", "")).startswith("clopt.")


def author_of(kind: type) -> Any:
    """The class that named the template."""
    return next(base for base in kind.__mro__ if "template" in vars(base))


def _folders(author: type) -> list[Path]:
    """A relative path starts beside the class's module, or else in the working folder."""
    if is_built_in(author):
        return []
    module = getattr(sys.modules.get(author.__module__), "__file__", None)
    return [Path(module).parent, Path.cwd()] if module else [Path.cwd()]


def find(author: Any) -> str:
    for folder in _folders(author):
        if (folder / author.template).is_file():
            return str((folder / author.template).resolve())
    return str(os.fspath(author.template))


def fresh_declaration(kind: type, declaration: Declaration) -> Declaration:
    """The declaration for a new optimizer. A user's gets a copy, so that its file is read anew."""
    if not (KERNELS / declaration.template).is_file():
        places = [folder / declaration.template for folder in (*_folders(author_of(kind)), KERNELS)]
        looked = ", ".join(dict.fromkeys(map(str, places)))
        raise BuildError(f"{declaration.name}'s template was not found; looked for {looked}")
    return replace(declaration) if Path(declaration.template).is_absolute() else declaration
