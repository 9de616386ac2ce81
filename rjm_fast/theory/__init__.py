"""Constants and bounds from the theory behind the loss. `docs/theory.md` is the manual."""

from ._generalization import generalization_bound, generalization_error_estimate
from ._loss_constants import LossConstants, loss_constants
from ._rademacher import (
    convolutional_rademacher_bound,
    dense_rademacher_bound,
    rademacher_complexity,
)
from ._stability import Stability, adam_stability, adamw_stability, sgd_stability

__all__ = [
    "LossConstants",
    "Stability",
    "adam_stability",
    "adamw_stability",
    "convolutional_rademacher_bound",
    "dense_rademacher_bound",
    "generalization_bound",
    "generalization_error_estimate",
    "loss_constants",
    "rademacher_complexity",
    "sgd_stability",
]
