"""What clopt raises, beside ValueError and TypeError for bad arguments."""


class Error(Exception):
    """The base of every failure that is not a bad argument."""


class DeviceError(Error):
    """There is no usable device, or the device failed or ran out of memory."""


class BuildError(Error):
    """A kernel template did not render or compile. The message names its line."""


class CheckpointError(Error):
    """Saved state is damaged, or does not fit the optimizer that loads it."""
