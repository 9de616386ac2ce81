"""Groups runs, and takes means and intervals over their seeds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from rjm_fast import theory

from .results import Run

Measure = Callable[[Run], Any]  # a number or a curve; None where a run diverged


class Estimate(NamedTuple):
    mean: Any
    margin: Any  # half of Student's 95% interval; NaN from one seed


def grouped(runs: Iterable[Run], *settings: str) -> dict[tuple[Any, ...], list[Run]]:
    groups: dict[tuple[Any, ...], list[Run]] = {}
    for run in runs:
        groups.setdefault(tuple(run.get(name) for name in settings), []).append(run)
    return groups


def where(runs: Iterable[Run], **settings: Any) -> list[Run]:
    return [run for run in runs if all(run.get(name) == settings[name] for name in settings)]


def by_loss(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    return paired(where(runs, loss="ce"), where(runs, loss="rjm"))


def by_penalty(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    return paired(where(runs, penalty=0), [run for run in runs if run["penalty"]])


def paired(first: list[Run], second: list[Run]) -> tuple[list[Run], list[Run]]:
    """Line two sides up by seed. An interruption can leave a seed with one side only."""
    partners = {run["seed"]: run for run in second}
    first = [run for run in first if run["seed"] in partners]
    return first, [partners[run["seed"]] for run in first]


def values(runs: Sequence[Run], measure: Measure) -> Any:
    return np.array([measure(run) for run in runs], dtype=float)


def estimate(samples: Any) -> Estimate:
    count, mean = len(samples), np.mean(samples, axis=0)
    if count < 2:
        return Estimate(mean, mean * math.nan)
    error = np.std(samples, axis=0, ddof=1) / math.sqrt(count)
    return Estimate(mean, stats.t.ppf(0.975, count - 1) * error)


def loss_gap(loss: str) -> Measure:
    """The RJM paper's estimate of the generalization error, on the scale of ``loss``."""

    def measure(run: Run) -> float | None:
        sides = [run["scores"][split][loss] for split in ("train", "validation")]
        return None if None in sides else theory.generalization_error_estimate(*sides)

    return measure


def accuracy_gap(held_out: str) -> Measure:
    return lambda run: run["scores"]["train"]["accuracy"] - run["scores"][held_out]["accuracy"]
