"""How the binary loss's kernels walk through tensors that may each have strides of their own."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._losses.binary import Binary
from .interface import Launch


class Operands(NamedTuple):
    """The tensors of a launch that have, or broadcast to, one value a logit."""

    logits: Tensor
    target: Tensor
    weight: Tensor | None
    pos_weight: Tensor | None
    grad_outputs: Tensor | None
    losses: Tensor | None
    grad: Tensor | None


def operands_of(launch: Launch[Binary]) -> Operands:
    problem = launch.problem
    loss, given = problem.loss, problem.weighting.grad_output
    return Operands(
        logits=problem.logits,
        target=loss.target,
        weight=loss.weight,
        pos_weight=loss.pos_weight,
        grad_outputs=given if isinstance(given, Tensor) and given.dim() > 0 else None,
        losses=None if problem.weighting.reduce else launch.result.loss,
        grad=launch.grad,
    )


class Walk(NamedTuple):
    """How an operand is indexed, when the elements are counted in the logits' order in memory."""

    dtype: torch.dtype
    # Sizes and strides, the fastest first. When they run out, the operand starts again.
    dimensions: tuple[tuple[int, int], ...]


Layout = tuple[tuple[torch.dtype, torch.Size, tuple[int, ...]] | None, ...]


def layout_of(operands: Operands) -> Layout:
    return tuple([x if x is None else (x.dtype, x.shape, x.stride()) for x in operands])


@functools.lru_cache(maxsize=256)
def walks_of(layout: Layout) -> tuple[Walk | None, ...]:
    """Return each operand's walk, in as few dimensions as its own strides allow."""
    assert layout[0] is not None
    _, shape, logit_strides = layout[0]
    # Counted from the end, where broadcasting aligns them.
    order = [dim for dim in range(-len(shape), 0) if shape[dim] > 1]
    order.sort(key=lambda dim: logit_strides[dim] or math.inf)

    def walk(dtype: torch.dtype, own_shape: torch.Size, strides: tuple[int, ...]) -> Walk:
        merged: list[tuple[int, int]] = []
        for dim in order:
            stride = strides[dim] if -dim <= len(own_shape) and own_shape[dim] > 1 else 0
            if merged and stride == merged[-1][0] * merged[-1][1]:
                merged[-1] = merged[-1][0] * shape[dim], merged[-1][1]
            else:
                merged.append((shape[dim], stride))
        if len(merged) > 1 and merged[-1][1] == 0:
            merged.pop()
        return Walk(dtype, tuple(merged) or ((1, 1),))

    return tuple(each and walk(*each) for each in layout)
