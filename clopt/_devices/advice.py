"""What to tell a user who has no working device."""

import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

from clopt._devices import loader
from clopt._devices.driver import platforms
from clopt._devices.profile import INTEL_CPU, POCL
from clopt._files import can_be_written

_BY_DISTRIBUTION = {
    "debian": "sudo apt install pocl-opencl-icd",
    "fedora": "sudo dnf install pocl",
    "arch": "sudo pacman -S pocl",
    "suse": "sudo zypper install pocl",
}


def remedy() -> str:
    """The likeliest cause, if a driver is installed, and otherwise what to install."""
    found = platforms()
    if any(p.name == POCL for p in found) and not can_be_written(cache := _pocl_cache()):
        return (
            f"PoCL is installed, but cannot write its cache, {cache}. "
            "Set HOME or POCL_CACHE_DIR to a folder that you can write."
        )
    chosen = [name for name in (loader.VENDORS, loader.FILENAMES) if name in os.environ]
    hiding = f"{' and '.join(chosen)} may be hiding a driver. " if chosen else ""
    if (library := loader.intel_runtime()) and not any(p.name == INTEL_CPU for p in found):
        cause = hiding or "OpenCL was used before clopt could add Intel's CPU runtime. "
        return f"{cause}Start Python with {loader.FILENAMES}={library}"
    rootless = sys.platform == "linux" and platform.machine() == "x86_64" and not library
    return (
        f"{hiding}Install your GPU vendor's OpenCL driver, or one for the CPU with: {command()}"
        + " (without root, install clopt with its extra cpu)" * rootless
    )


def _pocl_cache() -> Path:
    if chosen := os.environ.get("POCL_CACHE_DIR"):
        return Path(chosen)
    home = Path(os.environ.get("HOME") or "/tmp", ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or home, "pocl")


def command() -> str:
    """The shell command that installs a driver for the CPU on this system."""
    with suppress(OSError):  # Only Linux has this file.
        release = platform.freedesktop_os_release()
        families = [release["ID"], *release.get("ID_LIKE", "").split()]
        # Red Hat's relatives resemble Fedora, but lack the package.
        for family in () if "rhel" in families else families:
            if family in _BY_DISTRIBUTION:
                return _BY_DISTRIBUTION[family]
    # On macOS, pip's pyopencl is tied to Apple's OpenCL, and has no loader for another driver.
    packages = {"win32": "intel-opencl-rt", "darwin": "pyopencl pocl"}.get(sys.platform, "pocl")
    return f"conda install -c conda-forge {packages}"
