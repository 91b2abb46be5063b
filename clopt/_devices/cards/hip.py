"""AMD's cards, through HIP."""

import sys
from contextlib import suppress
from ctypes import byref, c_int, c_void_p
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from clopt._devices.cards.card import Card
from clopt._devices.cards.comgr import Comgr
from clopt._devices.cards.driver_card import CALLS, MOST_BYTES, DriverCard, Visit, functions_in
from clopt._devices.cards.unavailable import first_library
from clopt._devices.profile import VENDORS

SYMBOLS = {
    "get_device": "hipGetDevice",
    "set_device": "hipSetDevice",
    "runtime_version": "hipRuntimeGetVersion",
    "take_last_error": "hipGetLastError",
    "exchange_capture_mode": "hipThreadExchangeStreamCaptureMode",
    "error_name": "hipDrvGetErrorName",
    "create_stream": "hipStreamCreateWithFlags",
    "wait_for_stream": "hipStreamSynchronize",
    "is_capturing": "hipStreamIsCapturing",
    "follow_event": "hipStreamWaitEvent",
    "create_event": "hipEventCreateWithFlags",
    "destroy_event": "hipEventDestroy",
    "record_event": "hipEventRecord",
    "query_event": "hipEventQuery",
    "wait_for_event": "hipEventSynchronize",
    "allocate_pinned": "hipHostMalloc",
    "free_pinned": "hipHostFree",
    "fill": "hipMemsetD8Async",
    "upload": "hipMemcpyHtoDAsync",
    "download": "hipMemcpyDtoHAsync",
    "load_module": "hipModuleLoadData",
    "get_function": "hipModuleGetFunction",
    "get_function_attribute": "hipFuncGetAttribute",
    "launch": "hipModuleLaunchKernel",
}
ARGUMENTS = CALLS | {
    "get_device": (c_void_p,),
    "set_device": (c_int,),
    "runtime_version": (c_void_p,),
    "take_last_error": (),
}


def hip_card(index: int, name: str, architecture: str, rocm: str, folder: Path) -> Card:
    """`rocm` is the version that the framework was built for, and `folder` has its libraries."""
    remedy = "was not found; install a build of torch for ROCm, or ROCm itself"
    library = first_library(library_names("amdhip64", rocm, folder), f"HIP {remedy}")
    comgr = first_library(library_names("amd_comgr", rocm, folder), f"AMD's compiler {remedy}")
    driver = functions_in(library, SYMBOLS, ARGUMENTS)
    driver["runtime_version"](byref(version := c_int()))
    name_of = driver["error_name"]

    def error_name(status: int, result: Any) -> int:
        driver["take_last_error"]()  # torch would blame its own next kernel for it.
        return name_of(status, result)

    def visit() -> Visit:
        # HIP has CUDA's calls for contexts too, but its pop leaves the pushed card current.
        before = c_int(index)
        enter = partial(driver["get_device"], byref(before)), partial(driver["set_device"], index)
        return Visit(enter, partial(driver["set_device"], before))

    return DriverCard(
        driver | {"error_name": error_name},
        visit,
        name,
        f"HIP {version.value}",
        Comgr(comgr, architecture, rocm),
        replace(VENDORS["amd"], max_buffer=MOST_BYTES),
    )


def library_names(stem: str, rocm: str, folder: Path) -> list[str | Path]:
    """Where to look for one of ROCm's libraries. HIP must be the very copy that torch uses."""
    found: list[str | Path] = []
    with suppress(ImportError, OSError):  # Newer wheels keep ROCm in a package of its own.
        found += import_module("rocm_sdk").find_libraries(stem)
    major, minor = map(int, rocm.split(".")[:2])
    version = major if stem == "amdhip64" else 3 if (major, minor) >= (6, 4) else 2
    if sys.platform == "win32":
        names = [f"{stem}_{version}.dll", f"{stem}{major:02}{minor:02}.dll", f"{stem}.dll"]
    else:
        names = [f"lib{stem}.so.{version}", f"lib{stem}.so"]
    return [*(folder / name for name in names if (folder / name).exists()), *found, *names]
