"""Writing files: where that is possible, and so that a reader sees a whole one."""

import errno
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
    cannot leave an empty file under it, and the name is on the disk before this returns.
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
        if durable:
            _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Windows opens no folder, and some file systems sync none.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
