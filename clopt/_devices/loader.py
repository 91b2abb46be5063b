"""Showing the OpenCL loader drivers that are installed, but that no `.icd` file names rightly."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyopencl as cl

FILENAMES, VENDORS = "OCL_ICD_FILENAMES", "OCL_ICD_VENDORS"

# NVIDIA's container runtime mounts this library without its `.icd` file.
_NVIDIA = "libnvidia-opencl.so.1"


def intel_runtime() -> Path | None:
    """Intel's CPU runtime, if pip has installed it. Its own `.icd` file holds a wrong path."""
    beside_packages = Path(cl.__file__).parent.parent  # after pip install --target
    prefixes = sysconfig.get_path("data"), site.getuserbase(), sys.base_prefix, beside_packages
    libraries = (Path(prefix, "lib", "libintelocl.so") for prefix in prefixes)
    return next((library for library in libraries if os.access(library, os.R_OK)), None)


def unregistered() -> list[str]:
    """The driver libraries to add to the loader's list. It ignores one that does not exist."""
    if sys.platform != "linux" or FILENAMES in os.environ:
        return []
    chosen = os.environ.get(VENDORS)
    folder = Path(chosen or os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors")
    registered = _libraries_named_in(folder)
    # An empty folder hides the system's drivers, and leaves this Python's own: the loader
    # treats pip's PoCL just so. Any other choice of the user's stands as it is.
    if chosen and (registered or not os.path.isdir(folder)):  # noqa: PTH112
        return []
    wanted = [None if chosen else _NVIDIA, intel_runtime()]
    return [str(library) for library in wanted if library and Path(library).name not in registered]


def _libraries_named_in(folder: Path) -> set[str]:
    names = set()
    with suppress(OSError):
        for file in folder.glob("*.icd"):
            with suppress(OSError):
                names.add(Path(file.read_text(errors="replace").strip()).name)
    return names


@contextmanager
def showing(libraries: list[str]) -> Iterator[None]:
    """Add these libraries to the loader's variable for the block. It reads that only once."""
    if not libraries:
        yield
        return
    try:
        os.environ[FILENAMES] = os.pathsep.join(libraries)
        yield
    finally:
        os.environ.pop(FILENAMES, None)
