"""The generalization error: the bound of Lashkari and Gheibi, and their estimate."""

from __future__ import annotations

import math

from torch import Tensor

from .._base.checks import describe
from .._ops.options import non_negative
from ._arguments import check_count, check_fraction, check_loss_constant
from ._stability import Stability


def generalization_bound(stability: Stability, *, maximum: float, delta: float = 0.05) -> float:
    """Return the paper's bound on true loss minus training loss (Theorems 2, 4 and 6).

    It is never clipped, and says nothing where it exceeds `maximum`. For AdamW it is larger than
    the printed Theorem 6 by `stability.beta`, a term that Theorems 2 and 4 have.

    Args:
        stability: From `sgd_stability`, `adam_stability` or `adamw_stability`.
        maximum: The largest value of the loss.
        delta: The bound is claimed with probability at least `1 - delta`.

    Returns:
        The bound, on the scale of the loss.
    """
    if not isinstance(stability, Stability):
        raise TypeError(f"stability must be a Stability, got {describe(stability)}")
    beta = non_negative("stability.beta", stability.beta)
    rho = non_negative("stability.rho", stability.rho)
    samples = check_count("stability.samples", stability.samples)
    steps = check_count("stability.steps", stability.steps)
    maximum = check_loss_constant("maximum", maximum)
    confidence = math.log(2) - math.log(check_fraction("delta", delta))
    return (
        rho * math.sqrt(steps * confidence)
        + beta * (1 + math.sqrt(2 * samples * confidence))
        + maximum * math.sqrt(confidence / (2 * samples))
    )


def generalization_error_estimate(
    train_loss: float | Tensor, validation_loss: float | Tensor
) -> float:
    """Return the paper's estimate, `|train_loss - validation_loss|`.

    It is on the scale of the loss, so the estimates of two different losses do not compare.

    Args:
        train_loss: One model's mean loss on the training set: a number, or a 0-d tensor without
            gradient.
        validation_loss: The same on the validation set.

    Returns:
        The size of the gap.
    """
    return abs(
        non_negative("train_loss", train_loss) - non_negative("validation_loss", validation_loss)
    )
