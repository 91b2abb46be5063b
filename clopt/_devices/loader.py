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
    wanted = [None if chosen else _NVIDIA, intel_runtime(), *([] if chosen else _from_conda())]
    by_name = {Path(library).name: str(library) for library in wanted if library}
    taken = {Path(library).name for library in registered}
    return [library for name, library in by_name.items() if name not in taken]


def _from_conda() -> list[str]:
    """The drivers in the conda environment. The loader of pip's pyopencl does not look there."""
    if any(Path(sys.prefix, "conda-meta").glob("pyopencl-*.json")):  # conda's own loader does.
        return []
    prefixes = dict.fromkeys(filter(None, (os.environ.get("CONDA_PREFIX"), sys.base_prefix)))
    folders = (Path(prefix, "etc/OpenCL/vendors") for prefix in prefixes)
    return [library for folder in folders for library in _libraries_named_in(folder)]


def _libraries_named_in(folder: Path) -> list[str]:
    names = []
    with suppress(OSError):
        for file in sorted(folder.glob("*.icd")):
            with suppress(OSError):
                names.append(file.read_text(errors="replace").strip())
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
