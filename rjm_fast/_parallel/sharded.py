"""A backend over every rank's shard of the classes, built on one that sees this rank's.

Ranks exchange a few numbers for each row, and never logits. Whatever can be wrong on one rank
alone is exchanged before it is judged, so that all ranks fail together. NCCL hangs on a collective
whose sizes differ, so that is done in messages of one fixed size.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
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

_MESSAGE_SIZE = 40
# Which message it is: a rank that is given a class_range does not send the first.
_SIZES, _BATCH = 1, 2
_ONE_BATCH = (
    "Ranks that shard the classes work on one batch; a weight that FSDP has sharded must be used "
    "inside its module's forward"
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


def _exchange(kind: int, numbers: Tensor, group: Any) -> Tensor:
    """Return every rank's int64 `numbers`, after their kind, as columns."""
    message = numbers.new_full((_MESSAGE_SIZE,), kind)
    message[1 : 1 + len(numbers)] = numbers
    return _gather(message, group).t()


def _read(table: Tensor) -> list[list[int]]:
    """Bring the numbers of `_exchange` to the host, which on a GPU waits for them."""
    kinds, *numbers = table.tolist()
    if len(set(kinds)) > 1:
        raise ValueError("every rank of process_group must pass a class_range, or none may")
    return numbers


def locate(group: Any, class_range: Any, classes: int, device: torch.device) -> Shard:
    """Find this rank's shard, exchanging the sizes unless `class_range` gives it."""
    if group is None:
        raise ValueError(
            f"class_range needs a process_group, got class_range={class_range!r} alone"
        )
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"process_group must be a ProcessGroup that has this rank, got {group!r}")
    if class_range is None:
        sizes = _read(_exchange(_SIZES, torch.full((1,), classes, device=device), group))[0]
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
    nan_if_wrong: Tensor  # 0, or NaN if the ranks' targets differ and that could not be raised
    widest: int


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _summary_of_targets(problem: Problem) -> Tensor:
    """Return this rank's part of the denominator, a checksum, and whether and which one is bad."""
    logits, target, _, options, sample_weight = problem
    any_bad = a_bad_value = checksum = logits.new_zeros((), dtype=torch.int64)
    if target.dtype is torch.int64 and target.numel():
        flat = target.view(-1)
        bad = out_of_range(flat, options.class_total, options.ignore_index)
        any_bad = bad.any().long()
        a_bad_value = flat.gather(0, bad.byte().argmax(0, keepdim=True)).squeeze(0)
        checksum = (flat * torch.arange(1, len(flat) + 1, device=flat.device)).sum()
    if sample_weight is not None:  # a head leaves out the rows of weight 0, on all ranks alike
        zeros = sample_weight.view(-1) == 0
        number = torch.arange(1, len(zeros) + 1, device=zeros.device)
        checksum = checksum + (zeros * number**2).sum()
    share = problem.denominator().detach().double().view(torch.int64)
    return torch.stack([share, checksum, any_bad, a_bad_value])


def _settings_of(problem: Problem) -> dict[str, Any]:
    """Return all that the host knows of a batch and that must be the same on every rank."""
    logits, target, weight, options, sample_weight = problem
    settings = {
        "the shape of the batch": positions_of(logits),
        "the dtype": logits.dtype,
        "the kind of target": "probabilities" if target.is_floating_point() else "indices",
        "weight": None if weight is None else "a tensor",
        "sample_weight": None if sample_weight is None else "a tensor",
    }
    as_users_know_them = {"reduce": "the reduction", "divisor": "the reduction or normalizer"}
    for name, value in options._asdict().items():
        if name not in ("class_start", "class_total"):
            shown = "a tensor" if isinstance(value, Tensor) else value
            settings[as_users_know_them.get(name, name)] = shown
    return settings


