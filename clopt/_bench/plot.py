"""A chart of a benchmark's rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure


def plot(about: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], path: str) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.48 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        bars = [("clopt", row["ms"], "#1f6fb2")]
        if peers := row["peers_ms"]:
            fastest = min(peers, key=peers.get)
            bars.append((fastest, peers[fastest], "#b8b8b8"))
        for shift, (name, ms, colour) in zip((-0.2, 0.2), bars, strict=False):
            drawn = axes.barh(place + shift, ms, 0.38, color=colour)
            axes.bar_label(drawn, [f"{name} {ms:.2f}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["workload"] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.22, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("milliseconds for a call, beside the fastest peer (less is better)")
    axes.set_title(about["device"])
    with rc_context({"svg.fonttype": "none"}):  # Text stays text, and the file small.
        figure.savefig(path)
