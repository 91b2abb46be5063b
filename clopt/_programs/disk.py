"""Compiled programs on disk. Any fault here costs a compilation and nothing else."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

import platformdirs

from clopt._files import replacing

MAX_BYTES = 256 * 2**20

# The folder is the user's choice, and may hold files that are not ours to remove.
_OURS = re.compile(r"[0-9a-f]{64}\.bin|\.[0-9a-f]{16}\.partial")
_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("CLOPT_CACHE_DIR") or platformdirs.user_cache_dir("clopt"))


def key_of(*parts: object) -> str:
    """The key of an entry that depends on these strings, and on containers of them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _digest(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def read(key: str) -> bytes | None:
    path = folder() / f"{key}.bin"
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    # A truncated binary crashes PoCL, so no driver sees bytes that were not checked.
    binary = entry[_DIGEST_BYTES:]
    if entry[:_DIGEST_BYTES] != _digest(key, binary):
        return None
    with suppress(OSError):
        os.utime(path)  # Entries leave in the order of their last use.
    return binary


def write(key: str, binary: bytes) -> None:
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(folder() / f"{key}.bin", durable=False) as path:
            path.write_bytes(_digest(key, binary) + binary)
        shrink(MAX_BYTES)


def entries() -> list[tuple[Path, int]]:
    """Each entry with its size, the most recently used first."""
    found = []
    with suppress(OSError):
        for path in folder().iterdir():
            if _OURS.fullmatch(path.name):
                with suppress(OSError):  # Another process may have just removed it.
                    found.append((path.stat(), path))
    found.sort(key=lambda entry: -entry[0].st_mtime_ns)
    return [(path, stat.st_size) for stat, path in found]


def shrink(max_bytes: int) -> None:
    total = 0
    for path, size in entries():
        total += max(size, 1)
        if total > max_bytes:
            path.unlink(missing_ok=True)
