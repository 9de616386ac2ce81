"""The coherence penalty of Sokolić et al. on a batch of features."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base import checks
from .._base.layout import real_dtype
from .._ops.options import moved_to, non_negative, read_if_free


def check_strength(strength: Any, reduction: Any) -> Any:
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', got {reduction!r}")
    strength = read_if_free("strength", strength)
    return strength if isinstance(strength, Tensor) else non_negative("strength", strength)


def coherence_penalty(
    features: Tensor, strength: float | Tensor = 1.0, *, reduction: str = "sum"
) -> Tensor:
    """Compute ``strength * sum(f_i . f_j for i != j)`` over a batch, to be added to a loss.

    Time and memory are linear in the size of ``features``. The penalty is meant for features after
    a ReLU: signed ones can make it as negative as they like.

    Args:
        features: Shape ``(N, ...)``. Each sample is flattened to one vector ``f_i``.
        strength: At least 0; a number, or a 0-d tensor without gradient.
        reduction: ``"sum"``, or ``"mean"``, which divides by the ``N * (N - 1)`` ordered pairs and
            so does not grow with the batch.

    Returns:
        A scalar: float32, or float64 for float64 features. It is 0 for fewer than two samples.

    Example:
        >>> coherence_penalty(torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 2.0]]))
        tensor(6.)
    """
    strength = check_strength(strength, reduction)
    checks.check_tensor("features", features)
    checks.check_float("features", features)
    if features.dim() == 0:
        raise ValueError("features must have shape (N, ...), got a 0-d tensor")
    wide = features.to(real_dtype(features.dtype))
    # Each sample meets the sum of those before it. |sum f|^2 - sum |f|^2 would add the squares and
    # take them away again, which leaves only rounding error once the features are near orthogonal.
    total = 2 * (wide[1:] * wide[:-1].cumsum(0)).sum()
    if reduction == "mean":
        samples = features.shape[0]
        total = total / max(samples * (samples - 1), 1)
    if isinstance(strength, Tensor):
        strength = moved_to(strength.to(wide.dtype), wide.device)
    return total * strength
