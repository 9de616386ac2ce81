"""The statistics that the RJM family returns beside its loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.checks import Tensors
from .._losses import counting
from .._losses.loss import Result
from .._ops.form import Call
from .._vocab_parallel.shard import Shard


class RJMStats(NamedTuple):
    """What ``return_stats=True`` adds: one value for each position, without gradient.

    Attributes:
        nll: Plain ``-log p_target``, without weights or smoothing; 0 where ignored. For
            probability targets, ``-sum(target * log p)``.
        prediction: The class with the largest logit, the lowest one on ties.
    """

    nll: Tensor
    prediction: Tensor


class RJMFullStats(NamedTuple):
    """What ``return_stats="all"`` adds. None of it has a gradient, and none of it is weighted.

    Attributes:
        nll: As in `RJMStats`.
        prediction: As in `RJMStats`.
        entropy: That of the predicted distribution at each position, in nats; 0 where ignored.
            For one with a gradient, see `log_prob_and_entropy`.
        counted: For each position, whether its target is not ``ignore_index``.
        perplexity: 0-d: ``exp`` of the mean ``nll`` of the counted positions; NaN without any.
        accuracy: 0-d: the fraction of the counted positions whose prediction is the target. For
            probability targets, a prediction is right if no class has a larger probability.
    """

    nll: Tensor
    prediction: Tensor
    entropy: Tensor
    counted: Tensor
    perplexity: Tensor
    accuracy: Tensor


WithStats = tuple[Tensor, RJMStats]
WithFullStats = tuple[Tensor, RJMFullStats]


def _predicts_likeliest(target: Tensor, prediction: Tensor, shard: Shard | None) -> Tensor:
    """Return where no class, of those in the last dimension, is likelier than the predicted one."""
    classes = target.shape[-1]
    if classes:
        local = prediction - (0 if shard is None else shard.start)
        chosen = target.gather(-1, local.clamp(0, classes - 1).unsqueeze(-1)).squeeze(-1)
        chosen = chosen.masked_fill((local < 0) | (local >= classes), -torch.inf)
        pair = torch.stack([chosen, target.amax(-1)])
    else:
        pair = target.new_full((2, *prediction.shape), -torch.inf)
    if shard is not None:
        dist.all_reduce(pair, dist.ReduceOp.MAX, shard.group)
    return pair[0] == pair[1]


def with_stats(result: Result, call: Call, tensors: Tensors) -> Any:
    """Return what the caller asked for, from a result in the caller's shape."""
    loss, nll, prediction, entropy = result.loss, result.nll, result.prediction, result.entropy
    extras, target = call.extras, tensors["target"]
    if not extras.stats:
        return loss
    assert nll is not None and prediction is not None
    if not extras.entropy:
        return loss, RJMStats(nll, prediction)

    assert entropy is not None
    if target.is_floating_point():
        counted = torch.ones_like(prediction, dtype=torch.bool)
        class_dim = -1 if "linear_weight" in tensors else 1
        probabilities = target.detach().movedim(min(class_dim, target.dim() - 1), -1)
        right = _predicts_likeliest(probabilities, prediction, call.shard)
    else:
        target = target.long().reshape(prediction.shape)
        counted = counting.counted(target, call.options["ignore_index"])
        right = (prediction == target) & counted
    count = counted.count_nonzero()
    perplexity, accuracy = (nll.sum() / count).exp(), right.count_nonzero().to(nll.dtype) / count
    return loss, RJMFullStats(nll, prediction, entropy, counted, perplexity, accuracy)
