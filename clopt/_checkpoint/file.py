"""A state dict as one safetensors file. docs/checkpoints.md specifies it, and its limits."""

import errno
import hashlib
import json
import math
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from clopt._checkpoint.matching import require_version
from clopt._checkpoint.save import codes_in
from clopt._devices.device import raw
from clopt._errors import CheckpointError
from clopt._files import replacing
from clopt._params.params import Params

_KEY = re.compile(r"state\.(\d{1,18})\.(\w+)")
_DEEPEST = 64
_SPARE_BYTES = 8 * 2**20  # such as for what users keep in their groups


class MissingCheckpointError(FileNotFoundError, CheckpointError):
    """A script that resumes when it can may catch either FileNotFoundError or CheckpointError."""


def save(state_dict: dict[str, Any], path: str | os.PathLike[str], params: Params) -> None:
    """Write the file. It empties the state dict as it goes, so that no array is held twice."""
    tensors = {}
    for index, entry in state_dict["state"].items():
        entry |= {name: entry[name].squeeze(-1) for name in codes_in(entry)}
        for name in list(entry):
            tensors[f"state.{index}.{name}"] = np.asarray(entry.pop(name), order="C")
    try:
        groups = json.loads(json.dumps(state_dict["param_groups"], default=_plain))
        about = _shallow(state_dict["clopt"] | {"param_groups": groups})
    except (RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"param_groups holds something that a file cannot: {error}") from None
    metadata = {"clopt": json.dumps(about | {"sha256": _checksum(about, tensors)})}
    try:
        if os.path.lexists(target := Path(os.path.realpath(path))):
            _size_of_regular(target)
        with replacing(target, durable=True) as partial:
            safetensors.numpy.save_file(tensors, partial, metadata)
            _require_within_limits(partial, params)  # It has to load, too.
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} could not be written: {error}") from error


def load(path: str | os.PathLike[str], params: Params) -> dict[str, Any]:
    """Read a file as a state dict. One too large to be these params' state is refused unread."""
    try:
        _require_within_limits(Path(path), params)
        # Mapping the file, the library's default, would hold the state in memory twice.
        with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
            if "clopt" not in (metadata := file.metadata() or {}):
                raise CheckpointError("this safetensors file was not written by a clopt optimizer")
            require_version(about := _shallow(json.loads(metadata["clopt"])))
            tensors = {key: _tensor(file, key) for key in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise MissingCheckpointError(errno.ENOENT, "no such checkpoint", os.fspath(path)) from None
    except (OSError, RecursionError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"{path} is truncated, damaged or no checkpoint: {error}") from error
    if about.pop("sha256", None) != _checksum(about, tensors):
        raise CheckpointError(f"{path} was altered or damaged: its checksum does not match")
    state: dict[int, dict[str, Any]] = {}
    for key, array in tensors.items():
        if not (found := _KEY.fullmatch(key)):
            raise CheckpointError(f"{path} holds {key!r}, which is no optimizer state")
        state.setdefault(int(found[1]), {})[found[2]] = array
    return {"state": state, "param_groups": about.pop("param_groups", None), "clopt": about}


def _size_of_regular(path: Path) -> int:
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise OSError("it is not a regular file")
    return status.st_size


def _require_within_limits(path: Path, params: Params) -> None:
    size, arrays = _size_of_regular(path), len(params.declaration.all_states) + 2
    with path.open("rb") as file:
        header = int.from_bytes(file.read(8), "little")
    if header > _SPARE_BYTES + 1024 * (arrays * len(params.all) + len(params.groups)):
        raise ValueError(f"its header, of {header} bytes, is too long")
    elements = sum(math.prod(max(n, 1) for n in p.weight.layout.shape) for p in params.all)
    if size - header > _SPARE_BYTES + 8 * arrays * elements:
        raise CheckpointError(f"{path} has {size} bytes, more than the state of these weights can")


def _tensor(file: Any, key: str) -> NDArray[Any]:
    try:
        return np.asarray(file.get_tensor(key))
    except (AttributeError, TypeError) as error:  # The library looks for the dtype in NumPy.
        raise ValueError(f"{key} has a dtype that no state has") from error


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a {type(value).__name__}")
    return value.tolist()


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(_DEEPEST):
        lists = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        )
        if not (level := [item for items in lists for item in items]):
            return value
    raise ValueError(f"nesting deeper than {_DEEPEST}")


def _checksum(about: Mapping[str, Any], tensors: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for key, array in sorted(tensors.items()):
        digest.update(json.dumps([key, array.dtype.name, array.shape]).encode())
        digest.update(raw(array).data)
    return digest.hexdigest()
