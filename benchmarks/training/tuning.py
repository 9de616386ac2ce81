"""Chooses a hyperparameter on validation data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .files import note
from .results import Recorder, Run

# Trials have a seed of their own, so that no reported run was picked for its luck.
SEED = 0
_OUTCOME = ("test_accuracy", "test_macro_f1", "scores", "last_scores", "curves", "verdict", "key")


def choose(
    recorder: Recorder, ladder: Sequence[float], start: float, train: Callable[[float], Run]
) -> float:
    """Climb the ladder until both neighbours of the best rung are worse, by validation accuracy.

    The trials go into the results, without their test scores and curves.
    """
    accuracies: dict[int, float] = {}
    best = ladder.index(start)
    while untried := [
        rung
        for rung in (best, best - 1, best + 1)
        if 0 <= rung < len(ladder) and rung not in accuracies
    ]:
        for rung in untried:
            run = train(ladder[rung])
            accuracies[rung] = run["scores"]["validation"]["accuracy"]
            settings = {name: run[name] for name in run if name not in _OUTCOME}
            recorder.add({**settings, "validation_accuracy": accuracies[rung]}, "trials")
        best = max(accuracies, key=accuracies.__getitem__)
    if best in (0, len(ladder) - 1):
        note(f"the best value, {ladder[best]:g}, is the last on its side of the search")
    return ladder[best]
