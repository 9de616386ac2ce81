"""The Lipschitz constants and maxima of cross entropy and RJM."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from .._ops.options import check_number

_STEEPEST_RJM_PROBABILITY = 1 / 3  # where sqrt(p) * (1 - p) peaks


class LossConstants(NamedTuple):
    """Two constants of one sample's loss. Either may be `inf`.

    Attributes:
        lipschitz: The Lipschitz constant, in the Euclidean norm.
        maximum: The largest value.
    """

    lipschitz: float
    maximum: float


def loss_constants(
    loss: Literal["rjm", "cross_entropy"],
    *,
    with_respect_to: Literal["logits", "probabilities"],
    p_min: float = 0.0,
) -> LossConstants:
    """Return the constants of one sample's loss, for a class target and any number of classes.

    Args:
        loss: `"rjm"` is `1 - sqrt(p)`, and `"cross_entropy"` is `-log(p)`.
        with_respect_to: The argument in which the loss is Lipschitz.
        p_min: A floor, in [0, 1), that the target's probability `p` is assumed to stay above.

    Returns:
        The Lipschitz constant and the maximum.
    """
    if loss not in ("rjm", "cross_entropy"):
        raise ValueError(f"loss must be 'rjm' or 'cross_entropy', got {loss!r}")
    if with_respect_to not in ("logits", "probabilities"):
        raise ValueError(
            f"with_respect_to must be 'logits' or 'probabilities', got {with_respect_to!r}"
        )
    p_min = check_number("p_min", p_min)
    if not 0 <= p_min < 1:
        raise ValueError(f"p_min must be in [0, 1), got {p_min}")

    steepest = _steepest_in_logits if with_respect_to == "logits" else _steepest_in_probabilities
    return LossConstants(steepest(loss, p_min), _maximum(loss, p_min))


def _maximum(loss: str, p_min: float) -> float:
    if loss == "rjm":
        return 1 - math.sqrt(p_min)
    return -math.log(p_min) if p_min else math.inf


def _steepest_in_probabilities(loss: str, p_min: float) -> float:
    if p_min == 0:
        return math.inf
    return 1 / (2 * math.sqrt(p_min)) if loss == "rjm" else 1 / p_min


def _steepest_in_logits(loss: str, p_min: float) -> float:
    # Cross entropy's gradient, softmax - one_hot, is longest when one rival holds all of 1 - p.
    if loss == "cross_entropy":
        return math.sqrt(2) * (1 - p_min)
    p = max(p_min, _STEEPEST_RJM_PROBABILITY)
    return math.sqrt(2) * (1 - p) * math.sqrt(p) / 2
