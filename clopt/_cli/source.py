"""Print the OpenCL C that an optimizer runs on the default device, or on a vendor's GPU."""

import argparse
import ast
from typing import Any

import numpy as np

import clopt
from clopt._adapters import built_in
from clopt._devices.opencl import another_queue
from clopt._devices.profile import VENDORS
from clopt._dtypes import FLOATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [name.lower() for name in built_in()]
    parser.add_argument(
        "optimizer", type=str.lower, choices=names, metavar="OPTIMIZER", help=", ".join(names)
    )
    parser.add_argument("--dtype", choices=[dtype.name for dtype in FLOATS], default="float32")
    parser.add_argument("--profile", choices=VENDORS, help="as this vendor's GPU would get it")
    parser.add_argument(
        "--option",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="a keyword of the optimizer, such as state_dtype=int8; may be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    name = next(name for name in built_in() if name.lower() == arguments.optimizer)
    options = {"lr": 1e-3} | dict(map(_option, arguments.option))
    if arguments.profile:
        profile = VENDORS[arguments.profile]
        if arguments.dtype == "float64" and not profile.fp64:
            raise ValueError(
                f"the profile {arguments.profile} has no float64; choose another dtype"
            )
        options["queue"] = another_queue(clopt.default_queue(), profile)
    print(getattr(clopt, name)([np.zeros((2, 2), arguments.dtype)], **options).source(), end="")
    return 0


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--option takes NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value
