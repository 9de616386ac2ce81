"""Log-probabilities and entropy from a linear head."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._backends.interface import Extras
from .._core import compat
from .._log_prob import LogProbAndEntropy, log_prob_options
from . import call


def linear_log_prob_and_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    backend: str = "auto",
) -> LogProbAndEntropy:
    """Compute `log_prob_and_entropy` from hidden states, a chunk of rows at a time.

    Both results are differentiable, once. One that goes unused adds nothing to backward's work.

    Args:
        input: Hidden states, ``(..., H)``.
        linear_weight: ``(C, H)``.
        target: Class indices, ``(...)``.
        linear_bias: ``(C)``.
        ignore_index: Positions with this target give zeros and get no gradient, whatever they
            hold.
        logit_scale: A positive factor on the logits, such as ``1 / temperature``.
        softcap: If given, each scaled logit ``x`` becomes ``softcap * tanh(x / softcap)``.
        max_scratch_bytes: The memory for a chunk of rows, as in `linear_rjm_loss`.
        skip_ignored: Whether to leave ignored rows out of the products, as in `linear_rjm_loss`.
        backend: ``"auto"``, ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"torch"``.

    Returns:
        The named tuple ``(log_prob, entropy)``, each shaped like ``target``. They are float32, or
        float64 for float64 inputs.

    Raises:
        TypeError: An argument has the wrong type, or the layer's dtypes differ outside autocast.
        ValueError: A shape, a device or an option is wrong.
        IndexError: A target on the CPU is out of range. On a GPU its position gets NaN.

    Example:
        >>> hidden, matrix = torch.ones(1, 2, 8, requires_grad=True), torch.zeros(4, 8)
        >>> target = torch.tensor([[3, -100]])
        >>> log_prob, entropy = linear_log_prob_and_entropy(hidden, matrix, target)
        >>> (-log_prob - 0.01 * entropy).sum().backward()
        >>> log_prob.detach(), entropy.detach()
        (tensor([[-1.3863,  0.0000]]), tensor([[1.3863, 0.0000]]))
    """
    log_prob, entropy, _ = score_targets(
        input,
        linear_weight,
        target,
        False,
        linear_bias=linear_bias,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        max_scratch_bytes=max_scratch_bytes,
        skip_ignored=skip_ignored,
        backend=backend,
    )
    return LogProbAndEntropy(log_prob, entropy)


def score_targets(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    with_prediction: bool,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Any]:
    """Also return, for trainers' logs, each row's likeliest class. Ignored rows may have any."""
    options = log_prob_options(ignore_index, logit_scale, softcap)
    tensors = {"input": compat.wait_for_collective(input), "linear_weight": linear_weight}
    if linear_bias is not None:
        tensors["linear_bias"] = linear_bias
    tensors["target"] = target
    extras = Extras(stats=with_prediction, entropy=True)
    outputs = call.apply(tensors, options, extras, max_scratch_bytes, skip_ignored, backend)
    log_prob, _, prediction, entropy = outputs
    assert entropy is not None
    return log_prob, entropy, prediction
