"""A backend over every rank's shard of the classes, built on one that sees this rank's.

Ranks exchange a few numbers for each row, and never logits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import row_math
from .._backends.interface import Backend, Launch, Stage, Work
from .._backends.row_math import RowSums
from .._losses.loss import Result
from .._losses.problem import Problem
from .._losses.rjm import Rjm


def gather(values: Tensor, group: Any) -> Tensor:
    """Stack every rank's values along a new first dimension."""
    stacked = values.new_empty((dist.get_world_size(group), *values.shape))
    if values.numel():
        dist.all_gather(list(stacked.unbind()), values.contiguous(), group=group)
    return stacked


class ShardedBackend(Backend):
    """Serves one batch, or chunks of it, about which the ranks have agreed.

    `nan_if_wrong` is 0, or NaN if their targets differ and that could not be raised.
    """

    def __init__(self, local: Backend, group: Any, nan_if_wrong: Tensor) -> None:
        self.local, self.group, self.nan_if_wrong = local, group, nan_if_wrong
        self.name, self.kernels = local.name, {"softmax": self._run_softmax}

    def describe(self) -> str:
        return f"{self.local.describe()}, on each of {dist.get_world_size(self.group)} ranks"

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.local.empty(shape, dtype, device)

    def empty_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.local.empty_like(tensor, dtype)

    def of_all_shards(self, values: Tensor) -> Tensor:
        return gather(values, self.group)

    def run(self, work: Work) -> None:
        self.kernels[work.kernel](work)  # also for no logits, since the other ranks may have some

    def _run_softmax(self, launch: Launch[Rjm]) -> None:
        problem, result = launch.problem, launch.result
        if launch.stage is not Stage.BACKWARD:
            self._forward(launch)
        if launch.grad is not None:  # which needs no other rank
            saved = Result(state=result.state, prediction=result.prediction)
            self.local.run(Launch(problem, saved, launch.grad))

    def _forward(self, launch: Launch[Rjm]) -> None:
        problem, result = launch.problem, launch.result
        table = gather(self._local_table(problem, result.entropy is not None), self.group)
        *planes, peaks, predictions = table.unbind(1)
        # The first rank with the largest logit, or with a NaN, has the lowest such class.
        best = peaks.argmax(0, keepdim=True)
        if problem.loss.has_indices():
            owner = torch.ones_like(peaks, dtype=torch.bool)  # the others' pivots are empty
        else:
            owner = torch.arange(len(table), device=table.device).unsqueeze(1) == best
        sums = row_math.combine_shards(RowSums(*planes), owner, problem)
        sums = sums._replace(others=sums.others + self.nan_if_wrong)
        if result.prediction is not None:
            result.prediction.view(-1).copy_(predictions.gather(0, best).view(-1))
        if launch.sums is not None:
            row_math.write_sums(torch.stack(sums), launch)
        else:
            row_math.write_result(row_math.finish_rows(sums, problem), problem, result)

    def _local_table(self, problem: Problem[Rjm], with_moment: bool) -> Tensor:
        """Return this shard's sums, largest logit and prediction: float64, one column a row."""
        logits = problem.logits
        if logits.shape[1] == 0:
            shape = len(RowSums._fields) + 2, math.prod(problem.rows())
            table = logits.new_zeros(shape, dtype=torch.float64)
            table[:2] = table[-2] = -torch.inf  # top, pivot_level and the largest logit
            return table
        sums, prediction = row_math.sum_rows(self.local, problem, with_moment)
        peak = logits.gather(1, (prediction - problem.loss.class_start).unsqueeze(1))
        return torch.cat(
            [sums.double(), peak.reshape(1, -1).double(), prediction.view(1, -1).double()]
        )
