"""A backend over every rank's shard of the classes, built on one that sees this rank's.

Ranks exchange a few numbers for each row, and never logits. Whatever can be wrong on one rank
alone is exchanged before it is judged, so that all ranks fail together.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import row_math
from .._backends.counting import out_of_range, target_range_error
from .._backends.interface import (
    NO_EXTRAS,
    Backend,
    Extras,
    Launch,
    Launcher,
    Options,
    Plan,
    Problem,
    Result,
    RowSums,
    Stage,
    new_result,
    positions_of,
    real_dtype,
)


class Shard(NamedTuple):
    """This rank's consecutive classes."""

    group: Any
    start: int
    total: int
    widest: int  # no rank has more classes; the same number on every rank


def _gather(values: Tensor, group: Any) -> Tensor:
    """Stack every rank's values along a new first dimension."""
    stacked = values.new_empty((dist.get_world_size(group), *values.shape))
    if values.numel():
        dist.all_gather(list(stacked.unbind()), values.contiguous(), group=group)
    return stacked


def locate(group: Any, class_range: Any, classes: int, device: torch.device) -> Shard:
    """Find this rank's shard, exchanging the sizes unless `class_range` gives it."""
    if group is None:
        raise ValueError(
            f"class_range needs a process_group, got class_range={class_range!r} alone"
        )
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"process_group must be a ProcessGroup that has this rank, got {group!r}")
    if class_range is None:
        sizes = _gather(torch.tensor(classes, device=device), group).tolist()
        return Shard(group, sum(sizes[: dist.get_rank(group)]), sum(sizes), max(sizes))
    if not (
        isinstance(class_range, tuple | list)
        and len(class_range) == 2
        and all(hasattr(number, "__index__") for number in class_range)
    ):
        raise TypeError(f"class_range must be two integers, (start, total), got {class_range!r}")
    start, total = map(int, class_range)
    return Shard(group, start, total, total)


class Agreement(NamedTuple):
    """What the ranks have settled about a batch."""

    divisor: float | Tensor
    poison: Tensor  # 0, or NaN if the ranks disagree and that could not be raised
    widest: int


def agree(problem: Problem, shard: Shard) -> Agreement:
    """Check that the ranks hold one batch and all its classes, and find the mean's divisor."""
    logits, target, _, options, sample_weight = problem
    rows = logits.shape[0] * (logits.shape[2] if logits.dim() == 3 else 1)
    zero = logits.new_zeros((), dtype=torch.int64)
    any_bad = a_bad_value = checksum = zero
    if target.dtype is torch.int64 and rows:
        flat = target.view(-1)
        bad = out_of_range(flat, shard.total, options.ignore_index)
        any_bad = bad.any().long()
        a_bad_value = flat.gather(0, bad.byte().argmax(0, keepdim=True)).squeeze(0)
        checksum = (flat * torch.arange(1, rows + 1, device=flat.device)).sum()
    if sample_weight is not None:  # a head leaves out the rows of weight 0, on all ranks alike
        zeros = sample_weight.view(-1) == 0
        checksum = checksum + (zeros * torch.arange(1, rows + 1, device=zeros.device) ** 2).sum()
    share = problem.denominator().detach().double().view(torch.int64)
    numbers = [zero + n for n in (rows, shard.start, logits.shape[1], shard.total)]
    table = _gather(torch.stack([share, any_bad, a_bad_value, checksum, *numbers]), shard.group)
    shares, any_bad, a_bad_value, checksum, counts, starts, sizes, totals = table.t().contiguous()

    same_batch = ((checksum == checksum[0]) & (counts == rows)).all()
    consecutive = ((starts == sizes.cumsum(0) - sizes) & (totals == sizes.sum())).all()
    widest = shard.widest
    if logits.is_cpu:
        if not consecutive:
            raise ValueError(
                "class_range must give consecutive slices in rank order, got starts "
                f"{starts.tolist()} and totals {totals.tolist()} for {sizes.tolist()} classes"
            )
        if any_bad.any():
            value = int(a_bad_value[any_bad.bool()][0])
            raise target_range_error(value, shard.total, options.ignore_index)
        if not same_batch:
            raise ValueError(
                "every rank of process_group must pass the same targets and sample_weight, but "
                f"they differ (rows by rank: {counts.tolist()}). Ranks that shard the classes work "
                "on one batch; a weight that FSDP has sharded must be used inside its module's "
                "forward"
            )
        widest = int(sizes.max())
    divisor = options.divisor
    if divisor is None:
        divisor = shares.view(torch.float64).sum().to(real_dtype(logits.dtype))
    return Agreement(divisor, torch.where(same_batch & consecutive, 0.0, torch.nan), widest)


