"""What a head's forward pass keeps, and how its backward pass finishes the gradients.

Forward works for a grad_output of 1, and keeps the smaller of two things: the gradients of the
layer's inputs, which backward scales, or that of its logits, which backward takes through the
layer. Either way there are three matrix products. If it keeps neither, backward runs the chunks
again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.interface import Backend, Extras, real_dtype
from . import chunks, products
from .chunks import Gradients, Head, Rows, Wanted
from .layer import take
from .row_losses import Labels, active_rows

NOTHING: Wanted = (False, False, False, False)


def choose_kept(
    head: Head, needed: Wanted, rows: int, holds: Callable[[Any], bool] = bool
) -> Wanted:
    """Return which `Gradients` forward should keep, given which of the first three are needed.

    `holds` decides a comparison of sizes, which in a trace may be symbolic.
    """
    (hidden, weight, _, dtype), loss, settings, classes, _ = head
    # Float16 gradients underflow without the GradScaler's grad_output.
    if dtype is torch.float16 or hidden.dtype is torch.float16:
        return NOTHING
    of_hidden, of_weight, of_bias = needed[:3]
    if not (of_hidden or of_weight or of_bias):
        return NOTHING
    total, features = hidden.shape
    of_class = (features if of_weight else 0) + (1 if of_bias else 0)
    of_inputs = classes * of_class * real_dtype(dtype).itemsize
    of_inputs += total * features * hidden.itemsize if of_hidden else 0
    row_bytes, limit = classes * dtype.itemsize, settings.max_scratch_bytes
    if holds(rows * row_bytes <= of_inputs):
        if limit is None or holds(rows * row_bytes <= limit):
            # Doing this product now saves a second cast of the weight.
            at_once = of_hidden and weight.dtype is not dtype and holds(classes > features)
            return at_once, False, False, True
        if holds(total * row_bytes <= of_inputs):  # they would be more than unfused torch keeps
            return NOTHING
    # Only the hidden states' gradient keeps the rows apart, for each row's own grad_output.
    if not loss.options.reduce and (of_weight or of_bias):
        return NOTHING
    return of_hidden, of_weight, of_bias, False


def _masked(
    head: Head, grad_output: Tensor, all_active: bool, eager: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the factor for what forward kept, or None for 1, and the rows to apply it to.

    A row that gives no gradient must stay zero, even if grad_output is infinite.
    """
    if eager and grad_output.is_cpu and grad_output.dim() == 0:
        value = grad_output.item()
        if math.isfinite(value):
            return None if value == 1 else grad_output, None
    loss = head.loss
    has_class_weights = getattr(loss, "weight", None) is not None
    divisor = head.divisor() if has_class_weights else loss.options.divisor
    if isinstance(divisor, Tensor):
        grad_output = torch.where(divisor != 0, grad_output, 0.0)
    elif divisor == 0:
        grad_output = torch.zeros_like(grad_output)
    rows = head.layer.hidden.shape[0]
    if isinstance(rows, int) and rows == 0:
        return None, None
    return grad_output, None if all_active else active_rows(loss)


def _times(values: Tensor, factor: Tensor, dtype: torch.dtype, in_place: bool) -> Tensor:
    # With no dimension, a GPU would round the factor to the 16 bits of what it multiplies.
    factor = factor.unsqueeze(-1)
    if not in_place:
        return (values * factor).to(dtype)
    if values.dtype is dtype or values.is_cpu:  # where converting too would cost a temporary
        return values.mul_(factor).to(dtype)
    return torch.mul(values, factor, out=torch.empty_like(values, dtype=dtype))


