"""The tinygrad adapter."""

from importlib.metadata import version

_VERSION = "0.14."

if not version("tinygrad").startswith(_VERSION):
    raise ImportError(
        f"clopt.tinygrad relies on the internals of tinygrad {_VERSION}x, and "
        f"{version('tinygrad')} is installed: pip install 'tinygrad=={_VERSION}*'"
    )
