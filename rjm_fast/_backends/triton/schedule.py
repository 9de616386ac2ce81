"""Chooses the form of a softmax kernel, and shares the rows and classes out among programs."""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

import torch

from .arguments import Features, Grid, Specialization
from .geometry import Geometry
from .signature import TYPE_NAMES, DeviceLimits, ceil_div
from .tiles import Demand, tile_for
from .tuning import Tuning

_MAX_STEPS = 64  # a longer chain of float32 additions would drift


class KernelForm(enum.Enum):
    HELD = enum.auto()
    STREAMED = enum.auto()
    SPLIT_K = enum.auto()
    BACKWARD = enum.auto()


class Schedule(NamedTuple):
    form: KernelForm
    spec: Specialization
    grid: Grid


def make_schedule(
    geometry: Geometry, features: Features, tuning: Tuning, limits: DeviceLimits
) -> Schedule:
    spec = _specialization(geometry._replace(outer=1), features, tuning, limits)
    tiles = ceil_div(geometry.outer * geometry.inner, spec.rows)
    blocks = 1 if spec.held else ceil_div(geometry.classes, spec.block)
    if features.backward:
        form, splits = KernelForm.BACKWARD, blocks
    elif spec.held:
        form, splits = KernelForm.HELD, 1
    else:
        to_fill = tuning.programs_per_processor * limits.processors // tiles
        # Each split reads the partials of all, which must stay small beside its own classes.
        affordable = math.isqrt(geometry.classes)
        splits = min(max(to_fill, ceil_div(blocks, _MAX_STEPS)), blocks, affordable)
        form = KernelForm.STREAMED if splits == 1 else KernelForm.SPLIT_K
    steps = ceil_div(blocks, splits)
    return Schedule(form, spec, Grid(tiles, ceil_div(blocks, steps), steps))


@functools.lru_cache(maxsize=1024)
def _specialization(
    geometry: Geometry, features: Features, tuning: Tuning, limits: DeviceLimits
) -> Specialization:
    """Return the part of a schedule that is the same for every batch size."""
    logits, probabilities = geometry.logits, geometry.target
    has_shares = probabilities is not None or features.weighted  # one for each class
    doublings = features.soft, has_shares, features.capped, logits.dtype is torch.float64
    demand = Demand(1 << sum(doublings), features.soft, features.backward)
    return Specialization(
        **vars(tile_for(geometry, demand, tuning, limits)),
        **features._asdict(),
        logits_type=TYPE_NAMES[logits.dtype],
        probability_type="" if probabilities is None else TYPE_NAMES[probabilities.dtype],
    )
