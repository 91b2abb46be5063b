"""NVIDIA's cards, through CUDA's driver."""

import os
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p, create_string_buffer
from dataclasses import replace
from functools import partial

from clopt._devices.cards import ptx
from clopt._devices.cards.card import Card
from clopt._devices.cards.compiler import Compiler
from clopt._devices.cards.driver_card import CALLS, MOST_BYTES, DriverCard, Visit, functions_in
from clopt._devices.cards.unavailable import UnavailableError, first_library
from clopt._devices.profile import VENDORS, profile_of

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
    "allocate_pinned": "cuMemHostAlloc",
    "free_pinned": "cuMemFreeHost",
    "fill": "cuMemsetD8Async",
    "upload": "cuMemcpyHtoDAsync_v2",
    "download": "cuMemcpyDtoHAsync_v2",
    "load_module": "cuModuleLoadData",
    "get_function": "cuModuleGetFunction",
    "get_function_attribute": "cuFuncGetAttribute",
    "launch": "cuLaunchKernel",
}
ARGUMENTS = CALLS | {"push_context": (c_void_p,), "pop_context": (c_void_p,)}
# Attributes of a device, and the compute mode that allows no second context.
MAJOR, MINOR, PCI_DOMAIN, PCI_BUS, COMPUTE_MODE, EXCLUSIVE = 75, 76, 50, 33, 20, 3


def cuda_card(index: int, make_room: Callable[[], None]) -> Card:
    """`make_room` has the framework give back the memory that it has cached."""
    library = first_library(
        ["nvcuda.dll" if os.name == "nt" else "libcuda.so.1"], "install NVIDIA's driver"
    )

    def call(symbol: str, *arguments: object) -> None:
        if status := library[symbol](*arguments):
            raise UnavailableError(f"CUDA's driver did not open card {index} (error {status})")

    def attribute(number: int) -> int:
        call("cuDeviceGetAttribute", byref(value := c_int()), number, device)
        return value.value

    call("cuInit", 0)
    call("cuDriverGetVersion", byref(version := c_int()))
    call("cuDeviceGet", byref(device := c_int()), index)
    call("cuDeviceGetName", name := create_string_buffer(256), len(name), device)
    call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
    capability = attribute(MAJOR), attribute(MINOR)
    twin = ptx.opencl_twin(capability, (attribute(PCI_DOMAIN), attribute(PCI_BUS)))
    compiler: Compiler
    if twin and attribute(COMPUTE_MODE) != EXCLUSIVE:
        compiler, profile = ptx.ByOpenCL(twin, make_room), profile_of(twin)
    else:
        compiler = ptx.ByClang(capability)
        profile = replace(VENDORS["nvidia"], tensor_cores=capability >= (8, 0))
    driver = functions_in(library, SYMBOLS, ARGUMENTS)
    visit = Visit([partial(driver["push_context"], context)], partial(driver["pop_context"], None))
    return DriverCard(
        driver,
        lambda: visit,
        name.value.decode(),
        f"CUDA {version.value // 1000}.{version.value % 1000 // 10}",
        compiler,
        replace(profile, ptx=True, max_buffer=MOST_BYTES),
    )
