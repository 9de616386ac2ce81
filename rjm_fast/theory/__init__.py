"""Constants and bounds from the theory behind the loss. `docs/theory.md` is the manual."""

from ._rademacher import (
    convolutional_rademacher_bound,
    dense_rademacher_bound,
    rademacher_complexity,
)

__all__ = [
    "convolutional_rademacher_bound",
    "dense_rademacher_bound",
    "rademacher_complexity",
]
