"""What the public functions return."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ._autograd import Outputs


class RJMStats(NamedTuple):
    """What ``return_stats=True`` adds: one value for each position, without gradient.

    Attributes:
        nll: Plain ``-log p_target``, without weights or smoothing; 0 where ignored. For
            probability targets, ``-sum(target * log p)``.
        prediction: The class with the largest logit, the lowest one on ties.
    """

    nll: Tensor
    prediction: Tensor


def present(outputs: Outputs, positions: tuple[int, ...], reduced: bool, return_stats: bool) -> Any:
    """Give per-row outputs the caller's shape."""
    loss, nll, prediction = outputs
    if not reduced and loss.shape != positions:
        loss = loss.reshape(positions)
    if not return_stats:
        return loss
    assert nll is not None and prediction is not None
    return loss, RJMStats(nll.reshape(positions), prediction.reshape(positions))