def _combine(shards: RowSums, owner: Tensor, problem: Problem) -> RowSums:
    """Combine the shards' (ranks, rows) partial sums. Only `owner`'s pivot stays out of them."""
    options = problem.options
    q = row_math.mixture_of(options, real_dtype(problem.logits.dtype)).q
    top = shards.top.amax(0)
    shift, unit = row_math.shift_of(top), row_math.level_unit(options)
    rise = shift - shards.top
    scaled = q * unit * -rise
    below = torch.where(owner, torch.inf, shift - shards.pivot_level)
    share = torch.where(owner, 0.0, shards.pivot_weight)
    pivot_scaled = q * unit * -below
    fade, pivot_exp = torch.exp(unit * -rise), torch.exp(unit * -below)
    moment = shards.moment + row_math.product(shards.others, rise)
    terms = (
        torch.where(owner, shards.pivot_weight, 0.0),
        shards.others * fade + pivot_exp,
        shards.mass + share,
        shards.power * scaled.exp() + share * pivot_scaled.exp(),
        shards.deficit - shards.power * scaled.expm1() - share * pivot_scaled.expm1(),
        shards.distance + row_math.product(shards.mass, rise) + row_math.product(share, below),
        shards.plain_mass,
        shards.plain_distance + row_math.product(shards.plain_mass, rise),
        row_math.product(fade, moment) + row_math.product(pivot_exp, below),
    )
    pivot_level = torch.where(owner, shards.pivot_level, -torch.inf).amax(0)
    return RowSums(top, pivot_level, *(term.sum(0) for term in terms))


class ShardedBackend(Backend):
    """Serves one batch, or chunks of it, about which the ranks have agreed."""

    def __init__(self, local: Backend, group: Any, poison: Tensor) -> None:
        self.local, self.group, self.poison = local, group, poison
        self.name = local.name

    def describe(self) -> str:
        return f"{self.local.describe()}, on each of {dist.get_world_size(self.group)} ranks"

    def prepare(self, fresh: Tensor) -> Tensor:
        return self.local.prepare(fresh)

    def compile(self, plan: Plan) -> Launcher:
        return self.run

    def launcher(self, launch: Launch) -> Launcher:
        return self.run  # also for no logits, since the other ranks may have some

    def run(self, launch: Launch) -> None:
        stage, problem, *_ = launch
        if stage is not Stage.BACKWARD:
            extras = Extras(entropy=launch.entropy is not None)
            self.forward(problem, extras, Result(*launch[2:8]))
        if launch.grad is not None:  # which needs no other rank
            self.local.backward(
                problem, launch.state, launch.prediction, launch.grad, launch.grad_output
            )

    def step(
        self,
        problem: Problem,
        grad: Tensor,
        grad_output: float | Tensor = 1.0,
        extras: Extras = NO_EXTRAS,
        out: Result | None = None,
    ) -> Result:
        result = self.forward(problem, extras, out=out)
        self.backward(problem, result.state, result.prediction, grad, grad_output)
        return result

    def forward(
        self,
        problem: Problem,
        extras: Extras = NO_EXTRAS,
        out: Result | None = None,
    ) -> Result:
        _, target, _, options, _ = problem
        result = out or new_result(problem, extras)
        table = _gather(self._local_table(problem, extras.entropy), self.group)
        *planes, peaks, predictions = table.unbind(1)
        # The first rank with the largest logit, or with a NaN, has the lowest such class.
        best = peaks.argmax(0, keepdim=True)
        if target.is_floating_point():
            owner = torch.arange(len(table), device=table.device).unsqueeze(1) == best
        else:
            owner = torch.ones_like(peaks, dtype=torch.bool)  # the others' pivots are empty
        rows = row_math.finish_rows(_combine(RowSums(*planes), owner, problem), problem)

        assert options.divisor is not None
        divisor = table.new_zeros(()) + options.divisor
        row_math.write_results(rows, problem, divisor, Launch(Stage.FORWARD, problem, *result))
        result.loss.add_(self.poison)
        result.state[-1] += self.poison
        if result.prediction is not None:
            result.prediction.view(-1).copy_(predictions.gather(0, best).view(-1))
        return result

    def _local_table(self, problem: Problem, with_moment: bool) -> Tensor:
        """Return this shard's sums, largest logit and prediction: float64, one column a row."""
        logits, _, _, options, _ = problem
        if logits.shape[1] == 0:
            rows = torch.Size(positions_of(logits)).numel()
            table = logits.new_zeros((len(RowSums._fields) + 2, rows), dtype=torch.float64)
            table[:2] = table[-2] = -torch.inf  # top, pivot_level and the largest logit
            return table
        sums, prediction = self.local.sums(problem, with_moment)
        peak = logits.gather(1, (prediction - options.class_start).unsqueeze(1))
        return torch.cat(
            [sums.double(), peak.reshape(1, -1).double(), prediction.view(1, -1).double()]
        )


def join(problem: Problem, shard: Shard, local: Backend) -> tuple[Options, ShardedBackend, int]:
    """Return a shard's options and backend, and the most classes that a rank may have."""
    options = problem.options._replace(class_start=shard.start, class_total=shard.total)
    divisor, poison, widest = agree(problem._replace(options=options), shard)
    return options._replace(divisor=divisor), ShardedBackend(local, shard.group, poison), widest
