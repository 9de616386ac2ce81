"""The multi-label loss."""

from __future__ import annotations

from torch import Tensor

from .._base import compat
from .._base.checks import given
from .._losses.binary import beside
from .._ops.form import Call
from .._ops.options import checked
from . import calls
from .docstrings import documented


@documented
def binary_rjm_loss_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Compute the multi-label RJM loss: a drop-in for ``F.binary_cross_entropy_with_logits``.

    For a logit ``z`` with the target ``y``::

        weight * (pos_weight * y * (1 - sqrt(sigmoid(z))) + (1 - y) * (1 - sqrt(sigmoid(-z))))

    The value and its derivatives are finite at every logit, infinite ones too.

    Args:
        input: Logits of any shape.
        target: Probabilities in [0, 1], or integer or boolean labels, shaped like ``input``.
        weight: A factor on each loss. It broadcasts to the shape of ``input``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean divides by the number of logits,
            whatever the weights.
        pos_weight: A factor on the positive term. It broadcasts to the shape of ``input``, so one
            value a class is ``(C)`` for ``(N, C)`` and ``(C, 1, 1)`` for ``(N, C, H, W)``.
        backend: ``"auto"``, ``"cpu"``, ``"triton"`` or ``"torch"``.

    Returns:
        The loss. It is float32, or float64 for float64 logits.

    Raises:
        TypeError: An argument is no tensor, or has the wrong dtype.
        ValueError: A shape, a device or an option is wrong.
        RuntimeError: The backend that is named cannot run the call. ``"cuda"`` never can.

    Example:
        >>> logits, target = torch.tensor([0.0, torch.inf, -torch.inf]), torch.ones(3)
        >>> binary_rjm_loss_with_logits(logits, target, reduction="none")
        tensor([0.2929, 0.0000, 1.0000])
    """
    if size_average is not None or reduce is not None:
        reduction = compat.legacy_reduction(size_average, reduce)
    factors = given(weight=weight, pos_weight=pos_weight)
    if isinstance(input, Tensor):
        # Inside the operator, a CUDA graph would record the move, and replay its first value.
        factors |= {k: beside(x, input.device) for k, x in factors.items() if isinstance(x, Tensor)}
    tensors = {"input": input, "target": target, **factors}
    loss = calls.BINARY(Call(checked(reduction), backend), tensors).loss
    assert loss is not None
    return loss
