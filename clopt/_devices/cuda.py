"""NVIDIA's cards. Its OpenCL compiler makes PTX, which CUDA's driver then launches."""

import ctypes
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import pyopencl as cl

from clopt._devices import compiler, driver
from clopt._devices.card import Card, Compiler, UnavailableError, driver_in
from clopt._devices.profile import is_nvidia, profile_of
from clopt._programs.source import Source

SYMBOLS = {
    "push_context": "cuCtxPushCurrent_v2",
    "pop_context": "cuCtxPopCurrent_v2",
    "exchange_capture_mode": "cuThreadExchangeStreamCaptureMode",
    "error_name": "cuGetErrorName",
    "create_stream": "cuStreamCreate",
    "wait_for_stream": "cuStreamSynchronize",
    "is_capturing": "cuStreamIsCapturing",
    "follow_event": "cuStreamWaitEvent",
    "create_event": "cuEventCreate",
    "destroy_event": "cuEventDestroy_v2",
    "record_event": "cuEventRecord",
    "query_event": "cuEventQuery",
    "wait_for_event": "cuEventSynchronize",
    "fill": "cuMemsetD8Async",
    "upload": "cuMemcpyHtoDAsync_v2",
    "download": "cuMemcpyDtoHAsync_v2",
    "load_module": "cuModuleLoadData",
    "get_function": "cuModuleGetFunction",
    "get_function_attribute": "cuFuncGetAttribute",
    "launch": "cuLaunchKernel",
}
_MAJOR, _MINOR, _PCI_BUS = 75, 76, 33  # attributes of a device, in cuda.h
_MOST_BYTES = 2**38  # CUDA has no largest buffer. This is what an offset in a table can reach.


@cache
def cuda_card(index: int, make_room: Callable[[], None]) -> Card:
    """`make_room` has the framework give back the memory that it has cached."""
    library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    device, major, minor, bus = (ctypes.c_int() for _ in range(4))
    context, into = ctypes.c_void_p(), ctypes.byref
    if status := (
        library.cuInit(0)
        or library.cuDeviceGet(into(device), index)
        or library.cuDeviceGetAttribute(into(major), _MAJOR, device)
        or library.cuDeviceGetAttribute(into(minor), _MINOR, device)
        or library.cuDeviceGetAttribute(into(bus), _PCI_BUS, device)
        or library.cuDevicePrimaryCtxRetain(into(context), device)
    ):
        raise UnavailableError(f"CUDA's driver did not open card {index} (error {status})")
    ptx = PtxCompiler((major.value, minor.value), bus.value, make_room)
    return Card(driver_in(library, SYMBOLS), ptx, context.value or 0)


class PtxCompiler(Compiler):
    """For one card. An OpenCL context takes half a gigabyte of it, so none outlives a session."""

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
    def session(self) -> Iterator[None]:
        with self._lock:
            outer = self._held
            try:
                self._held = [] if outer is None else outer
                yield
            finally:
                self._held = outer

    def compile(self, source: Source, *flags: str) -> bytes:
        with self.session():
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
    """Returns the binary. Raises UnavailableError unless it is PTX that CUDA can launch."""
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
