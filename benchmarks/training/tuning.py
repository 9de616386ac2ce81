"""Chooses a hyperparameter on validation data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

from ..harness.cache import Recorder
from ..harness.results import Run
from .files import note

# Trials have a seed of their own, so that no reported run was picked for its luck.
SEED = 0
_OUTCOME = ("test_accuracy", "test_macro_f1", "scores", "last_scores", "curves", "verdict", "key")


def choose(
    recorder: Recorder,
    ladder: Sequence[float],
    start: float,
    train: Callable[[float], Run],
    measure: Literal["accuracy", "nll"] = "accuracy",
) -> float:
    """Climb the ladder until both neighbours of the best rung are worse on validation data.

    The trials go into the results, without their test scores and curves.
    """
    ladder = sorted(set(ladder))
    if len(ladder) == 1:
        return ladder[0]
    merits: dict[int, float] = {}
    best = min(range(len(ladder)), key=lambda rung: abs(ladder[rung] - start))
    while untried := [
        rung
        for rung in (best, best - 1, best + 1)
        if 0 <= rung < len(ladder) and rung not in merits
    ]:
        for rung in untried:
            run = train(ladder[rung])
            scores = run["scores"]["validation"]
            diverged, sign = scores[measure] is None, -1 if measure == "nll" else 1
            merits[rung] = -math.inf if diverged else sign * scores[measure]
            settings = {name: run[name] for name in run if name not in _OUTCOME}
            figures = {f"validation_{name}": scores[name] for name in ("accuracy", measure)}
            recorder.add(settings | figures, "trials")
        best = max(merits, key=merits.__getitem__)
    if best in (0, len(ladder) - 1):
        note(f"the best value, {ladder[best]:g}, is the last on its side of the search")
    return ladder[best]


def add_at_best_rate(
    recorder: Recorder, job: Run, rates: Sequence[float], start: float, train: Callable[[Run], Run]
) -> None:
    """Record a language model's run, at the rate of lowest validation perplexity."""

    def obtain(rate: float, seed: int = SEED) -> Run:
        settings = {**job, "seed": seed, "rate": rate}
        return recorder.obtain(settings, lambda: train(settings))

    recorder.add(obtain(choose(recorder, rates, start, obtain, "nll"), job["seed"]))
