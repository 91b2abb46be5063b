"""Show the compiled programs on disk, or remove them."""

import argparse

from clopt._programs import disk


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove them all")


def run(arguments: argparse.Namespace) -> int:
    if arguments.clear:
        disk.shrink(0)
    sizes = [size for _, size in disk.entries()]
    print(disk.folder())
    print(f"{len(sizes)} programs, {sum(sizes) / 2**20:.1f} MiB of at most {disk.MAX_BYTES >> 20}")
    return 0
