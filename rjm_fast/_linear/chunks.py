"""Takes the rows through one reused buffer: logits in, their gradient over them, and on.

It knows nothing of autograd. A batch that fits is one chunk, and then nothing is sliced or merged.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import counting
from .._backends.distillation import DistillationOptions
from .._backends.interface import Backend, Extras, Launch, Result, Stage, real_dtype
from . import products
from .layer import STUDENT, Layer, Part, check_layer, pitch_of, take
from .row_losses import Labels, RowLoss, active_rows, check_labels, check_teacher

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
    shard: Shard | None = None

    def with_divisor(self, divisor: float | Tensor) -> Head:
        options: Any = self.loss.options._replace(divisor=divisor)
        return self._replace(loss=self.loss._replace(options=options))

    def divisor(self) -> float | Tensor:
        given = self.loss.options.divisor
        return self.loss.denominator(self.layer.dtype) if given is None else given


def check_head(tensors: Mapping[str, Tensor], options: Any, settings: Settings) -> Head:
    """Return the head of the user's dense tensors. It is traceable, and runs again in backward."""
    layer = check_layer(tensors, STUDENT, settings.autocast_dtype)
    loss: RowLoss
    if type(options) is DistillationOptions:
        loss = check_teacher(tensors, options, layer, settings.autocast_dtype)
    else:
        loss = check_labels(tensors, options, layer)
    return Head(layer, loss, settings, layer.weight.shape[0])


def _chunk_rows(head: Head) -> int:
    (_, weight, _, dtype), loss, settings, classes, _ = head
    features = weight.shape[1]
    # A chunk also copies its hidden states, a few times over at worst.
    row_bytes = pitch_of(classes) * dtype.itemsize + loss.scratch_bytes(classes, dtype)
    row_bytes += 3 * features * real_dtype(dtype).itemsize + 1
    if settings.max_scratch_bytes:
        rows = settings.max_scratch_bytes // row_bytes
    else:
        rows = (_CPU_SCRATCH_BYTES if weight.is_cpu else _DEVICE_SCRATCH_BYTES) // row_bytes
        rows = max(rows, min(features, _FEWEST_ROWS))  # whose logits are no larger than the weight
    return rows - rows % 16 if rows > 128 else rows or 1


class Rows(NamedTuple):
    """Those that the chunks visit."""

    total: int
    most: int  # in one chunk
    all_active: bool  # whether each is known to give a gradient
    visited: Tensor | None = None  # None is all of the batch

    def split(self) -> tuple[int, Sequence[Part]]:
        """Return the size and the parts of the fewest chunks of nearly equal size; at least one."""
        total, most, _, index = self
        if total <= most:
            return total, (index,)
        size = -(-total // -(-total // most))
        size = min(-(-size // 16) * 16, most)
        parts = [slice(start, min(start + size, total)) for start in range(0, total, size)]
        return size, parts if index is None else [index[part] for part in parts]


def select_rows(head: Head) -> tuple[Head, Rows]:
    """Return the rows whose products are worth doing, and the head as it can be split."""
    loss, (total, features), most = head.loss, head.layer.hidden.shape, _chunk_rows(head)
    skips = head.settings.skip_ignored
    if skips and head.layer.hidden.is_cpu:
        is_small = total <= most and total * features * head.classes < _SMALL_MULTIPLY_ADDS
        skips = head.classes > _NARROW_CLASSES and not is_small
    active = active_rows(loss) if skips else None
    index = None if active is None else active.nonzero().squeeze(1)
    if index is None or len(index) == total:
        rows = Rows(total, most, skips)
    else:
        rows = Rows(len(index), most, True, index)
        if isinstance(loss, Labels) and loss.sample_weight is not None:
            _check_targets(loss, head.classes)
    if loss.options.divisor is None and (rows.visited is not None or total > most):
        has_weights = loss.sample_weight is not None or getattr(loss, "weight", None) is not None
        head = head.with_divisor(rows.total * 1.0 if skips and not has_weights else head.divisor())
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
    hidden, weight, _, dtype = head.layer
    real = real_dtype(dtype)
    of_hidden = of_weight = of_bias = of_logits = None
    if wanted[0]:  # ranks add up their parts of it, which 16 bits would blur
        of_hidden = hidden.new_empty(hidden.shape, dtype=real if head.shard else hidden.dtype)
    if wanted[1]:
        is_narrow = is_final and weight.dtype is dtype
        of_weight = weight.new_empty(weight.shape, dtype=dtype if is_narrow else real)
    if wanted[2]:
        of_bias = weight.new_empty(weight.shape[0], dtype=real)
    if wanted[3]:
        of_logits = head.layer.new_buffer(rows)
    if backend is not None:
        for fresh in (of_hidden, of_weight, of_logits):
            if fresh is not None:
                backend.prepare(fresh)
    return Gradients(of_hidden, of_weight, of_bias, of_logits)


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
    if isinstance(part, Tensor):
        of_part = of_hidden.new_empty((len(part), weight.shape[1]))
        products.write_hidden_gradient(of_part, grad, weight)
        (of_hidden.zero_() if first else of_hidden).index_copy_(0, part, of_part)
    else:
        products.write_hidden_gradient(take(of_hidden, part), grad, weight)


def add_up_ranks(head: Head, gradients: Gradients) -> None:
    if head.shard is not None and gradients.hidden is not None:
        dist.all_reduce(gradients.hidden, group=head.shard.group)


def run_chunks(
    head: Head,
    backend: Backend,
    rows: Rows,
    extras: Extras,
    into: Gradients = NO_GRADIENTS,
    grad_output: float | Tensor = 1.0,
    entropy_grad_output: Tensor | None = None,
) -> list[Result]:
    """Return each chunk's result, and fill in the gradients."""
    size, parts = rows.split()
    layer, loss = head.layer.cast(backend), head.loss.ready(backend, size)
    buffer, stride = into.logits, size
    if buffer is None:
        buffer, stride = backend.prepare(layer.new_buffer(size)), 0
    by_row = isinstance(grad_output, Tensor) and grad_output.dim() > 0
    is_forward, results = all(each is None for each in into), []
    for number, part in enumerate(parts):
        hidden = layer.rows(part)
        logits = layer.logits_of(hidden, buffer, number * stride)
        problem: Any = loss.problem(logits, part)
        result = loss.new_result(problem, extras, (hidden.shape[0],), backend.needs_state)
        results.append(result)
        if is_forward:
            backend.run(Launch(Stage.FORWARD, problem, *result))
        else:
            scale = take(grad_output, part) if by_row else grad_output  # type: ignore[type-var]
            backend.run(Launch(Stage.STEP, problem, *result, None, logits, scale))
            if into.weight is not None and not rows.all_active:
                hidden = finite(hidden)
            backpropagate(into, layer.weight, hidden, logits, part, number == 0)
        del problem  # before the next chunk makes its own copy of the targets
    add_up_ranks(head, into)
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
    pairs = zip(result[2:], more[2:], strict=True)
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
