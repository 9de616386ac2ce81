"""A head's likeliest classes, and distillation from a teacher of which only those were kept."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import given
from .._losses.loss import Extras
from .._ops.form import Call
from .._ops.options import checked
from . import calls
from .distillation import as_constant, divergence_options
from .docstrings import documented


class TopK(NamedTuple):
    """Each position's likeliest classes, the likeliest first. Neither tensor has a gradient.

    Attributes:
        log_probs: ``(..., k)``: their log-probabilities among all classes.
        ids: ``(..., k)``, int64.
    """

    log_probs: Tensor
    ids: Tensor


@documented
def linear_topk(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    logit_offsets: tuple[Tensor, Tensor] | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    max_scratch_bytes: int | None = None,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> TopK:
    """Find the `k` likeliest classes of a linear head, a chunk of rows at a time.

    It serves top-5 accuracy, hit rate and NDCG, and makes a teacher's cache for
    `topk_distillation_loss`. The logits are kept in float32 or wider, whatever the layer's dtype.

    Args:
        input: Hidden states, ``(..., H)``.
        k: From 1 to the number of classes. Classes that tie come in any order.

    Returns:
        The named tuple ``(log_probs, ids)``. The first is float32, or float64 for float64 inputs.

    Example:
        >>> matrix, seen = torch.tensor([[1.0], [3.0], [2.0]]), torch.tensor([[1]])
        >>> hide = seen, torch.full((1, 1), -torch.inf)
        >>> linear_topk(torch.ones(1, 1), matrix, 2, logit_offsets=hide)
        TopK(log_probs=tensor([[-0.3133, -1.3133]]), ids=tensor([[2, 0]]))
    """
    options = checked(
        "none",
        k=k,
        logit_scale=logit_scale,
        softcap=softcap,
        max_scratch_bytes=max_scratch_bytes,
        skip_ignored=False,
        grad_samples=None,
    )
    tensors = calls.layer_tensors(input, linear_weight, linear_bias, logit_offsets)
    call = Call(options, backend, Extras(stats=True))
    with torch.no_grad():
        result = calls.run(calls.LINEAR_TOP_K, call, tensors, process_group, class_range)
    assert result.loss is not None and result.prediction is not None
    return TopK(result.loss, result.prediction)


def _teacher(
    log_probs: Tensor, ids: Tensor, mask: Tensor | None, sample_weight: Tensor | None
) -> dict[str, Tensor]:
    return {
        "teacher_log_probs": as_constant("teacher_log_probs", log_probs),
        "teacher_ids": as_constant("teacher_ids", ids),
        **given(mask=mask, sample_weight=sample_weight),
    }


@documented
def topk_distillation_loss(
    input: Tensor,
    teacher_log_probs: Tensor,
    teacher_ids: Tensor,
    *,
    q: float | Tensor = 0.0,
    jsd_beta: float | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> Tensor:
    """Compute `distillation_loss` over a teacher's `K` classes, and all the rest as one more.

    The teacher's share for the rest is ``max(1 - sum(exp(teacher_log_probs)), 1e-7)``. There is no
    temperature, since that share cannot be tempered afterwards: cache the teacher tempered, and
    give the student a ``logit_scale``.

    Args:
        input: The student's logits, ``(..., C)``. ``-inf`` masks a class.
        q: In [0, 1]: 0 is the forward KL divergence, 0.5 the Jeffries-Matusita distance and 1 the
            reverse KL divergence. It may be a 0-d tensor without gradient.

    Returns:
        The loss: a scalar, or ``(...)`` for ``"none"``. It is float32, or float64 for a float64
        student.

    Raises:
        IndexError: An id on the CPU is out of range. On a GPU its row is NaN instead.
        ValueError: On the CPU, an id repeats in a row, or a row's probabilities add up to more
            than 1.05. On a GPU that row is NaN instead.

    Example:
        >>> log_probs, ids = torch.tensor([[0.5, 0.25]]).log(), torch.tensor([[3, 0]])
        >>> topk_distillation_loss(torch.zeros(1, 4), log_probs, ids)
        tensor(0.1733)
    """
    options = divergence_options(
        q,
        jsd_beta,
        reduction=reduction,
        normalizer=normalizer,
        logit_scale=logit_scale,
        softcap=softcap,
    )
    tensors = {"input": input, **_teacher(teacher_log_probs, teacher_ids, mask, sample_weight)}
    call = Call(options, backend)
    loss = calls.run(calls.TOP_K_DISTILLATION, call, tensors, process_group, class_range).loss
    assert loss is not None
    return loss


@documented
def linear_topk_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_log_probs: Tensor,
    teacher_ids: Tensor,
    *,
    linear_bias: Tensor | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    grad_samples: int | None = None,
    q: float | Tensor = 0.0,
    jsd_beta: float | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> Tensor:
    """Compute `topk_distillation_loss` from the student's hidden states, a chunk of rows at a time.

    The logits are kept in float32 or wider, whatever the layer's dtype.

    Args:
        input: The student's hidden states, ``(..., H)``.
        q: In [0, 1], as in `topk_distillation_loss`.

    Returns:
        The loss: a scalar, or ``(...)`` for ``"none"``. It is float32, or float64 for a float64
        student.

    Example:
        >>> cache = linear_topk(torch.randn(2, 16, 96), torch.randn(1000, 96), 8)
        >>> hidden, matrix = torch.randn(2, 16, 64), torch.randn(1000, 64, requires_grad=True)
        >>> linear_topk_distillation_loss(hidden, matrix, *cache).backward()
    """
    options = divergence_options(
        q,
        jsd_beta,
        reduction=reduction,
        normalizer=normalizer,
        logit_scale=logit_scale,
        softcap=softcap,
        max_scratch_bytes=max_scratch_bytes,
        skip_ignored=skip_ignored,
        grad_samples=grad_samples,
    )
    tensors = calls.layer_tensors(input, linear_weight, linear_bias)
    tensors |= _teacher(teacher_log_probs, teacher_ids, mask, sample_weight)
    call = Call(options, backend)
    loss = calls.run(
        calls.LINEAR_TOP_K_DISTILLATION, call, tensors, process_group, class_range
    ).loss
    assert loss is not None
    return loss
