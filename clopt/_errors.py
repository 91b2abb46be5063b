"""What clopt raises, beside ValueError and TypeError for bad arguments, and how it warns."""

import inspect
import warnings

_PASSED_THROUGH = ("clopt", "torch", "tinygrad", "contextlib")


class Error(Exception):
    """The base of every failure that is not a bad argument."""


class DeviceError(Error):
    """There is no usable device, or the device failed or ran out of memory."""


class BuildError(Error):
    """A kernel template did not render or compile. The message names its line."""


class CheckpointError(Error):
    """Saved state is damaged, or does not fit the optimizer that loads it."""


class ShapeError(CheckpointError):
    """An array of the state is for a weight of another shape."""

    def __init__(self, message: str, label: str = "") -> None:
        super().__init__(message)
        self.label = label  # of the weight


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however many adapters and wrappers lie between."""
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).split(".")[0] in _PASSED_THROUGH:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
