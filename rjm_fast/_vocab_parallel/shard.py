"""Each rank holds a shard of the classes. This finds a rank's shard, and has the ranks agree.

Whatever can be wrong on one rank alone is exchanged before it is judged, so that all ranks fail
together. NCCL hangs on a collective whose sizes differ, so that is done in messages of one size.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.interface import Backend
from .._base import compat
from .._base.layout import real_dtype
from .._losses.loss import Extras, Options
from .._losses.problem import Problem
from .backend import ShardedBackend, gather

_MESSAGE_SIZE = 40
# Which message it is: a rank that is given a class_range does not send the first.
_SIZES, _BATCH = 1, 2
_ONE_BATCH = (
    "Ranks that shard the classes work on one batch; a weight that FSDP has sharded must be used "
    "inside its module's forward"
)
_AS_USERS_KNOW_THEM = {"reduce": "the reduction", "normalizer": "the reduction or normalizer"}


@dataclasses.dataclass
class Shard:
    """This rank's consecutive classes, for one call."""

    group: Any
    start: int
    total: int
    widest: int  # no rank has more classes; the same number on every rank
    # Once the ranks have agreed on the batch:
    divisor: float | Tensor | None = None
    backend: Backend | None = None  # that spans them

    def join(
        self,
        problem: Problem,
        local: Backend,
        options: Options,
        extras: Extras,
        other_ids: Tensor | None = None,
    ) -> None:
        """Agree with the other ranks, the first time, and give the problem the batch's divisor.

        `options` has all else that decides the caller's collectives, and `other_ids` the classes
        that its rows name beside the loss's.
        """
        if self.backend is None:
            self._agree(problem, local, {**options, "return_stats": extras}, other_ids)
        problem.weighting.divisor = self.divisor

    def _agree(
        self, problem: Problem, local: Backend, options: Options, other_ids: Tensor | None
    ) -> None:
        logits, shares = problem.logits, problem.loss.shares()
        own_share = logits.new_zeros(()) if shares is None else shares.detach().sum()
        summary = torch.stack(
            [
                own_share.double().view(torch.int64),
                _checksum(problem.loss.class_ids(), problem.active(), other_ids, like=logits),
                _any_invalid(problem),
            ]
        )
        if compat.is_capturing(logits):  # the host can neither send nor read; a warm-up has checked
            table = _exchange(_BATCH, summary, self.group)
        else:
            settings = _settings_of(problem, options)
            numbers = [self.start, logits.shape[1], self.total, *map(_digest, settings.values())]
            message = torch.cat([summary, summary.new_tensor(numbers)])
            table = _exchange(_BATCH, message, self.group)
            self.widest = max(_check_agreement(table, settings, problem, self.group))

        _, all_shares, checksums = table[:3].contiguous()
        self.divisor = problem.divisor()
        if shares is not None and problem.weighting.divisor is None:
            self.divisor = all_shares.view(torch.float64).sum().to(real_dtype(logits.dtype))
        nan_if_wrong = torch.where((checksums == checksums[0]).all(), 0.0, torch.nan)
        self.backend = ShardedBackend(local, self.group, nan_if_wrong)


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


def _exchange(kind: int, numbers: Tensor, group: Any) -> Tensor:
    """Return every rank's int64 `numbers`, after their kind, as columns."""
    message = numbers.new_full((_MESSAGE_SIZE,), kind)
    message[1 : 1 + len(numbers)] = numbers
    return gather(message, group).t()


def _read(table: Tensor) -> list[list[int]]:
    """Bring the numbers of `_exchange` to the host, which on a GPU waits for them."""
    kinds, *numbers = table.tolist()
    if len(set(kinds)) > 1:
        raise ValueError("every rank of process_group must pass a class_range, or none may")
    return numbers


def _checksum(*tensors: Tensor | None, like: Tensor) -> Tensor:
    """Sum up the classes that the rows name, and which rows a head would leave out."""
    total = like.new_zeros((), dtype=torch.int64)
    for power, values in enumerate(tensors, start=1):
        if values is not None:
            places = torch.arange(1, values.numel() + 1, device=values.device)
            total = total + (values.flatten() * places**power).sum()
    return total


def _any_invalid(problem: Problem) -> Tensor:
    invalid = problem.loss.invalid()
    return (
        problem.logits.new_zeros((), dtype=torch.int64) if invalid is None else invalid.any().long()
    )


def _settings_of(problem: Problem, options: Options) -> dict[str, Any]:
    """Return all that the host knows of a batch and that must be the same on every rank."""
    settings = {
        "the loss": problem.loss.name,
        "the shape of the batch": problem.rows(),
        "the dtype": problem.logits.dtype,
        "the kind of target": "probabilities" if problem.loss.class_ids() is None else "indices",
        "weight": None if problem.loss.shares() is None else "a tensor",
        "sample_weight": problem.weighting.sample_weight,
    }
    settings |= {_AS_USERS_KNOW_THEM.get(name, name): value for name, value in options.items()}
    return {name: "a tensor" if isinstance(x, Tensor) else x for name, x in settings.items()}


def _digest(value: object) -> int:
    """Unlike `hash`, it is the same in every process."""
    return zlib.crc32(repr(value).encode())


def _check_agreement(
    table: Tensor, settings: Mapping[str, Any], problem: Problem, group: Any
) -> list[int]:
    """Raise alike on all ranks unless they agree, and return the sizes of their shards."""
    _, checksums, any_invalid, starts, sizes, totals, *digests = _read(table)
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
    if any(any_invalid):
        raise _error_of_rank(any_invalid.index(1), problem, group)
    if len(set(checksums)) > 1:
        raise ValueError(
            "every rank of process_group must pass the same targets, logit_offsets and "
            f"sample_weight, but they differ. {_ONE_BATCH}"
        )
    return sizes


def _error_of_rank(culprit: int, problem: Problem, group: Any) -> Exception:
    """Return, on every rank, the error that one rank's invalid rows give."""
    errors: list[Any] = [None]
    try:
        problem.loss.check_values()
    except (IndexError, ValueError) as error:
        errors = [error]
    dist.broadcast_object_list(errors, group=group, group_src=culprit)
    return errors[0]
