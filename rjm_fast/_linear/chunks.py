"""Takes the rows through one reused buffer: logits in, their gradient over them, and on.

It knows nothing of autograd. A batch that fits is one chunk, and then nothing is sliced or merged.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import counting
from .._backends.distillation import DistillationOptions
from .._backends.interface import Backend, Extras, Launch, Result, Stage, real_dtype
from .._core import checks
from . import products
from .layer import STUDENT, Layer, Part, as_layer, check_layer, new_tensor, take
from .row_losses import (
    Labels,
    RowLoss,
    active_rows,
    as_labels,
    as_teacher,
    check_labels,
    check_teacher,
)

if TYPE_CHECKING:
    from .._parallel.sharded import Shard

# Each chunk reads the weight twice and rewrites its gradient, so a chunk needs enough rows to make
# that small beside its products: a few hundred on a CPU, a few thousand on a GPU.
_CPU_SCRATCH_BYTES = 100 << 20
_DEVICE_SCRATCH_BYTES = 1 << 30
_FEWEST_ROWS = 128  # with more classes than that leaves room for, the default grows
# On a CPU, the products of a narrower or smaller head cost less than gathering the rows would.
_NARROW_CLASSES = 32
_SMALL_MULTIPLY_ADDS = 1 << 19

_FORWARD, _STEP = Stage.FORWARD, Stage.STEP  # an enum is slow to read


class Settings(NamedTuple):
    autocast_dtype: torch.dtype | None
    max_scratch_bytes: int | None
    skip_ignored: bool  # whether rows without a gradient may be left out, for a look at them
    predict_ignored: bool  # whether ignored rows still need their prediction
    backend: str


class Head(NamedTuple):
    layer: Layer
    loss: RowLoss
    settings: Settings
    # The layer's, or the most that a rank has: every rank must make the same choices.
    classes: int
    shard: Shard | None

    def with_divisor(self, divisor: float | Tensor) -> Head:
        options: Any = self.loss.options._replace(divisor=divisor)
        return self._replace(loss=self.loss._replace(options=options))

    def divisor(self) -> float | Tensor:
        given = self.loss.options.divisor
        return self.loss.denominator(self.layer.dtype) if given is None else given


def check_head(tensors: Mapping[str, Tensor], options: Any, settings: Settings) -> Head:
    """Return the head of the user's dense tensors. It is traceable, and runs again in backward."""
    input = tensors["input"]
    check_layer(tensors, STUDENT, settings.autocast_dtype)
    if type(options) is DistillationOptions:
        check_teacher(tensors, options, settings.autocast_dtype)
    else:
        check_labels(tensors, options)
    if "sample_weight" in tensors:
        checks.check_sample_weight(tensors["sample_weight"], input.shape[:-1], input)
    return as_head(tensors, options, settings, None)


def as_head(
    tensors: Mapping[str, Tensor], options: Any, settings: Settings, shard: Shard | None
) -> Head:
    """Do as `check_head`, for tensors like some that have passed it."""
    layer = as_layer(tensors, STUDENT, settings.autocast_dtype)
    loss: RowLoss
    if type(options) is DistillationOptions:
        loss = as_teacher(tensors, options, layer.dtype, settings.autocast_dtype)
    else:
        loss = as_labels(tensors, options, layer.dtype)
    return Head(layer, loss, settings, shard.widest if shard else layer.weight.shape[0], shard)


def _chunk_rows(head: Head) -> int:
    (_, weight, _, dtype), loss, settings, classes, _ = head
    features = weight.shape[1]
    # A chunk also copies its hidden states, a few times over at worst.
    pitch = products.pitch_of(classes, dtype, weight.device)
    row_bytes = pitch * dtype.itemsize + loss.scratch_bytes(classes, dtype)
    row_bytes += 3 * features * real_dtype(dtype).itemsize + 1
    if settings.max_scratch_bytes:
        rows = settings.max_scratch_bytes // row_bytes
    else:
        rows = (_CPU_SCRATCH_BYTES if weight.is_cpu else _DEVICE_SCRATCH_BYTES) // row_bytes
        rows = max(rows, min(features, _FEWEST_ROWS))  # whose logits are no larger than the weight
    return rows - rows % 16 if rows > 128 else rows or 1


class Limits(NamedTuple):
    """What follows from the sizes of the weights, in rows."""

    chunk: int
    skipping: float  # a batch of fewer is not worth looking through for rows to leave out


