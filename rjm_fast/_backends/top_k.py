"""Finds each row's likeliest classes, and has the split kernel score them."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.layout import widest_dtype
from .._losses.loss import Result
from .._losses.problem import Problem
from .._losses.top_k import TopK
from . import split
from .interface import Backend, Launch

_FEWEST_IN_GROUP = 8  # with smaller groups, one torch.topk over all classes is as fast


def run(backend: Backend, launch: Launch[TopK]) -> None:
    problem, result = launch.problem, launch.result
    loss, logits = problem.loss, problem.logits
    ids = largest(logits, min(loss.k, logits.shape[1]))
    ids = _best_of_shards(backend, logits.gather(1, ids), ids + loss.class_start, loss.k)
    assert result.prediction is not None
    result.prediction.copy_(ids)
    scoring = Problem(loss.at(ids), logits, problem.weighting)
    split.run(backend, Launch(scoring, Result(result.loss), owns_logits=launch.owns_logits))


def largest(logits: Tensor, k: int) -> Tensor:
    """Return the classes of each row's `k` largest logits, the largest first.

    Those lie in the `k` groups of classes with the largest maxima, which one fast pass finds.
    """
    rows, classes = logits.shape
    size = math.isqrt(classes // max(k, 1))
    if size < _FEWEST_IN_GROUP:
        return logits.topk(k, 1).indices
    groups = classes // size  # group g has the classes g, g + groups, g + 2 * groups, ...
    maxima = logits[:, : size * groups].unflatten(1, (size, groups)).amax(1)
    members = torch.arange(0, size * groups, groups, device=logits.device)
    of_best = (members.unsqueeze(1) + maxima.topk(k, 1, sorted=False).indices.unsqueeze(1)).flatten(
        1
    )
    left_over = torch.arange(size * groups, classes, device=logits.device).expand(rows, -1)
    candidates = torch.cat([of_best, left_over], 1)
    return candidates.gather(1, logits.gather(1, candidates).topk(k, 1).indices)


def _best_of_shards(backend: Backend, values: Tensor, ids: Tensor, k: int) -> Tensor:
    """A shard with fewer than `k` classes pads its list, with what ranks below a masked class."""
    wide, padding = widest_dtype(values.device), (0, k - ids.shape[1])
    values = F.pad(values.to(wide).clamp_min(torch.finfo(wide).min), padding, value=-torch.inf)
    values, ids = (
        backend.of_all_shards(each).transpose(0, 1).flatten(1)
        for each in (values, F.pad(ids, padding))
    )
    return ids.gather(1, values.topk(k, 1).indices)
