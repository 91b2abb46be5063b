"""Choosing a device for users who bring none."""

import os
import shutil
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import pyopencl as cl

from clopt._devices import advice, compiler, driver
from clopt._devices.profile import INTEL_CPU, POCL, is_cpu
from clopt._devices.signals import handlers_kept
from clopt._errors import DeviceError

_lock = threading.RLock()


def default_queue() -> cl.CommandQueue:
    """The queue for tensors that bring none. Every call returns the same one.

    It is on the device that PYOPENCL_CTX names, else the best working GPU, else the best
    working CPU. It never prompts.
    """
    with _lock, driver.guard:
        return _default_queue(os.environ.get("PYOPENCL_CTX"))


def host_queue() -> cl.CommandQueue:
    """Like `default_queue`, but on a CPU if one works: for tensors that stay in host memory."""
    with _lock, driver.guard:
        return default_queue() if os.environ.get("PYOPENCL_CTX") else _host_queue()


def cpu_queue() -> cl.CommandQueue:
    """Like `host_queue`, but raises DeviceError for a GPU that PYOPENCL_CTX did not name."""
    queue = host_queue()
    if not (os.environ.get("PYOPENCL_CTX") or queue.device.type & cl.device_type.CPU):
        raise DeviceError(
            f"there is no OpenCL driver for the CPU, so offloaded state would sit on "
            f"{queue.device.name}. Name that device with queue= if you mean it, or install one "
            f"with: {advice.command()}"
        )
    return queue


@cache
def queue_on(device: cl.Device) -> cl.CommandQueue:
    """This process's own queue on a device."""
    with driver.guard:
        if not (device.available and device.compiler_available):
            raise DeviceError(f"{device.name} is not available, or has no compiler")
        # PoCL from pip aborts the process at its first launch when it finds no linker.
        if _is_pips_pocl(device) and not shutil.which("ld"):
            raise DeviceError(f"{device.name}: this PoCL needs the linker ld, from binutils")
        # Its LLVM takes a Zen 4 for a Zen 3, and aborts on the AVX-512 of its own library.
        if _is_pips_pocl(device) and {"AuthenticAMD", "avx512f"} <= _processor():
            raise DeviceError(f"{device.name}: this PoCL cannot compile for AMD's AVX-512")
        return cl.CommandQueue(_context_on(device))


@cache
def _context_on(device: cl.Device) -> cl.Context:
    """Kept, because Intel's runtime voids a context that only its queues refer to."""
    with handlers_kept():
        return cl.Context([device])


def working_queue_on(device: cl.Device) -> cl.CommandQueue:
    """Like `queue_on`, but raises DeviceError if the device fails a trial compilation."""
    with driver.guard:
        compiler.program(queue := queue_on(device), compiler.probe())
        return queue


@cache
def _default_queue(named: str | None) -> cl.CommandQueue:
    found = driver.devices()
    if not (named and found):
        return _first_working(sorted(found.values(), key=_rank, reverse=True))
    try:
        device = cl.choose_devices(interactive=False, answers=named.split(":"))[0]
    except (cl.Error, RuntimeError, TypeError, IndexError):  # pyopencl raises each of these.
        known = ", ".join(f"{key} ({device.name})" for key, device in found.items())
        raise DeviceError(f"PYOPENCL_CTX={named} names no device. There are: {known}") from None
    return queue_on(device)


@cache
def _host_queue() -> cl.CommandQueue:
    found = driver.devices().values()
    return _first_working(sorted(found, key=_rank_for_host, reverse=True))


def _is_pips_pocl(device: cl.Device) -> bool:
    return "PoCL 3.0" in device.platform.version


def _processor() -> set[str]:
    """The words in /proc/cpuinfo, which include the processor's vendor and its features."""
    try:
        return set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return set()


def _rank(device: cl.Device) -> tuple[int, ...]:
    name = device.platform.name
    native = name != "OpenCLOn12"  # It reports more memory than the same card's own driver.
    if device.type & cl.device_type.GPU:
        memory, units = device.global_mem_size, device.max_compute_units
        return native, True, not _is_integrated(device), memory, units
    runtime = {POCL: 2 if _is_pips_pocl(device) else 3, INTEL_CPU: 1}.get(name, 0)
    return native, False, not is_cpu(device), runtime, device.max_compute_units


def _rank_for_host(device: cl.Device) -> tuple[int, ...]:
    native, *rest = _rank(device)
    return native, is_cpu(device), *rest


def _is_integrated(device: cl.Device) -> bool:
    try:
        return bool(device.host_unified_memory)
    except cl.Error:  # The query is deprecated since OpenCL 2.0.
        return False


def _first_working(candidates: Sequence[cl.Device]) -> cl.CommandQueue:
    faults = []
    for device in candidates:
        try:
            # With nothing else to choose, the first real kernel is trial enough.
            return working_queue_on(device) if len(candidates) > 1 else queue_on(device)
        except DeviceError as error:
            faults.append(f"\n\n{error}")
    raise DeviceError(f"no working OpenCL device. {advice.remedy()}{''.join(faults)}")
