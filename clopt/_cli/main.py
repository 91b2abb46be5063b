"""Finding the subcommand, and turning errors into a line of text."""

import argparse
import os
import sys
from collections.abc import Sequence

import clopt
from clopt._cli import bench, cache, check, devices, source


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="clopt", description=clopt.__doc__)
    parser.add_argument("--version", action="version", version=f"clopt {clopt.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (devices, check, bench, source, cache):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (clopt.Error, OSError, TypeError, ValueError) as error:
        print(f"clopt: {error}", file=sys.stderr)
        return 1
    return status
