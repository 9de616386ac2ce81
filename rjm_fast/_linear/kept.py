"""What a head's forward pass keeps, and how its backward pass finishes the gradients.

Forward works for a grad_output of 1, and keeps the smaller of two things: the gradients of the
layer's inputs, which backward scales, or that of its "logits", which backward takes through the
layer. Either way there are three matrix products. If it keeps neither, backward runs the chunks
again. A sampled head has its samples in place of the logits' gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from .._backends.interface import Backend
from .._base.layout import in_dtype, real_dtype
from .._losses.weighting import zeroed
from .._ops.form import Gradients
from . import gradients, products, sampled
from .head import Chunk, Head
from .layer import STUDENT
from .offsets import VALUES
from .sparse import Samples
from .visit import Visit, scratch_bytes

KEPT = (*STUDENT, VALUES, "logits", "sample_ids", "sample_values")


def choose(head: Head, rows: int, holds: Callable[[Any], bool] = bool) -> list[str]:
    """Return which gradients forward should keep, if it visits so many rows.

    `holds` decides a comparison of sizes, which in a trace may be symbolic.
    """
    # Each of a row's values has its own grad_output, which is then no mere factor.
    if head.problem.loss.values_of_a_row():
        return []
    kept = _choose_for_layer(head, rows, holds)
    return [*kept, VALUES] if kept and VALUES in head.call.wanted else kept


def _choose_for_layer(head: Head, rows: int, holds: Callable[[Any], bool]) -> list[str]:
    layer, classes = head.layer, head.classes
    wanted = [name for name in STUDENT if name in head.call.wanted]
    # Float16 gradients underflow without the GradScaler's grad_output.
    underflows = torch.float16 in (layer.dtype, layer.hidden.dtype)
    if not wanted or (underflows and not head.samples):
        return []
    # Only the hidden states' gradient keeps the rows apart, for each row's own grad_output.
    can_finish = not underflows and (head.problem.weighting.reduce or wanted == ["input"])
    features = layer.hidden.shape[1]
    by_class = features * ("linear_weight" in wanted) + ("linear_bias" in wanted)
    input_bytes = classes * by_class * real_dtype(layer.dtype).itemsize
    input_bytes += head.rows * features * layer.hidden.itemsize * ("input" in wanted)
    row_bytes, limit = classes * layer.logits_dtype.itemsize, head.call.options["max_scratch_bytes"]
    if head.samples:
        sample_bytes = sampled.nbytes(head, rows)
        is_smaller = holds(sample_bytes <= input_bytes)
        fits = holds(2 * sample_bytes <= scratch_bytes(head))
        if (is_smaller and (fits or limit is None)) or (fits and not can_finish):
            return ["sample_ids", "sample_values"]
    elif holds(rows * row_bytes <= input_bytes):
        if limit is None or holds(rows * row_bytes <= limit):
            # Doing this product now saves a second cast of the weight.
            is_cast = layer.weight.dtype is not layer.dtype
            at_once = "input" in wanted and is_cast and holds(classes > features)
            return ["input", "logits"] if at_once else ["logits"]
        if holds(head.rows * row_bytes <= input_bytes):  # more than unfused torch would keep
            return []
    return wanted if can_finish else []


def allocate(head: Head, names: Collection[str], rows: int, backend: Backend | None) -> Gradients:
    found = gradients.new_gradients(head, names, backend)
    if "logits" in names:
        found["logits"] = head.layer.new_buffer(rows, backend)
    if "sample_values" in names:
        found["sample_ids"], found["sample_values"] = sampled.allocate(head, rows, backend)
    return found


class Scale:
    """Applies a grad_output to what forward kept.

    A row that gives no gradient must stay zero, even if grad_output is infinite.
    """

    def __init__(self, head: Head, visit: Visit | None, grad_output: Tensor, eager: bool) -> None:
        self._factor: Tensor | None = grad_output  # None is 1
        self._silent = None
        if eager and grad_output.is_cpu and not grad_output.dim():
            value = grad_output.item()
            if math.isfinite(value):
                self._factor = None if value == 1 else grad_output
                return
        all_active = visit is not None and visit.only_active and visit.rows is None
        self._silent = head.problem.silent(None if all_active else head.problem.active())
        if isinstance(head.rows, int) and head.rows == 0:
            self._factor = None

    def by_row(self, chunk: Chunk | None = None) -> Tensor | None:
        """Return the factor for some rows, or for all: 0-d, or one value a row."""
        if self._factor is None:
            return None
        factor = zeroed(self._factor, self._silent)
        return chunk.by_row(factor) if chunk is not None and factor.dim() else factor

    def shared(self) -> Tensor | None:
        """Return the factor for a sum over the rows."""
        if self._factor is None or self._silent is None:
            return self._factor
        return zeroed(self._factor, self._silent.all())


def _times(values: Tensor, factor: Tensor | None, dtype: torch.dtype, in_place: bool) -> Tensor:
    if factor is None:
        return in_dtype(values, dtype)
    # With no dimension, a GPU would round the factor to the 16 bits of what it multiplies.
    factor = factor.unsqueeze(-1)
    if not in_place:
        return (values * factor).to(dtype)
    if values.dtype is dtype or values.is_cpu:  # where converting too would cost a temporary
        return values.mul_(factor).to(dtype)
    return torch.mul(values, factor, out=torch.empty_like(values, dtype=dtype))


def scale_inputs(head: Head, kept: Gradients, scale: Scale, in_place: bool) -> Gradients:
    """Return those of the inputs' gradients that forward kept, each in its input's dtype."""
    layer, found = head.layer, {}
    for name, tensor in zip(STUDENT, (layer.hidden, layer.weight, layer.bias), strict=True):
        if name in kept and tensor is not None:
            factor = scale.by_row() if name == "input" else scale.shared()
            found[name] = _times(kept[name], factor, tensor.dtype, in_place)
    if VALUES in kept:
        found[VALUES] = _times(kept[VALUES], scale.by_row(), kept[VALUES].dtype, in_place)
    return found


def from_logits(
    head: Head,
    backend: Backend,
    visit: Visit,
    grad: Tensor,
    scale: Scale,
    into: Gradients,
    in_place: bool,
) -> None:
    """Take the kept gradient of the logits through the layer."""
    layer = head.layer.cast(backend) if "input" in into else head.layer
    (classes, features), chunk = layer.weight.shape, Chunk(visit.rows, visit.total, grad.dtype)
    grad, hidden, factor = grad[: visit.total, :classes], layer.hidden, scale.by_row(chunk)
    if classes <= features or "linear_bias" in into:  # the factor goes on the narrower side
        grad, factor = _times(grad, factor, grad.dtype, in_place), None

    def weight_factor(silent: Tensor | None) -> Tensor:
        own = gradients.without_silent(in_dtype(chunk.by_row(hidden), layer.dtype), silent, chunk)
        return _times(own, factor, own.dtype, in_place=False)

    total, silent = into.get("linear_weight"), None
    # A CPU can look for a NaN afterwards, which saves a narrow head a copy of its hidden states.
    looks_afterwards = grad.is_cpu and not visit.only_active
    if total is not None and not looks_afterwards:
        silent = gradients.silent_rows(head, visit)
    of_rows = hidden if total is None else weight_factor(silent)
    gradients.backpropagate(into, grad, of_rows, layer.weight, chunk, first=True)
    if looks_afterwards and total is not None and math.isnan(total.sum()):
        of_rows = weight_factor(gradients.silent_rows(head, visit))
        products.add_weight_gradient(total, grad, of_rows, first=True)
    if factor is not None and "input" in into:
        _times(into["input"], scale.by_row(), into["input"].dtype, in_place=True)
    gradients.add_up_ranks(head, into)


def from_samples(
    head: Head, visit: Visit, samples: Samples, scale: Scale, into: Gradients, in_place: bool
) -> None:
    """Take the kept samples through the layer. Their products need no cast of it."""
    layer, chunks = head.layer, visit.chunks(head)
    for number, chunk in enumerate(chunks):
        part = samples.rows(number * chunks[0].size, chunk.size)
        values = _times(part.values, scale.by_row(chunk), part.values.dtype, in_place)
        grad, hidden = part._replace(values=values), chunk.by_row(layer.hidden)
        gradients.backpropagate(into, grad, hidden, layer.weight, chunk, number == 0)
    gradients.add_up_ranks(head, into)
