"""Groups runs, and takes means and intervals over their seeds."""

from __future__ import annotations

import base64
import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from rjm_fast import theory

from ..harness.results import Run
from . import losses

Measure = Callable[[Run], Any]  # a number or a curve; None where a run diverged


def grouped(runs: Iterable[Run], *settings: str) -> dict[tuple[Any, ...], list[Run]]:
    groups: dict[tuple[Any, ...], list[Run]] = {}
    for run in runs:
        groups.setdefault(tuple(run.get(name) for name in settings), []).append(run)
    return groups


def where(runs: Iterable[Run], **settings: Any) -> list[Run]:
    return [run for run in runs if all(run.get(name) == settings[name] for name in settings)]


def by_loss(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    return paired(where(runs, loss="ce"), where(runs, loss="rjm"))


def by_power(runs: list[Run]) -> dict[str, list[Run]]:
    """Group RJM's runs by their power or schedule, spelled out."""
    groups = grouped(where(runs, loss="rjm"), *losses.SETTINGS).values()
    return {losses.spelled(group[0]): group for group in groups}


def by_penalty(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    return paired(where(runs, penalty=0), [run for run in runs if run["penalty"]])


def paired(first: list[Run], second: list[Run]) -> tuple[list[Run], list[Run]]:
    """Line two sides up by seed. An interruption can leave a seed with one side only."""
    partners = {run["seed"]: run for run in second}
    first = [run for run in first if run["seed"] in partners]
    return first, [partners[run["seed"]] for run in first]


def values(runs: Sequence[Run], measure: Measure) -> Any:
    return np.array([measure(run) for run in runs], dtype=float)


def interval(samples: Any) -> tuple[float, float]:
    """Student's 95% interval of the mean, which is NaN for one sample."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of samples that are all the same
        return stats.ttest_1samp(samples, 0).confidence_interval()


def gain(pair: tuple[list[Run], list[Run]], measure: Measure) -> tuple[float, float]:
    """Return the mean of the second side less the first, and half of its interval."""
    gains = values(pair[1], measure) - values(pair[0], measure)
    return gains.mean(), interval(gains)[1] - gains.mean()


def pack(hits: Any) -> str:
    """Write down which test samples a run got right."""
    return base64.b64encode(zlib.compress(np.packbits(hits).tobytes(), 9)).decode()


def have_hits(runs: list[Run]) -> bool:
    """Release 0.1.0 did not record them."""
    return all("hits" in run["scores"]["test"] for run in runs)


def _hit_rates(runs: list[Run], samples: int) -> Any:
    packed = [zlib.decompress(base64.b64decode(run["scores"]["test"]["hits"])) for run in runs]
    return np.mean([np.unpackbits(np.frombuffer(each, np.uint8))[:samples] for each in packed], 0)


def sampling_margin(first: list[Run], second: list[Run], samples: int) -> float:
    """Half of the 95% interval that the test set's size puts on a difference in accuracy."""
    # One more win for each side, or a few samples that all agree would look like certainty.
    gains = np.append(_hit_rates(second, samples) - _hit_rates(first, samples), [1, -1])
    return 100 * (interval(gains)[1] - gains.mean()) * len(gains) / samples


def perplexity(run: Run) -> float | None:
    nll = run["scores"]["test"]["nll"] if "scores" in run else run["nll"]
    return None if nll is None or nll > 700 else math.exp(nll)


def tested(measure: str) -> Measure:
    return lambda run: run["scores"]["test"][measure]


def by_frequency(group: str) -> Measure:
    return lambda run: run["scores"]["by_frequency"][group]


def gradient(run: Run) -> str:
    exact = "exact, bfloat16" if run["bfloat16"] else "exact"
    return exact if run["samples"] is None else f"{run['samples']} samples"


def loss_gap(loss: str) -> Measure:
    """The RJM paper's estimate of the generalization error, on the scale of ``loss``."""

    def measure(run: Run) -> float | None:
        sides = [run["scores"][split][loss] for split in ("train", "validation")]
        return None if None in sides else theory.generalization_error_estimate(*sides)

    return measure


def accuracy_gap(held_out: str) -> Measure:
    return lambda run: run["scores"]["train"]["accuracy"] - run["scores"][held_out]["accuracy"]
