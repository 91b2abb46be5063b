"""Run each family of kernels on this device against known answers."""

import argparse
import platform
import time
from collections.abc import Callable

import numpy as np
import pyopencl as cl

import clopt
from clopt._cli.devices import facts
from clopt._cli.known_answers import FAMILIES, Pairs
from clopt._devices.profile import profile_of

_TOLERANCE = 1e-5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    device = clopt.default_queue().device
    versions = (
        f"Python {platform.python_version()}, pyopencl {cl.VERSION_TEXT}, NumPy {np.__version__}"
    )
    about = {"clopt": f"{clopt.__version__} on {versions}", "system": platform.platform()}
    for label, value in (about | {"device": device.name} | facts(device)).items():
        print(f"{label:<16}{value}")
    print()
    passed = failed = 0
    for name, family in FAMILIES.items():
        # The name comes first, so that the report shows where a driver crashed.
        print(f"{name:<24}", end="", flush=True)
        if name == "float64" and not profile_of(device).fp64:
            print("not supported by this device")
            continue
        start = time.perf_counter()
        fault = _fault(family)
        print(f"FAILED: {fault}" if fault else f"ok  {time.perf_counter() - start:.1f} s")
        passed, failed = passed + (not fault), failed + bool(fault)
    print(f"\n{passed} passed, {failed} failed")
    return int(failed > 0)


def _fault(family: Callable[[], Pairs]) -> str | None:
    try:
        for pair in family():
            got, wanted = np.broadcast_arrays(*(np.array(x, np.float64, ndmin=1) for x in pair))
            if (wrong := np.flatnonzero(~np.isclose(got, wanted, _TOLERANCE, 0))).size:
                at = wrong[0]
                return (
                    f"{wrong.size} of {got.size} values are wrong; "
                    f"at {at}, {got.flat[at]} in place of {wanted.flat[at]}"
                )
    except (clopt.Error, cl.Error) as error:
        return str(error)
    return None
