"""Draws an experiment's results: means over the seeds, with their 95% intervals."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
import seaborn
from matplotlib.figure import Figure

from ..harness.results import Results, Run
from . import losses, papers, summary
from .summary import Measure

Axis = tuple[str, Measure]  # its label, and each run's number or curve

_ACCURACY: Axis = ("Test accuracy, %", itemgetter("test_accuracy"))
_EPOCH: Axis = ("Epoch", lambda run: run["curves"]["epoch"])
_SAMPLES: Axis = ("Training samples", itemgetter("samples"))


def _grid(rows: int, columns: int, width: float = 4.5) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * columns, 0.8 * width * rows), layout="constrained")
    with seaborn.axes_style("whitegrid"):
        return figure, figure.subplots(rows, columns, squeeze=False)


def _loss(run: Run) -> str:
    return papers.spelled(run["loss"]) + " + penalty" * bool(run.get("penalty"))


def _draw(
    axes: Any, runs: list[Run], x: Axis, y: Axis, title: str, line: Measure = _loss, **style: Any
) -> None:
    points = pd.concat(
        pd.DataFrame({x[0]: x[1](run), y[0]: np.array(y[1](run), float, ndmin=1), "": line(run)})
        for run in runs
    ).reset_index(drop=True)
    plot = seaborn.pointplot if "order" in style else seaborn.lineplot
    plot(points, x=x[0], y=y[0], hue=points[""], errorbar=summary.interval, ax=axes, **style)
    axes.set_title(title, loc="left", fontsize=10)


def _curve(split: str, measure: str) -> Measure:
    return lambda run: np.array(run["curves"][split][measure], dtype=float)


def _gap(run: Run, measure: str | None = None) -> Any:
    train, held_out = (_curve(split, measure or run["loss"]) for split in ("train", "validation"))
    return abs(train(run) - held_out(run))


def _generalization(runs: list[Run], setting: str) -> dict[str, Figure]:
    """The RJM paper's three panels for each model, and a fourth on a common scale."""
    groups = summary.grouped([run for run in papers.fair_sample(runs) if "curves" in run], setting)
    if not groups:  # the graph experiment's first files have no curves
        return {}
    figure, panels = _grid(len(groups), 4, 3.4)
    for (key, group), row in zip(groups.items(), panels, strict=True):
        runs, title = summary.where(group, logits=group[0].get("logits")), papers.spelled(*key)
        _draw(row[0], runs, _EPOCH, ("Gap, each in its own loss", _gap), title)
        for axes, ((loss,), side) in zip(
            row[1:3], summary.grouped(runs, "loss").items(), strict=False
        ):
            both = [{**run, "split": split} for run in side for split in ("train", "validation")]
            y = papers.spelled(loss), lambda run: run["curves"][run["split"]][run["loss"]]
            _draw(axes, both, _EPOCH, y, f"Trained with {y[0]}", itemgetter("split"))
        y = "Gap in accuracy, points", partial(_gap, measure="accuracy")
        _draw(row[3], runs, _EPOCH, y, "On a common scale")
    return {"curves": figure}


def _figure_one(runs: list[Run]) -> Figure:
    figure, [[left, right]] = _grid(1, 2, 5.5)
    if largest := summary.where(runs, watched=True):
        title = f"{largest[0]['samples']:,} samples: test, and training in thin lines"
        test, train = (("Accuracy, %", _curve(split, "accuracy")) for split in ("test", "train"))
        _draw(left, largest, _EPOCH, train, title, lw=0.6, legend=False)
        _draw(left, largest, _EPOCH, test, title)
        left.set_ylim(min(map(_ACCURACY[1], largest)) - 2, 100.2)  # the first epochs are far lower
    _draw(right, runs, _SAMPLES, _ACCURACY, "After the last epoch", marker="o")
    return figure


def _mnist(runs: list[Run]) -> dict[str, Figure]:
    measures: list[Axis] = [
        ("Training less test accuracy, points", summary.accuracy_gap("test")),
        ("Complexity of the features", lambda run: run.get("complexity")),
        ("Bound on the complexity", lambda run: run.get("bound")),
    ]
    groups = summary.grouped(runs, "network")
    figure, panels = _grid(len(groups), len(measures), 3.8)
    for ((network,), group), row in zip(groups.items(), panels, strict=True):
        for axes, y in zip(row, measures, strict=True):
            _draw(axes, group, _SAMPLES, y, f"Network: {network}", marker="o")
            axes.set_visible(any(map(y[1], group)))  # the theorems do not cover every network
    paper = {"accuracy": _figure_one(groups["paper",])} if ("paper",) in groups else {}
    return {**paper, "complexity": figure}


