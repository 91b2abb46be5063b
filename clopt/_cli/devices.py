"""List the OpenCL devices and torch's cards, what each supports, and which is the default."""

import argparse
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import pyopencl as cl

import clopt
from clopt._devices import driver
from clopt._devices.choice import working_queue_on
from clopt._devices.profile import Profile, is_cpu, profile_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    try:
        default, failure = working_queue_on(clopt.default_queue().device).device, None
    except clopt.DeviceError as error:
        default, failure = None, error
    for key, device in driver.devices().items():
        print(f"{key}  {device.name}{'  (default)' * (device == default)}")
        _show(facts(device))
        try:
            working_queue_on(device)
        except clopt.DeviceError as error:
            _show({"does not work": str(error).splitlines()[0]})
        print()
    if default:
        print("Choose another with PYOPENCL_CTX=<platform>:<device>, as numbered above.\n")
    working = [_show_card(where) for where in torch_cards()]
    if failure and (driver.devices() or not any(working)):  # Cards need no OpenCL driver.
        raise failure
    return 0


def torch_cards() -> list[Any]:
    if not find_spec("torch"):
        return []
    try:
        from clopt.torch._backends.vendors import cards
    except (ImportError, OSError) as error:  # It must not keep the OpenCL devices from a report.
        print(f"clopt: torch is installed, but cannot be imported: {error}", file=sys.stderr)
        return []
    return cards()


def _show_card(where: Any) -> bool:
    """Returns whether clopt could open it."""
    from clopt.torch._backends.stream import card_at

    print(f"{where}  through torch")
    try:
        card = card_at(where)
    except clopt.DeviceError as error:
        _show({"does not work": f"{error}\n"})
        return False
    _show(card.facts | {"dtypes": f"{_dtypes(card.profile)}\n"})
    return True


def _show(lines: Mapping[str, str]) -> None:
    for label, value in lines.items():
        print(f"     {label:<16}{value}")


def _dtypes(profile: Profile) -> str:
    return "float32, float16, bfloat16" + (", float64" if profile.fp64 else "")


def facts(device: cl.Device) -> dict[str, str]:
    profile = profile_of(device)
    kind = "CPU" if is_cpu(device) else "GPU" if device.type & cl.device_type.GPU else "accelerator"
    return {
        "platform": f"{device.platform.name}, {' '.join(device.platform.version.split())}",
        "driver": device.driver_version,
        "kind": f"{kind}, {device.max_compute_units} compute units",
        "memory": f"{device.global_mem_size / 2**30:.1f} GiB, "
        f"at most {profile.max_buffer / 2**30:.1f} GiB in a buffer",
        "dtypes": _dtypes(profile),
        "NumPy arrays": "used in place" if profile.uses_host_memory else "copied in and out",
    }
