"""Listing OpenCL's devices, and turning the driver's errors into DeviceError."""

import os
import threading
from types import TracebackType

import pyopencl as cl

from clopt._devices import loader
from clopt._devices.signals import handlers_kept
from clopt._errors import DeviceError

_touched = False
_forked = False
_listing = threading.Lock()  # It changes the environment for a moment.


def _after_fork() -> None:
    global _forked
    _forked = _touched


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Guard:
    """Surrounds every use of the driver. A class, as it is on the path of each step."""

    def __enter__(self) -> None:
        global _touched
        # The driver's threads do not survive a fork, and a child would wait for them for ever.
        if _forked:
            raise DeviceError(
                "OpenCL cannot be used in a process forked after its parent used it. "
                "Start the process with multiprocessing.get_context('spawn')."
            )
        _touched = True

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, cl.MemoryError):
            raise DeviceError(
                f"the device is out of memory ({error}). Free some, or keep less state with "
                "state_dtype and master_bits."
            ) from error
        if isinstance(error, cl.Error):
            raise DeviceError(f"the OpenCL driver failed: {error}") from error


guard = _Guard()


def platforms() -> list[cl.Platform]:
    with guard, _listing, handlers_kept(), loader.showing(loader.unregistered()):
        try:
            return list(cl.get_platforms())
        except cl.Error:  # The loader reports "no driver" as an error.
            return []


def devices() -> dict[str, cl.Device]:
    """Every device of every driver, by the "platform:device" that PYOPENCL_CTX takes."""
    found: dict[str, cl.Device] = {}
    for p, platform in enumerate(platforms()):
        try:
            with handlers_kept():
                found |= {f"{p}:{d}": device for d, device in enumerate(platform.get_devices())}
        except cl.Error:  # A driver whose hardware is absent must not hide the others.
            continue
    return found
