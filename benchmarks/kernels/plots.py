"""Draws the headline: our speed over eager torch, and over the fastest peer."""

from __future__ import annotations

from matplotlib.figure import Figure

from ..harness.results import Results
from . import tables
from .cases import EAGER


def figures(results: Results) -> dict[str, Figure]:
    rows = tables.headline(tables.grouped(results))
    if not rows:
        return {}
    figure = Figure(figsize=(9, 1.2 + 0.4 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    for shift, colour, label, speeds in (
        (-0.2, "#89c2d9", "over eager torch", [row.speed_over(EAGER) for row in rows]),
        (0.2, "#2a6f97", "over the fastest peer", [row.speed_up for row in rows]),
    ):
        bars = axes.barh([x + shift for x in places], speeds, 0.4, color=colour, label=label)
        axes.bar_label(bars, fmt="{:.1f}x", padding=3, fontsize=8)
    axes.axvline(1, color="0.4", linewidth=0.8, linestyle="--")
    axes.set_yticks(places, [row.label for row in rows], fontsize=9)
    axes.set(xlabel=f"Speed of forward and backward, on {results['machine']['device']}")
    axes.invert_yaxis()
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return {"": figure}
