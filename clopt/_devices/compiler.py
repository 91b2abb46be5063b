"""Compiling each program once for a device: in memory, and on disk across processes."""

import os
import platform
import re
import sqlite3
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import platformdirs
import pyopencl as cl

from clopt._devices import advice
from clopt._devices.signals import handlers_kept
from clopt._errors import BuildError, DeviceError
from clopt._files import can_be_written
from clopt._programs import disk
from clopt._programs.render import KERNELS, render
from clopt._programs.source import Source

# One build at a time: warning filters are global, and not every compiler is thread-safe.
lock = threading.RLock()
_counts: Counter[str] = Counter()

# Without -w, PoCL prints a count of warnings about wide vectors.
OPTIONS = ("-cl-std=CL1.2", "-w")


class CacheInfo(NamedTuple):
    builds: int
    disk_hits: int
    memory_hits: int


def cache_info() -> CacheInfo:
    """How many programs this process compiled, read from disk, and found in memory."""
    return CacheInfo(*(_counts[field] for field in CacheInfo._fields))


def count(field: str) -> None:
    """Add 1 to a field of `cache_info`, for a card, which has a compiler of its own."""
    _counts[field] += 1


def program(queue: cl.CommandQueue, source: Source, *flags: str) -> cl.Program:
    with lock:
        programs = _programs_in(queue.context)
        key = (queue.device.int_ptr, source.text, flags)
        if key in programs:
            _counts["memory_hits"] += 1
        else:
            programs[key] = _load_or_compile(queue, source, [*OPTIONS, *flags])
        return programs[key]


@lru_cache(8)  # It is bounded, because a program keeps its context alive.
def _programs_in(context: cl.Context) -> dict[object, cl.Program]:
    return {}


def binary(
    device: cl.Device, queue: Callable[[], cl.CommandQueue], source: Source, *flags: str
) -> bytes:
    """The compiled bytes, for another driver to load. `queue` is called only to compile."""
    options = [*OPTIONS, *flags]
    with lock:
        if found := disk.read(_disk_key(device, source, options)):
            _counts["disk_hits"] += 1
        else:
            (found,) = _load_or_compile(queue(), source, options).binaries
        return found


def kernel(built: cl.Program, name: str) -> cl.Kernel:
    """A new kernel object, whose arguments nobody else sets."""
    with lock:
        # pyopencl keeps a cache of Python glue, and raises if it cannot use that one.
        if _user_cache_is_writable():
            with suppress(OSError, sqlite3.Error):
                return cl.Kernel(built, name)
        vars(cl)["_PYOPENCL_NO_CACHE"] = True
        return cl.Kernel(built, name)


@cache
def _user_cache_is_writable() -> bool:
    return can_be_written(platformdirs.user_cache_path())


def probe() -> Source:
    """The smallest program: a compiler that fails on it can build nothing."""
    return render("probe.cl.j2", {})


def _disk_key(device: cl.Device, source: Source, options: list[str]) -> str:
    return disk.key_of(
        source.text,
        options,
        os.environ.get("PYOPENCL_BUILD_OPTIONS"),
        device.platform.name,
        device.platform.version,
        device.name,
        device.version,
        device.driver_version,
        platform.release(),  # Apple's driver version never changes.
        platform.machine(),
    )


def _load_or_compile(queue: cl.CommandQueue, source: Source, options: list[str]) -> cl.Program:
    context, device = queue.context, queue.device
    key = _disk_key(device, source, options)
    if binary := disk.read(key):
        with suppress(cl.Error):  # A driver may refuse what an earlier one wrote.
            built = _build(cl.Program(context, [device], [binary]), device, options)
            _counts["disk_hits"] += 1
            return built
    try:
        built = _build(cl.Program(context, source.text), device, options)
    except cl.RuntimeError as error:
        raise _explain(queue, source, options, error) from None
    _counts["builds"] += 1
    if can_be_written(disk.folder()):  # PoCL compiles every kernel once more to give a binary.
        with suppress(cl.Error):
            disk.write(key, built.binaries[built.devices.index(device)])
    return built


def _build(unbuilt: cl.Program, device: cl.Device, options: list[str]) -> cl.Program:
    with warnings.catch_warnings(), handlers_kept():
        # Intel's and NVIDIA's compilers write a log even when all is well.
        warnings.simplefilter("ignore", cl.CompilerWarning)
        # pyopencl's own binary cache is not atomic, and raises KeyError on an I/O fault.
        unbuilt.build(options, [device], cache_dir=False)  # type: ignore[arg-type]
    return unbuilt


def _explain(
    queue: cl.CommandQueue, source: Source, options: list[str], error: cl.Error
) -> BuildError | DeviceError:
    name = queue.device.name
    try:
        _build(cl.Program(queue.context, probe().text), queue.device, options)
    except cl.RuntimeError as broken:
        return DeviceError(f"the driver of {name} cannot compile. {advice.remedy()}\n\n{broken}")
    return build_error(source, str(error), name)


def build_error(source: Source, log: str, target: str) -> BuildError:
    log = source.traced(log)
    return BuildError(_users_mistake(log) or f"a kernel did not compile for {target}:\n{log}")


# What the compiler says of each, and what to say instead.
_PYTHON_HABITS = {
    r"^(?=.*vector).*\b(int|long)\d*\b": (
        "a comparison of elements gives a vector of integers, and not a number or a truth; "
        "choose with ?:, as in g > 0 ? g : 0"
    ),
    r"call to '(_cl_)?abs'": "abs is for integers; use fabs",
    r"indirection requires pointer": "C has no **; write x * x, or pow(x, y)",
    r"initializing .*(float|double|scalar)'.* incompatible type .*real": (
        "this value differs from element to element; declare it as real"
    ),
}


def _users_mistake(log: str) -> str | None:
    """The first error, if it is in a user's template. Later ones mostly follow from it."""
    first = re.search(
        r"^(?=.*\berror\b)(?:error: )?(.+?):(\d+): (?:error: )?(.+)", log, re.MULTILINE
    )
    if not (first and Path(first[1]).is_absolute()) or Path(first[1]).is_relative_to(KERNELS):
        return None
    file, line, message = first.groups()
    plainer = (text for pattern, text in _PYTHON_HABITS.items() if re.search(pattern, message))
    return f"{file}:{line}: {next(plainer, message)}"
