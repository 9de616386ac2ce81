"""What the fallbacks of the binary and distillation losses share: they work a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

Piece = tuple[slice, ...]

# A piece has a dozen temporaries. On a CPU they should fit the cache; elsewhere launches cost more.
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 17, 1 << 23


def pieces_of(logits: Tensor, whole_dim: int | None = None) -> Iterator[Piece]:
    """Yield indices that cover the logits, and cut any dimension but `whole_dim`."""
    budget = _CPU_ELEMENTS if logits.is_cpu else _DEVICE_ELEMENTS
    dims = sorted(set(range(logits.dim())) - {whole_dim}, key=logits.stride, reverse=True)

    def cut(piece: list[slice], elements: int, dims: list[int]) -> Iterator[Piece]:
        if elements <= budget or not dims:
            yield tuple(piece)
            return
        size = logits.shape[dims[0]]
        step = max(1, budget // (elements // size))
        for start in range(0, size, step):
            piece[dims[0]] = slice(start, start + step)
            yield from cut([*piece], elements // size * step, dims[1:])

    return cut([slice(None)] * logits.dim(), math.prod(logits.shape), dims)


def divide(total: Tensor, divisor: float | Tensor) -> Tensor:
    """Return a reduced loss, which is NaN for a divisor of 0."""
    divisor = total.new_zeros(()) + divisor
    empty = divisor == 0
    return (total / divisor.masked_fill(empty, 1.0)).masked_fill(empty, torch.nan)
