"""OpenCL C to PTX for CUDA's driver: by NVIDIA's OpenCL, or by clang where that cannot be used."""

import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyopencl as cl

from clopt._devices import compiler, driver
from clopt._devices.cards.compiler import CompileError, Compiler, OfflineCompiler
from clopt._devices.cards.unavailable import UnavailableError
from clopt._devices.profile import is_nvidia
from clopt._programs.source import Source

_LIBCLC = "nvptx64--nvidiacl.bc"  # OpenCL's built-in functions
_LIBCLC_FOLDERS = "/usr/lib/clc", "/usr/lib64/clc", "/usr/share/clc", f"{sys.prefix}/share/clc"


def opencl_twin(capability: tuple[int, int], place: tuple[int, int]) -> cl.Device | None:
    """The card at this PCI domain and bus as OpenCL has it, else one of the same architecture."""
    alike = [device for device in driver.devices().values() if _capability(device) == capability]
    return max(alike, key=lambda device: _place(device) == place, default=None)


class ByOpenCL(Compiler):
    """An OpenCL context takes half a gigabyte of the card, so none outlives a session."""

    is_proven = True

    def __init__(self, device: cl.Device, make_room: Callable[[], None]) -> None:
        self.description = f"NVIDIA's OpenCL {device.driver_version}"
        self._device, self._make_room, self._lock = device, make_room, threading.RLock()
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


class ByClang(OfflineCompiler):
    """For WSL2 and Jetson, which lack NVIDIA's OpenCL, and for a card that allows one context."""

    remedy = "install clang and libclc, of one version (on Debian: clang-15 libclc-15)"

    def __init__(self, capability: tuple[int, int]) -> None:
        # The newest clang, since none reads the bitcode of a newer libclc.
        names = [*(f"clang-{version}" for version in range(30, 13, -1)), "clang"]
        clang = next(filter(None, map(shutil.which, names)), None)
        libclc = next(filter(Path.exists, (Path(f, _LIBCLC) for f in _LIBCLC_FOLDERS)), None)
        if not (clang and libclc):
            raise UnavailableError(
                "NVIDIA's OpenCL compiler is missing, hidden or kept off this card, and "
                f"{'libclc' if clang else 'clang'} is not there to take its place; {self.remedy}"
            )
        # The driver takes PTX for any earlier architecture. No kernel needs a later one than this.
        architecture = f"sm_{min(capability[0], 8)}0"
        self._clang = clang
        self.options = [
            *("-target", "nvptx64--nvidiacl", f"-march={architecture}", "-O3"),
            *("-Xclang", "-target-feature", "-Xclang", "+ptx72"),
            *("-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(libclc)),
        ]
        version = self._run(["--version"]).stdout.decode().partition("\n")[0]
        self.description = f"{version} for {architecture}"

    def build(self, text: str, options: Sequence[str]) -> bytes:
        done = self._run([*options, "-S", "-o", "-", "-x", "cl", "-"], text)
        if done.returncode:
            raise CompileError(done.stderr.decode(errors="replace"))
        return checked(done.stdout)

    def _run(self, words: Sequence[str], text: str = "") -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([self._clang, *words], input=text.encode(), capture_output=True)


def checked(binary: bytes) -> bytes:
    """Returns the binary. Raises UnavailableError unless it is PTX that CUDA can launch."""
    if not re.search(rb"^\.version .*^[.\w ]*\.entry ", binary, re.DOTALL | re.MULTILINE):
        raise UnavailableError("the compiler made something other than PTX")
    if b"%envreg" in binary:
        raise UnavailableError(
            "a kernel's PTX reads a register that only OpenCL's launch sets, as get_global_id does"
        )
    return binary


def _capability(device: cl.Device) -> tuple[int, int] | None:
    if not is_nvidia(device):
        return None
    return device.compute_capability_major_nv, device.compute_capability_minor_nv


def _place(device: cl.Device) -> tuple[int, int]:
    domain = 0
    with suppress(cl.Error):  # Older drivers do not tell it.
        domain = device.pci_domain_id_nv
    return domain, device.pci_bus_id_nv