def limits_of(head: Head) -> Limits:
    chunk, (_, weight, *_), classes = _chunk_rows(head), head.layer, head.classes
    if not head.settings.skip_ignored or (weight.is_cpu and classes <= _NARROW_CLASSES):
        return Limits(chunk, math.inf)
    small = _SMALL_MULTIPLY_ADDS / max(classes * weight.shape[1], 1) if weight.is_cpu else 0
    return Limits(chunk, min(small, chunk + 1))


class Rows(NamedTuple):
    """Those that the chunks visit."""

    total: int
    most: int  # in one chunk
    all_active: bool  # whether each is known to give a gradient
    visited: Tensor | None = None  # None is all of the batch

    def split(self) -> tuple[int, Sequence[Part]]:
        """Return the size and the parts of the fewest chunks of nearly equal size."""
        total, most, _, index = self
        size = -(-total // -(-total // most))
        size = min(-(-size // 16) * 16, most)
        parts = [slice(start, min(start + size, total)) for start in range(0, total, size)]
        return size, parts if index is None else [index[part] for part in parts]


def select_rows(head: Head, limits: Limits | None = None) -> tuple[Head, Rows]:
    """Return the rows whose products are worth doing, and the head as it can be split."""
    loss, total = head.loss, head.layer.hidden.shape[0]
    most, skipping = limits or limits_of(head)
    all_active, index = loss.is_all_active(), None
    if not all_active and total >= skipping and (active := active_rows(loss)) is not None:
        all_active, index = True, active.nonzero().squeeze(1)
        if len(index) == total:
            index = None
        elif isinstance(loss, Labels) and loss.sample_weight is not None:
            _check_targets(loss, head.classes)
    rows = Rows(total if index is None else len(index), most, all_active, index)
    if (index is not None or total > most) and loss.options.divisor is None:
        has_weights = loss.sample_weight is not None or getattr(loss, "weight", None) is not None
        is_counted = all_active and not has_weights
        head = head.with_divisor(rows.total * 1.0 if is_counted else head.divisor())
    return head, rows


def _check_targets(labels: Labels, classes: int) -> None:
    """Do for rows of weight 0 what their kernel would have done."""
    target, options = labels.target, labels.options
    if target.is_cpu and target.dtype is torch.int64:
        counting.check_target_range(target, options.class_total or classes, options.ignore_index)


class Gradients(NamedTuple):
    hidden: Tensor | None = None  # (N, H)
    weight: Tensor | None = None
    bias: Tensor | None = None
    logits: Tensor | None = None  # a buffer of the layer's, with a row for each that is visited


Wanted = Sequence[bool]  # for each of the `Gradients`
NO_GRADIENTS = Gradients()


def new_gradients(
    head: Head, wanted: Wanted, rows: int, backend: Backend | None, is_final: bool = False
) -> Gradients:
    """Allocate them. The weight's is float32 or wider, unless one product gives its final value."""
    layer, (of_hidden, of_weight, of_bias, of_logits) = head.layer, wanted
    hidden, weight, _, dtype = layer
    real = real_dtype(dtype)
    # Ranks add up their parts of the hidden states' gradient, which 16 bits would blur.
    hidden_dtype = real if head.shard else hidden.dtype
    weight_dtype = dtype if is_final and weight.dtype is dtype else real
    return Gradients(
        new_tensor(hidden.shape, hidden_dtype, hidden, backend) if of_hidden else None,
        new_tensor(weight.shape, weight_dtype, weight, backend) if of_weight else None,
        weight.new_empty(weight.shape[0], dtype=real) if of_bias else None,
        layer.new_buffer(rows, backend) if of_logits else None,
    )


def finite(hidden: Tensor) -> Tensor:
    """An ignored row's zero gradient times a NaN would be NaN. A counted row's is NaN already."""
    return torch.nan_to_num(hidden, 0.0, 0.0, 0.0)


def backpropagate(
    into: Gradients, weight: Tensor, hidden: Tensor, grad: Tensor, part: Part, first: bool
) -> None:
    """Take the gradient of some rows' logits through the layer."""
    of_hidden, of_weight, of_bias, _ = into
    if of_bias is not None:
        products.add_bias_gradient(of_bias, grad, first)
    if of_weight is not None:
        products.add_weight_gradient(of_weight, grad, hidden, first)
    if of_hidden is None:
        return
    if part is None:
        products.write_hidden_gradient(of_hidden, grad, weight)
    elif isinstance(part, Tensor):
        of_part = of_hidden.new_empty((len(part), weight.shape[1]))
        products.write_hidden_gradient(of_part, grad, weight)
        (of_hidden.zero_() if first else of_hidden).index_copy_(0, part, of_part)
    else:
        products.write_hidden_gradient(of_hidden[part], grad, weight)


def add_up_ranks(shard: Shard, gradients: Gradients) -> None:
    if gradients.hidden is not None:
        dist.all_reduce(gradients.hidden, group=shard.group)


def run_chunks(
    head: Head,
    backend: Backend,
    rows: Rows,
    extras: Extras,
    into: Gradients = NO_GRADIENTS,
    grad_outputs: tuple[Any, Tensor | None] | None = None,
) -> list[Result]:
    """Return each chunk's result, and fill in the gradients.

    They are for the grad_outputs of the loss and of the entropy, or else for 1 and none.
    """
    size, parts = (rows.total, (rows.visited,)) if rows.total <= rows.most else rows.split()
    layer, loss = head.layer.cast(backend), head.loss.ready(backend, size, head.layer.dtype)
    of_hidden, of_weight, of_bias, buffer = into
    goes_through = not (of_hidden is None and of_weight is None and of_bias is None)
    steps, stride = goes_through or buffer is not None, size
    if buffer is None:
        buffer, stride = layer.new_buffer(size, backend), 0
    results = []
    for number, part in enumerate(parts):
        hidden = layer.rows(part)
        logits = layer.logits_of(hidden, buffer, number * stride)
        problem: Any = loss.problem(logits, part)
        result = loss.new_result(problem, extras, (hidden.shape[0],), backend.needs_state)
        results.append(result)
        if not steps:
            backend.run(Launch(_FORWARD, problem, *result))
        elif grad_outputs is None:
            backend.run(Launch(_STEP, problem, *result, None, logits))
        else:
            scale, of_entropy = grad_outputs
            scale, of_entropy = take(scale, part) if scale.dim() else scale, take(of_entropy, part)
            backend.run(Launch(_STEP, problem, *result, None, logits, scale, None, of_entropy))
        del problem  # before the next chunk makes its own copy of the targets
        if goes_through:
            if of_weight is not None and not rows.all_active:
                hidden = finite(hidden)
            backpropagate(into, layer.weight, hidden, logits, part, number == 0)
    if head.shard:
        add_up_ranks(head.shard, into)
    return results


def _merge(results: list[Result], index: Tensor | None, total: int) -> Result:
    """Return the result of the batch, which has zeros for the rows that no chunk visited."""

    def merge(parts: tuple[Any, ...]) -> Any:
        if parts[0] is None:
            return None
        if parts[0].dim() == 0:
            return parts[0] if len(parts) == 1 else torch.stack(parts).sum()
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined if index is None else joined.new_zeros(total).index_copy_(0, index, joined)

    loss, _, *by_row = zip(*results, strict=True)
    return Result(merge(loss), None, *map(merge, by_row))


def score(head: Head, backend: Backend, rows: Rows, extras: Extras, into: Gradients) -> Result:
    """Return the loss and the extras, and fill in the gradients for a grad_output of 1."""
    index = rows.visited
    if index is None and rows.total <= rows.most:
        return run_chunks(head, backend, rows, extras, into)[0]
    head, total = head._replace(layer=head.layer.cast(backend)), len(head.layer.hidden)
    result = _merge(run_chunks(head, backend, rows, extras, into), index, total)
    others = None if index is None else _rows_for_extras(head, index, extras)
    if others is None or not len(others):
        return result
    visited = Rows(len(others), rows.most, False, others)
    more = _merge(run_chunks(head, backend, visited, extras), others, total)
    pairs: Any = zip(result[2:], more[2:], strict=True)
    return Result(result.loss, None, *(x if x is None else x.add_(y) for x, y in pairs))


def _rows_for_extras(head: Head, visited: Tensor, extras: Extras) -> Tensor | None:
    """Return the rows that give no gradient, but need their logits for a prediction or the like."""
    predicts_all = extras.stats and head.settings.predict_ignored
    if not (predicts_all or (any(extras) and head.loss.sample_weight is not None)):
        return None
    needed = None if predicts_all else head.loss.counted()
    if needed is None:
        needed = visited.new_ones(len(head.layer.hidden), dtype=torch.bool)
    return needed.index_fill(0, visited, False).nonzero().squeeze(1)
