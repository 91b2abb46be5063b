"""A state dict as one safetensors file. docs/checkpoints.md specifies it."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from clopt._errors import CheckpointError
from clopt._files import replacing
from clopt._launch.place import raw
from clopt._optim.snapshot import require_version

_KEY = re.compile(r"state\.(\d+)\.(\w+)")


def save(state_dict: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Takes the state dict apart as it goes, so that no array is held twice for long."""
    tensors = {}
    for index, entry in state_dict["state"].items():
        for name in list(entry):
            tensors[f"state.{index}.{name}"] = np.asarray(entry.pop(name), order="C")
    about = state_dict["clopt"] | {"param_groups": state_dict["param_groups"]}
    try:
        about = json.loads(json.dumps(about))
    except TypeError as error:
        raise CheckpointError(f"param_groups holds something that a file cannot: {error}") from None
    metadata = {"clopt": json.dumps(about | {"sha256": _checksum(about, tensors)})}
    try:
        with replacing(Path(path).resolve(), durable=True) as partial:
            safetensors.numpy.save_file(tensors, partial, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} could not be written, and is as it was: {error}") from error


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not Path(path).exists():
        raise MissingCheckpointError(errno.ENOENT, "no such checkpoint", os.fspath(path))
    try:
        # The library checks the header against the file's size before it allocates anything.
        # Mapping the file, its default, would hold the state in memory twice.
        with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
            about = _about(file.metadata())
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (AttributeError, OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is truncated, damaged or no checkpoint: {error}") from error
    if about.pop("sha256", None) != _checksum(about, tensors):
        raise CheckpointError(f"{path} was altered or damaged: its checksum does not match")
    state: dict[int, dict[str, Any]] = {}
    for key, array in tensors.items():
        if not (found := _KEY.fullmatch(key)):
            raise CheckpointError(f"{path} holds {key!r}, which is no optimizer state")
        state.setdefault(int(found[1]), {})[found[2]] = array
    return {"state": state, "param_groups": about.pop("param_groups", None), "clopt": about}


class MissingCheckpointError(FileNotFoundError, CheckpointError):
    """Caught by either of the handlers that a script which resumes if it can would write."""


def _about(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    if not metadata or "clopt" not in metadata:
        raise CheckpointError("this safetensors file was not written by a clopt optimizer")
    about = dict(json.loads(metadata["clopt"]))
    require_version(about.get("version"))
    return about


def _checksum(about: Mapping[str, Any], tensors: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for key, array in sorted(tensors.items()):
        digest.update(json.dumps([key, array.dtype.name, array.shape]).encode())
        digest.update(raw(array).data)
    return digest.hexdigest()
