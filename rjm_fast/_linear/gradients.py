"""Takes the gradient of some rows' logits back through a head's layer."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._backends.interface import Backend
from .._base.layout import real_dtype
from .._ops.form import Gradients
from . import products, sparse
from .head import Chunk, Head
from .layer import new_tensor
from .offsets import VALUES
from .visit import Visit


def new_gradients(
    head: Head, names: Collection[str], backend: Backend | None, is_final: bool = False
) -> Gradients:
    """Allocate them. The weight's is float32 or wider, unless one product gives its final value."""
    layer, found = head.layer, {}
    hidden, weight, real = layer.hidden, layer.weight, real_dtype(layer.dtype)
    if "input" in names:
        # Ranks add up their parts of it, which 16 bits would blur.
        dtype = hidden.dtype if head.call.shard is None else real
        found["input"] = new_tensor(hidden.shape, dtype, hidden, backend)
    if "linear_weight" in names:
        dtype = layer.dtype if is_final and weight.dtype is layer.dtype else real
        found["linear_weight"] = new_tensor(weight.shape, dtype, weight, backend)
    if "linear_bias" in names:
        found["linear_bias"] = weight.new_empty(weight.shape[:1], dtype=real)
    if VALUES in names and head.offsets is not None:
        found[VALUES] = weight.new_empty(head.offsets.values.shape, dtype=real)
    return found


def silent_rows(head: Head, visit: Visit) -> Tensor | None:
    """Return which rows of the batch are visited and give no gradient, if any may."""
    return head.problem.silent(None if visit.only_active else head.problem.active())


def without_silent(hidden: Tensor, silent: Tensor | None, chunk: Chunk) -> Tensor:
    """Clear the rows whose zero gradient, times a NaN, would make the weight's gradient NaN."""
    return hidden if silent is None else hidden.masked_fill(chunk.by_row(silent).unsqueeze(1), 0.0)


def backpropagate(
    into: Gradients,
    grad: Tensor | sparse.Samples,
    hidden: Tensor,
    weight: Tensor,
    chunk: Chunk,
    first: bool,
) -> None:
    """Add a chunk's part to each gradient. The first chunk does not read them."""
    kind: Any = products if isinstance(grad, Tensor) else sparse
    if "linear_bias" in into:
        kind.add_bias_gradient(into["linear_bias"], grad, first)
    if "linear_weight" in into:
        kind.add_weight_gradient(into["linear_weight"], grad, hidden, first)
    if "input" not in into:
        return
    total = into["input"]
    if isinstance(chunk.rows, Tensor):
        part = total.new_empty((chunk.size, weight.shape[1]))
        kind.write_hidden_gradient(part, grad, weight)
        chunk.write(total, part, first)
    else:
        kind.write_hidden_gradient(chunk.by_row(total), grad, weight)


def add_up_ranks(head: Head, gradients: Gradients) -> None:
    for name in ("input", VALUES):  # to which every shard of the classes adds
        if head.call.shard is not None and name in gradients:
            dist.all_reduce(gradients[name], group=head.call.shard.group)
