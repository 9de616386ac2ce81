"""Hunts for corners: random shapes, strides, dtypes and options, beside eager torch."""

from __future__ import annotations

import dataclasses
import math
import random
import time
from collections.abc import Callable

from ..harness.results import Run
from ..harness.turns import Schedule
from . import cases as c
from .tables import NAMED, rows_of

_MOST_LOGITS, _MOST_MULTIPLICATIONS = 2**23, 2**29
_GLANCE = Schedule(rounds=2, budget=0.1, span=0.002, apart=False, weighed=False)
_CLOSE_LOOK = _GLANCE._replace(rounds=7, budget=0.4, span=0.01)

# At most one option is drawn from each tuple.
_STRIDES = (c.EVERY_OTHER, c.PADDED, c.TRANSPOSED, c.CHANNELS_LAST)
_USES = (c.NO_GRAD, c.QUARTER)
_OF_ROWS: list[tuple[str, ...]] = [(c.SMOOTHING,), (c.WEIGHT,), (c.SOFTCAP,), _USES]
_OF_ROWS += [(c.PROBABILITIES, c.HALF_IGNORED), (c.SAMPLE_WEIGHT, c.NORMALIZER, c.UNREDUCED)]
_OPTIONS: dict[str, list[tuple[str, ...]]] = {
    c.LOSS: [_STRIDES, *_OF_ROWS],
    c.HEAD: _OF_ROWS,
    c.BINARY: [_STRIDES[:3], (c.WEIGHT,), (c.UNREDUCED,), _USES],
    c.DISTILLATION: [_STRIDES[:3], (c.JM, c.JSD), _USES],
}


def draw(dice: random.Random) -> c.Case:
    def size(least: int, most: float) -> int:
        return int(least * (max(most, least) / least) ** dice.random())

    (job,) = dice.choices(list(_OPTIONS), (7, 1, 1, 1))
    features = (size(8, 1024),) if job == c.HEAD else ()
    logits = size(64, min(_MOST_LOGITS, _MOST_MULTIPLICATIONS // math.prod(features)))
    classes = size(2, logits)
    plane = (size(2, logits / classes),) if job == c.LOSS and dice.random() < 0.3 else ()
    shape = (max(logits // classes // math.prod(plane), 1), classes, *plane)
    options = [dice.choice(x) for x in _OPTIONS[job] if dice.random() < 0.15 * len(x)]
    # Most processors emulate 16-bit products, which would be all that a head's time showed.
    dtypes = ["float32"] * 3 + ["float64"] + ([] if features else ["bfloat16", "float16"])
    return c.Case(job, shape, (c.OURS, c.EAGER), tuple(options), dice.choice(dtypes), features)


def sweep(
    measure: Callable[[c.Case], list[Run]], seed: int, seconds: float, only: str = ""
) -> list[Run]:
    """Glance at cases for most of the time, and then measure the worst again.

    The worst of hundreds of glances is mostly noise, so only those measured again are named.
    """
    dice, start = random.Random(seed), time.monotonic()
    found: dict[c.Case, list[Run]] = {}
    while time.monotonic() < start + 0.7 * seconds:
        if only in (case := draw(dice)).label:
            found[case] = measure(dataclasses.replace(case, schedule=_GLANCE))
    speeds = {x: row.speed_up for x in found for row in rows_of(found[x]) if row.speed_up}
    for count, case in enumerate(sorted(speeds, key=speeds.__getitem__)):
        if count >= NAMED and time.monotonic() > start + seconds:
            break
        again = measure(dataclasses.replace(case, schedule=_CLOSE_LOOK))
        found[case] = [run | {"confirmed": True} for run in again]
    return [run for runs in found.values() for run in runs]
