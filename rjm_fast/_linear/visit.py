"""Which of a head's rows are worth their products, and how many of them go in a chunk."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.layout import real_dtype
from . import products, sampled
from .head import Chunk, Head

# Each chunk reads the weight twice and rewrites its gradient, so a chunk needs enough rows to make
# that small beside its products: a few hundred on a CPU, a few thousand on a GPU.
_CPU_SCRATCH_BYTES = 100 << 20
_DEVICE_SCRATCH_BYTES = 1 << 30
_AMPLE_CPU_ROWS, _AMPLE_CPU_BYTES = 512, 24 << 20  # more is no faster, once rows outnumber features
_FEWEST_ROWS = 128  # with more classes than that leaves room for, the default grows
# On a CPU, the products of a narrower or smaller head cost less than gathering the rows would.
_NARROW_CLASSES = 32
_SMALL_MULTIPLY_ADDS = 1 << 19


class Visit(NamedTuple):
    """The rows that the chunks visit."""

    total: int
    most: int  # in one chunk
    rows: Tensor | None = None  # their numbers, or None for all of the batch
    only_active: bool = False  # whether each is known to count and to have a weight
    divisor: float | Tensor | None = None  # the batch's, unless one chunk sees all and can count

    def chunks(self, head: Head) -> list[Chunk]:
        """Return the fewest chunks of nearly equal size. The first is the largest."""
        total, most, index = self.total, self.most, self.rows
        dtype = head.gradient_dtype
        if total <= most:
            return [Chunk(index, total, dtype)]
        multiple = products.row_multiple(head.layer.weight.device)
        size = _divide_up(total, _divide_up(total, most))
        size = min(_divide_up(size, multiple) * multiple, most)
        parts = [slice(start, min(start + size, total)) for start in range(0, total, size)]
        shared = Chunk(None, size, dtype, buffers={})
        return [
            shared._replace(
                rows=part if index is None else index[part], size=part.stop - part.start
            )
            for part in parts
        ]


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)


def _row_bytes(head: Head) -> int:
    """Return the scratch memory that each row of a chunk needs."""
    classes, dtype = head.classes, head.gradient_dtype
    real, total = real_dtype(dtype), 1
    for layer in (head.layer, *head.others.values()):
        total += layer.pitch(classes) * layer.logits_dtype.itemsize
        total += 3 * layer.weight.shape[1] * real.itemsize  # copies of its hidden states, at worst
    if dtype is not head.layer.logits_dtype:
        total += classes * dtype.itemsize
    if head.samples:
        total += sampled.nbytes(head, 1) + sampled.sort_bytes(head)
    for values in head.large:  # gathered, and then converted
        total += classes * (values.itemsize + (values.dtype not in (dtype, real)) * real.itemsize)
    return total


def scratch_bytes(head: Head) -> int:
    default = _CPU_SCRATCH_BYTES if head.layer.weight.is_cpu else _DEVICE_SCRATCH_BYTES
    return head.call.options["max_scratch_bytes"] or default


def chunk_rows(head: Head) -> int:
    weight, limit = head.layer.weight, head.call.options["max_scratch_bytes"]
    if limit:
        # Forward may keep the batch's samples in half of it.
        kept = min(sampled.nbytes(head, head.rows), limit // 2) if head.samples else 0
        rows = (limit - kept) // _row_bytes(head)
    else:
        rows = scratch_bytes(head) // _row_bytes(head)
        rows = max(rows, min(weight.shape[1], _FEWEST_ROWS))  # no more logits than weights
        if weight.is_cpu:
            ample = max(_AMPLE_CPU_ROWS, weight.shape[1], _AMPLE_CPU_BYTES // _row_bytes(head))
            rows = min(rows, ample)
    multiple = products.row_multiple(weight.device)
    return rows - rows % multiple if rows > max(multiple, _FEWEST_ROWS) else rows or 1


def sampled_chunk_rows(head: Head, rows: int) -> int:
    """Return how many of the rows whose samples were kept go through the layer at once."""
    is_limited = head.call.options["max_scratch_bytes"] is not None
    room = scratch_bytes(head) - is_limited * sampled.nbytes(head, rows)
    # A row's values may be copied, and so may its hidden states and their gradient.
    copies = (head.samples + 2 * head.layer.weight.shape[1]) * real_dtype(head.layer.dtype).itemsize
    return max(room // (sampled.sort_bytes(head) + copies), 1)


def _skipping_pays(head: Head, most: int) -> bool:
    weight = head.layer.weight
    if not weight.is_cpu:
        return head.rows > 0
    is_large = head.rows * head.classes * weight.shape[1] >= _SMALL_MULTIPLY_ADDS
    return head.classes > _NARROW_CLASSES and (is_large or head.rows > most)


def plan_visit(head: Head) -> Visit:
    problem, weighting, most = head.problem, head.problem.weighting, chunk_rows(head)
    visit = Visit(head.rows, most)
    if head.call.options["skip_ignored"] and _skipping_pays(head, most):
        active = problem.active()
        index = None if active is None else active.nonzero().squeeze(1)
        if index is None or len(index) == head.rows:
            visit = Visit(head.rows, most, None, only_active=True)
        else:
            visit = Visit(len(index), most, index, only_active=True)
            if weighting.sample_weight is not None:
                problem.check_values()  # as their kernel would have, for the rows of weight 0
    if weighting.divisor is not None:
        return visit._replace(divisor=weighting.divisor)
    if visit.rows is None and visit.total <= most:
        return visit
    has_weights = weighting.sample_weight is not None or problem.loss.shares() is not None
    is_count = visit.only_active and not has_weights
    return visit._replace(divisor=visit.total * 1.0 if is_count else problem.divisor())


def plan_visit_for_extras(head: Head, visit: Visit) -> Visit | None:
    """Return the rows that were left out, but need their logits for a prediction or the like."""
    extras, problem = head.call.extras, head.problem
    predicts_all = extras.stats and head.call.options["predict_ignored"]
    has_weightless = any(extras) and problem.weighting.sample_weight is not None
    if visit.rows is None or not (predicts_all or has_weightless):
        return None
    needed = None if predicts_all else problem.counted()
    if needed is None:
        needed = visit.rows.new_ones(head.rows, dtype=torch.bool)
    index = needed.index_fill(0, visit.rows, False).nonzero().squeeze(1)
    return Visit(len(index), visit.most, index, False, visit.divisor) if len(index) else None
