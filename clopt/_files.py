"""Writing files: where that is possible, and so that a reader sees a whole one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def can_be_written(folder: Path) -> bool:
    """Whether the folder takes new files, or could be made."""
    folder = folder.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


@contextmanager
def replacing(path: Path, *, durable: bool) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` if the block succeeds.

    With `durable`, the bytes are on the disk before the name moves, so that a power cut
    cannot leave an empty file under it.
    """
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        partial.chmod(mode)  # A writer that makes its own temporary file leaves it private.
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