def scale_kept(
    head: Head, rows: Rows | None, kept: Gradients, grad_output: Tensor, eager: bool
) -> Gradients:
    """Return those of the inputs' gradients that forward kept. If eager, it changes them."""
    all_active = rows is not None and rows.all_active and rows.visited is None
    factor, active = _masked(head, grad_output, all_active, eager)
    found = list(kept[:3])
    for at, (gradient, tensor) in enumerate(zip(found, head.layer[:3], strict=True)):
        if gradient is None or tensor is None:
            continue
        if factor is None:
            found[at] = gradient.to(tensor.dtype)
        elif active is None:
            found[at] = _times(gradient, factor, tensor.dtype, eager)
        else:
            own = torch.where(active.any() if at else active, factor, 0.0)
            found[at] = _times(gradient, own, tensor.dtype, eager)
    return Gradients(*found)


def finish(
    head: Head,
    backend: Backend,
    rows: Rows | None,
    kept: Tensor | None,
    grad_output: Tensor,
    entropy_grad_output: Tensor | None,
    wanted: Wanted,
    may_overwrite: bool,
) -> tuple[Tensor | None, ...]:
    """Return the inputs' gradients, from that of the logits if it was kept, or from new logits."""
    if rows is None:
        head, rows = chunks.select_rows(head)
    is_final = kept is not None or rows.total <= rows.most
    into = chunks.new_gradients(head, wanted, 0, backend, is_final)
    if kept is None:
        _recompute(head, backend, rows, grad_output, entropy_grad_output, into)
    else:
        _from_logits(head, backend, rows, kept, grad_output, into, may_overwrite)
    return into[:3] if head.layer.dtype.itemsize > 2 else in_own_dtypes(head, into)


def in_own_dtypes(head: Head, gradients: Gradients) -> tuple[Tensor | None, ...]:
    pairs = zip(gradients[:3], head.layer[:3], strict=True)
    return tuple(x if x is None or like is None else x.to(like.dtype) for x, like in pairs)


def _from_logits(
    head: Head,
    backend: Backend,
    rows: Rows,
    grad: Tensor,
    grad_output: Tensor,
    into: Gradients,
    may_overwrite: bool,
) -> None:
    (of_hidden, of_weight, of_bias, _), (total, _, all_active, index) = into, rows
    layer = head.layer if of_hidden is None else head.layer.cast(backend)
    classes, features = layer.weight.shape
    if grad.shape != (total, classes):
        grad = grad[:total, :classes]
    factor, active = _masked(head, grad_output, all_active and index is None, True)
    of_visited = None
    if factor is not None:
        factor = factor if active is None else torch.where(active, factor, 0.0)
        of_visited = take(factor, index) if factor.dim() else factor
        if classes <= features or of_bias is not None:  # it goes on the narrower side
            grad = _times(grad, of_visited, grad.dtype, may_overwrite)
            factor = of_visited = None

    hidden, looks_for_nan = layer.hidden, False
    if of_weight is not None:
        hidden = layer.rows(index)
        # A CPU can look afterwards, which saves a copy of the hidden states.
        looks_for_nan = not all_active and grad.is_cpu and factor is None
        if not (all_active or looks_for_nan):
            hidden = chunks.finite(hidden)
        if of_visited is not None:
            hidden = _times(hidden, of_visited, hidden.dtype, False)
    chunks.backpropagate(into, layer.weight, hidden, grad, index, True)
    if looks_for_nan and of_weight is not None and math.isnan(of_weight.sum()):
        products.add_weight_gradient(of_weight, grad, chunks.finite(hidden), True)
    if factor is not None and of_hidden is not None:
        _times(of_hidden, factor, of_hidden.dtype, True)
    if head.shard:
        chunks.add_up_ranks(head.shard, into)


def _recompute(
    head: Head,
    backend: Backend,
    rows: Rows,
    grad_output: Tensor,
    of_entropy: Tensor | None,
    into: Gradients,
) -> None:
    if of_entropy is not None:
        of_entropy = of_entropy.contiguous()
    elif isinstance(head.loss, Labels):  # an entropy that went unused costs nothing
        options = head.loss.options._replace(differentiable_entropy=False)
        head = head._replace(loss=head.loss._replace(options=options))
    extras = Extras(entropy=of_entropy is not None)
    chunks.run_chunks(head, backend, rows, extras, into, (grad_output.contiguous(), of_entropy))
