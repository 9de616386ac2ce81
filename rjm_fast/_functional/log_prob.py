"""Log-probabilities and the entropy, both with gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .._losses.loss import Extras
from .._ops.form import Call
from .._ops.options import checked
from . import calls
from .docstrings import documented


class LogProbAndEntropy(NamedTuple):
    """Two differentiable results.

    Attributes:
        log_prob: ``log p_target``, shaped like the target, and 0 where that is ignored.
        entropy: That of each position's predicted distribution, in nats. It is 0 where all of the
            position's targets are ignored.
    """

    log_prob: Tensor
    entropy: Tensor


def _has_several(input: object, target: object) -> bool:
    """Whether the target has a last dimension of its own. Wrong types are refused later."""
    return (
        isinstance(input, Tensor) and isinstance(target, Tensor) and 0 < input.dim() == target.dim()
    )


@documented
def log_prob_and_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> LogProbAndEntropy:
    """Compute each target's log-probability and each position's entropy, both differentiable.

    Preference and policy losses, such as DPO and GRPO with an entropy bonus, are built from these
    two. Forward reads the logits once and keeps no copy of them, and backward reads them once
    more. A result that goes unused adds nothing to backward's work.

    Args:
        input: Logits of shape ``(..., C)``: the classes are the last dimension. ``-inf`` masks a
            class, which then adds nothing to the entropy.
        target: Class indices, ``(...)``, or ``(..., K)`` for several a position. Those may repeat.

    Returns:
        The named tuple ``(log_prob, entropy)``. Both are float32, or float64 for float64 logits.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes or devices do not match, or an option is out of range.
        IndexError: A target on a CPU is out of range. On a GPU its position gets NaN.
        RuntimeError: The backend that is named cannot run the call.

    Example:
        >>> logits = torch.zeros(1, 2, 4, requires_grad=True)
        >>> log_prob, entropy = log_prob_and_entropy(logits, torch.tensor([[3, -100]]))
        >>> (-log_prob - 0.01 * entropy).sum().backward()
        >>> log_prob.detach(), entropy.detach()
        (tensor([[-1.3863,  0.0000]]), tensor([[1.3863, 0.0000]]))
    """
    options = checked("none", ignore_index=ignore_index, logit_scale=logit_scale, softcap=softcap)
    call, tensors = Call(options, backend, Extras(entropy=True)), {"input": input, "target": target}
    fused = calls.LOG_PROBS if _has_several(input, target) else calls.LOG_PROB
    result = calls.run(fused, call, tensors, process_group, class_range)
    assert result.loss is not None and result.entropy is not None
    return LogProbAndEntropy(result.loss, result.entropy)


@documented
def linear_log_prob_and_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_offsets: tuple[Tensor, Tensor] | None = None,
    ignore_index: int = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    grad_samples: int | None = None,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> LogProbAndEntropy:
    """Compute `log_prob_and_entropy` from hidden states, a chunk of rows at a time.

    Both results are differentiable, once. One that goes unused adds nothing to backward's work.

    Args:
        input: Hidden states, ``(..., H)``.
        target: Class indices, ``(...)``, or ``(..., K)`` for several a position. Those may repeat.

    Returns:
        The named tuple ``(log_prob, entropy)``. Both are float32, or float64 for float64 inputs.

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
        logit_offsets=logit_offsets,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        max_scratch_bytes=max_scratch_bytes,
        skip_ignored=skip_ignored,
        grad_samples=grad_samples,
        backend=backend,
        process_group=process_group,
        class_range=class_range,
    )
    return LogProbAndEntropy(log_prob, entropy)


def score_targets(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    with_prediction: bool,
    *,
    linear_bias: Tensor | None = None,
    logit_offsets: tuple[Tensor, Tensor] | None = None,
    ignore_index: int = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    grad_samples: int | None = None,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Any]:
    """Also return, for trainers' logs, each row's likeliest class. Ignored rows may have any."""
    options = checked(
        "none",
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        max_scratch_bytes=max_scratch_bytes,
        skip_ignored=skip_ignored,
        grad_samples=grad_samples,
    )
    tensors = calls.layer_tensors(input, linear_weight, linear_bias, logit_offsets)
    tensors["target"] = target
    fused = calls.LINEAR_LOG_PROBS if _has_several(input, target) else calls.LINEAR_LOG_PROB
    assert not (with_prediction and fused is calls.LINEAR_LOG_PROBS)
    call = Call(options, backend, Extras(stats=with_prediction, entropy=True))
    result = calls.run(fused, call, tensors, process_group, class_range)
    assert result.loss is not None and result.entropy is not None
    return result.loss, result.entropy, result.prediction if with_prediction else None