def _check_agreement(table: Tensor, settings: Mapping[str, Any], options: Options) -> list[int]:
    """Raise alike on all ranks unless they agree, and return the sizes of their shards."""
    _, checksums, any_bad, bad_values, starts, sizes, totals, *digests = _read(table)
    for (name, value), by_rank in zip(settings.items(), digests, strict=False):
        if others := [rank for rank, digest in enumerate(by_rank) if digest != _digest(value)]:
            raise ValueError(
                f"every rank of process_group must pass the same shapes and options, but {name} "
                f"is {value!r} here and differs on ranks {others}. {_ONE_BATCH}"
            )
    if starts != [sum(sizes[:rank]) for rank in range(len(sizes))] or set(totals) != {sum(sizes)}:
        raise ValueError(
            "class_range must give consecutive slices in rank order, got starts "
            f"{starts} and totals {totals} for {sizes} classes"
        )
    if any(any_bad):
        value = bad_values[any_bad.index(1)]
        raise target_range_error(value, options.class_total, options.ignore_index)
    if len(set(checksums)) > 1:
        raise ValueError(
            "every rank of process_group must pass the same targets and sample_weight, but they "
            f"differ. {_ONE_BATCH}"
        )
    return sizes


def _digest(value: Any) -> int:
    """Unlike `hash`, it is the same in every process."""
    return zlib.crc32(repr(value).encode())


def agree(problem: Problem, shard: Shard, settings: Mapping[str, Any]) -> Agreement:
    """Check that the ranks hold one batch and all its classes, and find the mean's divisor."""
    logits, options = problem.logits, problem.options
    summary, widest = _summary_of_targets(problem), shard.widest
    if _is_capturing(logits):  # the host can neither send nor read; the warm-up has been checked
        table = _exchange(_BATCH, summary, shard.group)
    else:
        settings = {**_settings_of(problem), **settings}
        numbers = [shard.start, logits.shape[1], shard.total, *map(_digest, settings.values())]
        table = _exchange(_BATCH, torch.cat([summary, summary.new_tensor(numbers)]), shard.group)
        widest = max(_check_agreement(table, settings, options))
    shares, checksums = table[1:3].contiguous()
    divisor = options.divisor
    if divisor is None:
        divisor = shares.view(torch.float64).sum().to(real_dtype(logits.dtype))
    return Agreement(
        divisor, torch.where((checksums == checksums[0]).all(), 0.0, torch.nan), widest
    )


class ShardedBackend(Backend):
    """Serves one batch, or chunks of it, about which the ranks have agreed."""

    def __init__(self, local: Backend, group: Any, nan_if_wrong: Tensor) -> None:
        self.local, self.group, self.nan_if_wrong = local, group, nan_if_wrong
        self.name = local.name

    def describe(self) -> str:
        return f"{self.local.describe()}, on each of {dist.get_world_size(self.group)} ranks"

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.local.empty(shape, dtype, device)

    def empty_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.local.empty_like(tensor, dtype)

    def compile(self, plan: Plan) -> Launcher:
        return self.run

    def launcher(self, launch: Launch) -> Launcher:
        return self.run  # also for no logits, since the other ranks may have some

    def run(self, launch: Launch) -> None:
        stage, problem, *_ = launch
        if stage is not Stage.BACKWARD:
            extras = Extras(entropy=launch.entropy is not None)
            self.forward(problem, extras, Result._make(launch[2:8]))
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
        sums = row_math.combine_shards(RowSums(*planes), owner, problem)
        rows = row_math.finish_rows(sums, problem)

        assert options.divisor is not None
        divisor = table.new_zeros(()) + options.divisor
        row_math.write_results(rows, problem, divisor, Launch(Stage.FORWARD, problem, *result))
        result.loss.add_(self.nan_if_wrong)
        assert result.state is not None
        result.state[-1] += self.nan_if_wrong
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


def join(
    problem: Problem, shard: Shard, local: Backend, settings: Mapping[str, Any] | None = None
) -> tuple[Options, ShardedBackend, int]:
    """Return a shard's options and backend, and the most classes that a rank may have.

    `settings` names whatever else decides the caller's collectives. Ranks must agree on it too.
    """
    options = problem.options._replace(class_start=shard.start, class_total=shard.total)
    divisor, nan_if_wrong, widest = agree(problem._replace(options=options), shard, settings or {})
    return (
        options._replace(divisor=divisor),
        ShardedBackend(local, shard.group, nan_if_wrong),
        widest,
    )
