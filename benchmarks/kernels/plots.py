"""Draws our speed over the fastest peer, for each case."""

from __future__ import annotations

from matplotlib.figure import Figure

from ..harness.results import Results
from ..harness.turns import is_disturbed
from . import tables
from .cases import SAMPLED


def figures(results: Results) -> dict[str, Figure]:
    groups = tables.grouped(results)
    left_out = [tables.SWEEP, "summed"]
    if groups["warm"]:
        left_out.append("logits")  # the same cases, with page faults
    rows = [
        row
        for name in groups
        if name not in left_out
        for row in groups[name]
        if row.peers and (row.run is row.first or row.option == SAMPLED)
    ]
    if not rows:
        return {}
    figure = Figure(figsize=(10, 1.2 + 0.25 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    colours = ["#e09f3e" if row.option == SAMPLED else "#2a6f97" for row in rows]
    speeds = [0 if any(map(is_disturbed, row.deciding)) else row.speed_up for row in rows]
    bars = axes.barh(places, speeds, color=colours)
    axes.bar_label(bars, [f"{x:.1f}x" if x else "disturbed" for x in speeds], padding=3, fontsize=8)
    axes.axvline(1, color="0.4", linewidth=0.8, linestyle="--")
    axes.set_yticks(places, [row.label for row in rows], fontsize=9)
    axes.set(xlabel=f"Speed over the fastest peer, on {results['machine']['device']}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return {"": figure}
