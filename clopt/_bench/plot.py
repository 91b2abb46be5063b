"""A chart of a benchmark's rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def plot(about: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], path: str) -> None:
    """A bar for each contender's time, and beside it, where that was measured, for its memory."""
    panels = {"ms": "time, ms (less is better)"}
    if any("peak_mib" in row for row in rows):
        panels["peak_mib"] = "peak memory, MiB"
    lines = sum(2.5 + len(row["peers_ms"]) for row in rows)
    figure = Figure(figsize=(8, 0.7 + 0.19 * lines), layout="constrained")
    grid = figure.subplots(len(rows), len(panels), sharex="col", sharey="row", squeeze=False)
    for row, its_axes in zip(rows, grid, strict=True):
        its_axes[0].set_title(row["workload"], loc="left", fontsize=10)
        for key, axes in zip(panels, its_axes, strict=True):
            if key in row:
                _draw(axes, {"clopt": row[key]} | row[f"peers_{key}"])
        its_axes[0].invert_yaxis()
    for label, axes in zip(panels.values(), grid[-1], strict=True):
        axes.set_xlabel(label)
    figure.suptitle(about["device"], fontsize=10)
    with rc_context({"svg.fonttype": "none"}):  # Text stays text, and the file small.
        figure.savefig(path)


def _draw(axes: Axes, figures: Mapping[str, float]) -> None:
    colours = ["#1f6fb2" if name == "clopt" else "#b8b8b8" for name in figures]
    bars = axes.barh(list(figures), list(figures.values()), color=colours)
    labels = [f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in figures.values()]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.margins(x=0.15)
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["top", "right"]].set_visible(False)
