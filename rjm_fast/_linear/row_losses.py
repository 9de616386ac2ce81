"""What a head's logits are scored against: labels, or a teacher's own head.

Each has its tensors with one entry a row, and makes a backend's problem for any part of the rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _distillation
from .._backends import counting, distillation_math
from .._backends.distillation import DistillationOptions, DistillationProblem
from .._backends.interface import (
    Backend,
    Extras,
    Options,
    Outputs,
    Problem,
    Result,
    new_result,
    real_dtype,
)
from .._core import checks, formula
from .._core.options import check_magnitudes
from .layer import TEACHER, Layer, Part, check_layer, pitch_of, take


class Labels(NamedTuple):
    """For the RJM family, and for log-probabilities with their entropy."""

    options: Options
    # Contiguous int64 (N), or probabilities (..., C) as the user gave them, since a converted copy
    # would be as large as the logits.
    target: Tensor
    weight: Tensor | None
    sample_weight: Tensor | None

    def counted(self) -> Tensor | None:
        if self.target.dtype is not torch.int64:
            return None
        return counting.counted(self.target, self.options.ignore_index)

    def denominator(self, dtype: torch.dtype) -> float | Tensor:
        if self.target.dtype is not torch.int64:
            return math.prod(self.target.shape[:-1]) * 1.0
        ignore_index, real = self.options.ignore_index, real_dtype(dtype)
        return counting.denominator(self.target, self.weight, ignore_index, real)

    def scratch_bytes(self, classes: int, dtype: torch.dtype) -> int:
        """Return what a row needs besides its logits: its probabilities, gathered and converted."""
        kind = self.target.dtype
        if kind is torch.int64:
            return 0
        real = real_dtype(dtype)
        return classes * (kind.itemsize + (0 if kind in (dtype, real) else real.itemsize))

    def ready(self, backend: Backend, rows: int) -> Labels:
        return self

    def problem(self, logits: Tensor, part: Part) -> Problem:
        options, target, weight, sample_weight = self
        if target.dtype is not torch.int64:
            target = _probabilities(target, part)
            target = target if target.dtype is logits.dtype else target.to(real_dtype(logits.dtype))
        elif part is not None:
            target = take(target, part)
        return Problem(logits, target, weight, options, take(sample_weight, part))

    new_result = staticmethod(new_result)  # type: ignore[misc]

    def formula(self, logits: Tensor, extras: Extras) -> Outputs:
        return formula.evaluate(self.problem(logits, None), extras)


def _probabilities(target: Tensor, part: Part) -> Tensor:
    """Return some rows of (..., C) probabilities, and copy no others."""
    positions = target.shape[:-1]
    if part is None or len(positions) < 2 or target.is_contiguous():
        return take(target.reshape(math.prod(positions), target.shape[-1]), part)
    if isinstance(part, slice):
        part = torch.arange(part.start, part.stop, device=target.device)
    indices = []
    for size in reversed(positions):
        indices.append(part % size)
        part = part // size
    return target[tuple(reversed(indices))]


class Teacher(NamedTuple):
    """For distillation."""

    options: DistillationOptions
    layer: Layer
    mask: Tensor | None
    sample_weight: Tensor | None
    buffer: Tensor | None = None  # for a chunk of its logits

    def counted(self) -> Tensor | None:
        return self.mask

    def denominator(self, dtype: torch.dtype) -> float | Tensor:
        if self.mask is None:
            return self.layer.hidden.shape[0] * 1.0
        return self.mask.sum(dtype=real_dtype(dtype))

    def scratch_bytes(self, classes: int, dtype: torch.dtype) -> int:
        hidden, _, _, own_dtype = self.layer
        return pitch_of(classes) * own_dtype.itemsize + 2 * hidden.shape[1] * hidden.itemsize

    def ready(self, backend: Backend, rows: int) -> Teacher:
        """Return the teacher as it can make the problems of chunks of up to so many rows."""
        layer = self.layer.cast(backend)
        buffer = backend.prepare(layer.new_buffer(rows))
        return Teacher(self._options(layer.dtype), layer, self.mask, self.sample_weight, buffer)

    def _options(self, dtype: torch.dtype) -> DistillationOptions:
        options = self.options
        if options.divisor is None:  # these kernels do not count
            return options._replace(divisor=self.denominator(dtype))
        return options

    def problem(self, logits: Tensor, part: Part) -> DistillationProblem:
        options, layer, mask, sample_weight, buffer = self
        assert buffer is not None
        own = layer.logits_of(layer.rows(part), buffer)
        return DistillationProblem(
            logits, own, options, take(mask, part), take(sample_weight, part)
        )

    @staticmethod
    def new_result(
        problem: DistillationProblem, extras: Extras, positions: tuple[int], with_state: bool
    ) -> Result:
        logits = problem.logits
        shape = () if problem.options.reduce else positions
        loss = logits.new_empty(shape, dtype=real_dtype(logits.dtype))
        entropy = loss.new_empty(positions) if extras.entropy else None
        row_loss = loss.new_empty(positions) if extras.row_loss else None
        return Result(loss, None, None, None, entropy, row_loss)

    def formula(self, logits: Tensor, extras: Extras) -> Outputs:
        options, mask = self._options(logits.dtype), self.mask
        own = F.linear(*self.layer[:3])
        problem = DistillationProblem(logits, own, options, mask, self.sample_weight)
        entropy = distillation_math.entropy(problem) if extras.entropy else None
        return distillation_math.evaluate(problem), None, None, entropy


RowLoss = Labels | Teacher


def active_rows(loss: RowLoss) -> Tensor | None:
    """Return which rows give a loss and a gradient, or None if all must."""
    counted, weights = loss.counted(), loss.sample_weight
    if weights is None:
        return counted
    return weights != 0 if counted is None else counted & (weights != 0)


def _check_sample_weight(tensors: Mapping[str, Tensor]) -> Tensor | None:
    weights, input = tensors.get("sample_weight"), tensors["input"]
    if weights is None:
        return None
    return checks.check_sample_weight(weights, input.shape[:-1], input).flatten()


def check_labels(tensors: Mapping[str, Tensor], options: Options, layer: Layer) -> Labels:
    input, target, weight = tensors["input"], tensors["target"], tensors.get("weight")
    positions, classes = input.shape[:-1], layer.weight.shape[0]
    checks.check_device("target", target, input.device)
    checks.check_classes("linear_weight", options.class_total or classes, 0 in positions)
    check_magnitudes(options, layer.dtype)
    shape, ignore_index = (*positions, classes), options.ignore_index
    if target.is_floating_point():
        checks.check_target_shape(target, shape, positions, ignore_index)
    else:
        target = checks.check_target(target, layer.dtype, shape, positions, ignore_index)
        target = target if len(positions) == 1 else target.flatten()
    if weight is not None:
        weight = checks.check_weight(weight, classes, input)
    return Labels(options, target, weight, _check_sample_weight(tensors))


def check_teacher(
    tensors: Mapping[str, Tensor],
    options: DistillationOptions,
    student: Layer,
    autocast_dtype: torch.dtype | None,
) -> Teacher:
    input, teacher_input, mask = tensors["input"], tensors["teacher_input"], tensors.get("mask")
    checks.check_device("teacher_input", teacher_input, input.device)
    layer = check_layer(tensors, TEACHER, autocast_dtype)
    positions, classes = input.shape[:-1], student.weight.shape[0]
    if teacher_input.shape[:-1] != positions:
        raise ValueError(
            f"teacher_input must have input's positions, {tuple(positions)}, before its features, "
            f"got shape {tuple(teacher_input.shape)}"
        )
    if layer.weight.shape[0] != classes:
        raise ValueError(
            f"teacher_weight must have linear_weight's {classes} classes, got "
            f"{layer.weight.shape[0]}; if the vocabularies differ only in padding, slice the larger"
        )
    checks.check_classes("linear_weight", classes, 0 in positions)
    _distillation.check_magnitudes(options, student.dtype)
    if mask is not None:
        mask = _distillation.check_mask(mask, positions, input).flatten()
    return Teacher(options, layer, mask, _check_sample_weight(tensors))
