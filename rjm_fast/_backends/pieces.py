"""Cuts logits into pieces, which bounds the temporaries of plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .._losses.problem import Problem

# A piece has a dozen temporaries. On a CPU they should fit the cache; elsewhere launches cost more.
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 18, 1 << 24


class Piece(NamedTuple):
    """A block of whole rows. What it takes are views."""

    of_rows: tuple[slice, ...]
    of_logits: tuple[slice, ...]

    def by_row(self, values: Tensor) -> Tensor:
        return values[self.of_rows]

    def by_class(self, values: Tensor) -> Tensor:
        return values[self.of_logits]


def pieces_of(problem: Problem) -> Iterator[Piece]:
    """Yield pieces that cover the logits, cut first where the strides are largest."""
    logits, has_classes = problem.logits, problem.loss.class_dim is not None
    budget = _CPU_ELEMENTS if logits.is_cpu else _DEVICE_ELEMENTS
    row_dims = [dim for dim in range(logits.dim()) if dim != 1 or not has_classes]

    def cut(index: list[slice], elements: int, dims: list[int]) -> Iterator[Piece]:
        if elements <= budget or not dims:
            yield Piece(tuple(index[dim] for dim in row_dims), tuple(index))
            return
        size = logits.shape[dims[0]]
        step = max(1, budget // (elements // size))
        for start in range(0, size, step):
            index[dims[0]] = slice(start, start + step)
            yield from cut([*index], elements // size * step, dims[1:])

    dims = sorted(row_dims, key=logits.stride, reverse=True)
    return cut([slice(None)] * logits.dim(), math.prod(logits.shape), dims)
