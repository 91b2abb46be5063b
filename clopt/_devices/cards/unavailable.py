"""The error for a card on which kernels cannot run, and loading the libraries that they need."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from clopt._devices.signals import handlers_kept
from clopt._errors import DeviceError


class UnavailableError(DeviceError):
    """Kernels cannot run on the framework's own stream, for this reason."""

    def __str__(self) -> str:
        return f"{self.args[0]}; pass offload=True to step through host memory"


def first_library(names: Sequence[str | Path], remedy: str) -> ctypes.CDLL:
    """The first of these that loads. Raises UnavailableError, with the remedy, if none does."""
    faults = []
    for name in names:
        try:
            with handlers_kept():
                # On Windows, winmode=0 searches PATH too, where vendors' installers put theirs.
                return ctypes.CDLL(str(name), winmode=None if Path(name).is_absolute() else 0)
        except OSError as error:
            faults.append(str(error))
    raise UnavailableError(f"{remedy} ({'; '.join(faults)})")