def _against_q(axes: Any, runs: list[Run], y: Axis, title: str) -> None:
    """A colour for each amount of noise. Schedules come after the fixed powers."""
    x: Axis = ("q", lambda run: "CE" if run["loss"] == "ce" else losses.spelled(run))
    ranked = sorted(runs, key=lambda run: (run["loss"], "q_start" in run, losses.q_at(run)))
    style = {"order": [*dict.fromkeys(map(x[1], ranked))], "linestyle": "none", "markersize": 4}
    style |= {"err_kws": {"linewidth": 1.2}, "capsize": 0.1}
    _draw(axes, runs, x, y, title, lambda run: f"{papers.noise_level(run['noise'])} noise", **style)


def _noise(runs: list[Run]) -> dict[str, Figure]:
    groups = summary.grouped(runs, "stop")
    figure, [panels] = _grid(1, len(groups))
    for axes, ((stop,), group) in zip(panels, groups.items(), strict=True):
        axes.sharey(panels[0])
        if any("q" in run or isinstance(run["noise"], str) for run in runs):
            _against_q(axes, group, _ACCURACY, f"The {stop} epoch")
        else:
            x = "Wrong labels, %", itemgetter("noise")
            _draw(axes, group, x, _ACCURACY, f"The {stop} epoch", marker="o")
    return {"accuracy": figure}


def _sweep(runs: list[Run]) -> dict[str, Figure]:
    figure, [[left, right]] = _grid(1, 2)
    title = "Lower is better; cut at 10 times the best"  # a run gone astray would flatten the rest
    _against_q(left, runs, ("Test perplexity", summary.perplexity), title)
    best = min(filter(None, map(summary.perplexity, runs)), default=1.0)
    left.set(yscale="log", ylim=(best / 1.5, best * 10))
    left.set_yticks(ticks := round(best) * 2 ** np.arange(4), [f"{x:,g}" for x in ticks])
    left.minorticks_off()
    _against_q(right, runs, ("Test accuracy, %", summary.tested("accuracy")), "Higher is better")
    return {"quality": figure}


def _sft(runs: list[Run]) -> dict[str, Figure]:
    groups = summary.grouped(runs, "setup")
    figure, [panels] = _grid(1, len(groups), 3)
    x: Axis = ("Step", lambda run: range(1, len(run["losses"]) + 1))
    for axes, ((setup,), (stock, patched)) in zip(panels, groups.items(), strict=True):
        y, side = ("Training loss", itemgetter("losses")), itemgetter("side")
        _draw(axes, [stock], x, y, setup, side)
        _draw(axes, [patched], x, y, setup, side, palette=["C1"], marker="o", ls="none")
    return {"": figure}


def _sampled_scratch(runs: list[Run]) -> dict[str, Figure]:
    groups = summary.grouped(runs, "tied")
    figure, [panels] = _grid(1, len(groups))
    y: Axis = ("Validation perplexity", lambda run: np.exp(np.array(run["curves"]["nll"], float)))
    for axes, ((tied,), group) in zip(panels, groups.items(), strict=True):
        timed = []  # the seeds' checkpoints, each at their mean time
        for side in summary.grouped(group, "samples").values():
            seconds = summary.values(side, lambda run: run["curves"]["seconds"]).mean(0)
            timed += [{**run, "seconds": seconds} for run in side]
        x, title = ("Seconds of training", itemgetter("seconds")), "Tied" if tied else "Untied"
        _draw(axes, timed, x, y, f"{title} embeddings", summary.gradient, marker="o")
    return {"perplexity": figure}


_FOR_ANY_POWER = {
    "sampled_scratch": _sampled_scratch,
    "noise": _noise,
    "sweep": _sweep,
    "sft": _sft,
}
_FOR_PLAIN_RJM: dict[str, Callable[[list[Run]], dict[str, Figure]]] = {  # the papers' figures
    "graph": partial(_generalization, setting="model"),
    "image": partial(_generalization, setting="optimizer"),
    "mnist": _mnist,
}


def figures(results: Results) -> dict[str, Figure]:
    experiment, plain = results["experiment"], summary.where(results["runs"], q=None)
    if experiment in _FOR_PLAIN_RJM and summary.where(plain, loss="rjm"):
        return _FOR_PLAIN_RJM[experiment](plain)
    return _FOR_ANY_POWER[experiment](results["runs"]) if experiment in _FOR_ANY_POWER else {}
