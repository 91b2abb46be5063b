"""Calling CUDA's driver, and what all streams on one card share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint, c_void_p
from functools import cache, partial
from typing import Any

from clopt._devices.compiler import count_memory_hit
from clopt._devices.device import Program
from clopt._devices.ptx import Compiler, UnavailableError
from clopt._errors import DeviceError
from clopt._programs.source import Source

try:
    from cuda.bindings import driver
except ImportError:
    driver = None

cu: Any = driver

_VERSION = 12000  # of CUDA, whose signatures these are


def call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    require_success(status, function.__name__)
    return results[0] if results else None


def require_success(status: int, what: str) -> None:
    if status:
        raise DeviceError(f"CUDA failed in {what}: {cu.CUresult(status).name}")


def _bare(name: str, *types: Any) -> Callable[..., int]:
    """A function of each step, without the bindings' wrapper.

    That runs Python after the call, where Ctrl-C would hide that a kernel had been launched.
    """
    return CFUNCTYPE(c_int, *types)(call(cu.cuGetProcAddress, name.encode(), _VERSION, 0))


class Card:
    """Inside `with`, its context is current. A thread may have none, or another card's."""

    def __init__(self, index: int, make_room: Callable[[], None]) -> None:
        if cu is None:
            raise UnavailableError("the package cuda-bindings is not installed")
        call(cu.cuInit, 0)
        device, names = call(cu.cuDeviceGet, index), cu.CUdevice_attribute
        major, minor, bus = (
            call(cu.cuDeviceGetAttribute, getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "PCI_BUS_ID")
        )
        self.compiler = Compiler((major, minor), bus, make_room)
        context = int(call(cu.cuDevicePrimaryCtxRetain, device))
        self.enter = partial(_bare("cuCtxPushCurrent", c_void_p), context)
        self.leave = partial(_bare("cuCtxPopCurrent", c_void_p), None)
        self.launch = _bare("cuLaunchKernel", c_void_p, *[c_uint] * 7, *[c_void_p] * 3)
        self.upload = _bare("cuMemcpyHtoDAsync", c_void_p, c_void_p, c_size_t, c_void_p)
        self._modules: dict[tuple[str, tuple[str, ...]], Program] = {}
        with self:
            self._side = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def __enter__(self) -> None:
        require_success(self.enter(), "cuCtxPushCurrent")

    def __exit__(self, *_: object) -> None:
        self.leave()

    @contextmanager
    def aside(self) -> Iterator[int]:
        """A stream for work that must not stand behind the user's, or be captured with it.

        That work has ended after the block.
        """
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self:
            before = call(cu.cuThreadExchangeStreamCaptureMode, relaxed)
            try:
                yield int(self._side)
                call(cu.cuStreamSynchronize, self._side)
            finally:
                cu.cuThreadExchangeStreamCaptureMode(before)

    def module(self, source: Source, *flags: str) -> Program:
        if (key := (source.text, flags)) in self._modules:
            count_memory_hit()
        else:
            with self.aside():
                status, module = cu.cuModuleLoadData(self.compiler.compile(source, *flags) + b"\0")
            if status:
                raise UnavailableError(f"CUDA did not load a kernel's PTX: {status.name}")
            self._modules[key] = module
        return self._modules[key]


card_at = cache(Card)
