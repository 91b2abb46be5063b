"""Time steps, losses and whole iterations on this device, beside torch if it is installed."""

import argparse
import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import clopt
from clopt import _checks
from clopt._bench.measure import Bench
from clopt._bench.workloads import suites
from clopt._cli.devices import torch_cards
from clopt._devices import driver
from clopt._devices.profile import is_cpu

_COLUMNS = "{:<38} {:>8} {:>8} {:>6} {:>8}  {}"
# Figures that only some rows have: each one's title and format.
_FURTHER = {
    "busy_ms": ("card busy, ms", ".1f"),
    "peak_mib": ("peak memory, MiB", ".1f"),
    "input_error": ("error of the input's gradient", ".1e"),
    "weight_error": ("error of the weight's gradient", ".1e"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*suites(cpu=True, shrink=1), "all"]
    parser.add_argument("--suite", choices=names, help="default: main, or for a card, adapters")
    parser.add_argument("--only", metavar="TEXT", default="", help="workloads named with this")
    parser.add_argument(
        "--device", metavar="NAME", help="time through torch alone, on a card such as cuda or xpu:1"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.add_argument(
        "--plot",
        metavar="FILE",
        nargs="?",
        const="bench.svg",
        help="draw a chart (needs matplotlib)",
    )
    parser.add_argument("--no-peers", action="store_true", help="time clopt alone")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too (slow)")
    parser.add_argument("--rounds", type=int, default=3, help="of five timed calls; default: 3")
    parser.add_argument("--shrink", metavar="N", type=int, default=1, help="use 1/N of the data")


def run(arguments: argparse.Namespace) -> int:
    rounds = _checks.integer("--rounds", arguments.rounds, least=1)
    shrink = _checks.integer("--shrink", arguments.shrink, least=1)
    if arguments.plot and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if arguments.plot and not Path(arguments.plot).parent.is_dir():
        raise ValueError(f"--plot: there is no folder {Path(arguments.plot).parent}")
    card = _card(arguments.device)
    queue = None if card else clopt.default_queue()
    suite_name = arguments.suite or ("adapters" if card else "main")
    workloads = [
        workload
        for name, suite in suites(bool(queue and is_cpu(queue.device)), shrink).items()
        for workload in suite
        if suite_name in (name, "all") and arguments.only.lower() in workload.name.lower()
    ]
    if not workloads:
        raise ValueError(f"no workload of the suite {suite_name} matches {arguments.only!r}")
    rows = []
    with driver.guard:
        uses_torch = any(
            getattr(w, "through", "torch") not in (None, "tinygrad") for w in workloads
        )
        bench = Bench(queue, card, rounds, shrink, not arguments.no_peers, uses_torch)
        if not arguments.json:
            print("{device}: a copy moves {copy_gb_per_s:.0f} GB/s\n".format(**bench.about))
            print(
                _COLUMNS.format("", "ms", "host ms", "GB/s", "of copy", "peers: ms (clopt's gain)")
            )
        for row in bench.rows(workloads, arguments.compile):
            rows.append(row)
            if not arguments.json:
                print(line(row), flush=True)
    if arguments.json:
        print(json.dumps(bench.about | {"results": rows}, indent=2))
    if arguments.plot:
        from clopt._bench.plot import plot

        plot(bench.about, rows, arguments.plot)
    return 0


def _card(name: str | None) -> Any:
    """The card of this name. With no name and no OpenCL device, torch's first card, if any."""
    if not name:
        return None if driver.devices() else next(iter(torch_cards()), None)
    cards = torch_cards()
    for card in cards:
        if name in (str(card), card.type):
            return card
    known = ", ".join(map(str, cards)) or "none"
    raise ValueError(f"--device: torch has no card {name}. Its cards: {known}")


def line(row: Mapping[str, Any]) -> str:
    peers = (f"{name} {ms:.2f} ({ms / row['ms']:.2f}x)" for name, ms in row["peers_ms"].items())
    moves = row["gb_per_s"] > 0  # Under autograd, no one count of bytes is the right one.
    text = _COLUMNS.format(
        row["workload"],
        f"{row['ms']:.3f}",
        f"{row['host_ms']:.3f}",
        f"{row['gb_per_s']:.0f}" * moves,
        f"{row['share_of_copy']:.0%}" * moves,
        ", ".join(peers),
    ).rstrip()
    for key, (title, form) in _FURTHER.items():
        if key in row:
            figures = {"clopt": row[key]} | row[f"peers_{key}"]
            text += f"\n  {title}: " + ", ".join(f"{n} {x:{form}}" for n, x in figures.items())
    return text
