"""Run each family of kernels against known answers, on the default device and on torch's cards."""

import argparse
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

import clopt
from clopt._cli.devices import facts, torch_cards
from clopt._devices import driver
from clopt._devices.device import Device
from clopt._devices.opencl import device_of
from clopt._known_answers import FAMILIES, Family, fault_in

_Test = Callable[[], str | None]  # It returns the fault, if there is one.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    versions = (
        f"Python {platform.python_version()}, pyopencl {cl.VERSION_TEXT}, NumPy {np.__version__}"
    )
    _show({"clopt": f"{clopt.__version__} on {versions}", "system": platform.platform()})
    cards = torch_cards()
    results: list[bool] = []
    if driver.devices() or not cards:  # Cards need no OpenCL driver.
        queue = clopt.default_queue()
        _show({"device": queue.device.name} | facts(queue.device))
        results += _run_families(device_of(queue))
    for where in cards:
        results += _run_on_card(where)
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return int(not all(results))


def _run_on_card(where: Any) -> Iterator[bool]:
    from clopt.torch._backends import self_check
    from clopt.torch._backends.stream import TorchStream, card_at

    try:
        card = card_at(where)
    except clopt.DeviceError as error:
        print(f"{where} FAILED: {error}\n")
        yield False
        return
    _show({"through torch": str(where)} | self_check.report(card))
    stream = TorchStream(card, where)
    yield _run("self-check", partial(self_check.first_fault, stream, where, self_check.FAMILIES))
    yield from _run_families(stream)


def _run_families(device: Device) -> Iterator[bool]:
    for name, family in FAMILIES.items():
        if name == "float64" and not device.profile.fp64:
            print(f"{name:<24}not supported by this device")
        else:
            yield _run(name, partial(_fault_of, family, device))
    print()


def _fault_of(family: Family, device: Device) -> str | None:
    try:
        return fault_in(family(device))
    except cl.Error as error:
        return str(error)


def _run(name: str, test: _Test) -> bool:
    # The name comes first, so that the report shows where a driver crashed.
    print(f"{name:<24}", end="", flush=True)
    start, fault = time.perf_counter(), test()
    print(f"FAILED: {fault}" if fault else f"ok  {time.perf_counter() - start:.1f} s")
    return not fault


def _show(lines: Mapping[str, str]) -> None:
    for label, value in lines.items():
        print(f"{label:<16}{value}")
    print()
