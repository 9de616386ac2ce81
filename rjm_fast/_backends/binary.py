"""What a backend is given for the binary loss, and what it must write.

``csrc/cpu/losses/binary.cpp`` derives the mathematics. The kernels keep no state. Of a `Launch`
they take ``loss`` (0-d if the options reduce), ``grad``, ``grad_output`` and ``guess``. Whatever is
shaped like the logits may have any strides.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .interface import Launch, Stage

# Those of the weights that kernels read as they are. Logits and targets are floating point.
WEIGHT_DTYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.uint8, torch.bool),
)


class BinaryOptions(NamedTuple):
    reduce: bool  # add the losses up and divide, or keep one a logit
    divisor: float  # it always divides the gradient


class BinaryPlan(NamedTuple):
    loss: str
    stage: Stage
    device: torch.device


class BinaryProblem(NamedTuple):
    """Checked tensors, all on one device. The logits decide what "real" is."""

    logits: Tensor  # of any shape
    target: Tensor  # the same shape, in any floating dtype
    options: BinaryOptions
    # Both broadcast to the logits' shape.
    weight: Tensor | None = None
    pos_weight: Tensor | None = None

    def plan(self, launch: Launch) -> BinaryPlan:
        return BinaryPlan("binary", launch.stage, self.logits.device)


class Operands(NamedTuple):
    """The tensors of a launch that have, or broadcast to, one value a logit."""

    logits: Tensor
    target: Tensor
    weight: Tensor | None
    pos_weight: Tensor | None
    grad_outputs: Tensor | None
    losses: Tensor | None
    grad: Tensor | None


def operands_of(launch: Launch) -> Operands:
    logits, target, options, weight, pos_weight = launch.problem
    given = launch.grad_output
    grad_outputs = given if isinstance(given, Tensor) and given.dim() > 0 else None
    losses = None if options.reduce else launch.loss
    return Operands(logits, target, weight, pos_weight, grad_outputs, losses, launch.grad)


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
