"""NVIDIA's OpenCL as a compiler alone. The programs that it builds are PTX, which CUDA can run."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyopencl as cl

from clopt._devices import compiler, driver
from clopt._devices.profile import is_nvidia, profile_of
from clopt._errors import DeviceError
from clopt._programs.source import Source

_MOST_BYTES = 2**38  # CUDA has no largest buffer. This is what an offset in a table can reach.


class UnavailableError(DeviceError):
    """Kernels cannot run on the framework's own stream, for this reason."""

    def __str__(self) -> str:
        return f"{self.args[0]}; pass offload=True to step through host memory"


class Compiler:
    """For one card. An OpenCL context takes half a gigabyte of it, and so is never kept."""

    def __init__(
        self, capability: tuple[int, int], bus: int, make_room: Callable[[], None]
    ) -> None:
        # The two APIs number their cards differently. Any of the same architecture would do.
        alike = [d for d in driver.devices().values() if _capability(d) == capability]
        if not alike:
            raise UnavailableError(
                "NVIDIA's OpenCL compiler, libnvidia-opencl, is not installed or is hidden"
            )
        self._device = max(alike, key=lambda device: _bus(device) == bus)
        self.name = self._device.name
        self.profile = replace(profile_of(self._device), ptx=True, max_buffer=_MOST_BYTES)
        self._make_room, self._lock = make_room, threading.RLock()
        self._held: list[cl.CommandQueue] | None = None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Compilations inside share one context."""
        with self._lock:
            outer = self._held
            try:
                self._held = [] if outer is None else outer
                yield
            finally:
                self._held = outer

    def compile(self, source: Source, *flags: str) -> bytes:
        with self.holding():
            return checked(compiler.binary(self._device, self._queue, source, *flags))

    def _queue(self) -> cl.CommandQueue:
        assert self._held is not None
        if not self._held:
            try:
                context = cl.Context([self._device])
            except cl.Error:
                self._make_room()
                context = cl.Context([self._device])
            self._held.append(cl.CommandQueue(context))
        return self._held[0]


def checked(binary: bytes) -> bytes:
    """The binary, if CUDA's launch gives it all that OpenCL's would."""
    if not re.search(rb"^\.version .*^[.\w ]*\.entry ", binary, re.DOTALL | re.MULTILINE):
        raise UnavailableError("NVIDIA's OpenCL compiler made something other than PTX")
    if b"%envreg" in binary:
        raise UnavailableError(
            "a kernel's PTX reads a register that only OpenCL's launch sets, as get_global_id does"
        )
    return binary


def _capability(device: cl.Device) -> tuple[int, int] | None:
    if not is_nvidia(device):
        return None
    return device.compute_capability_major_nv, device.compute_capability_minor_nv


def _bus(device: cl.Device) -> int:
    return device.pci_bus_id_nv
