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
from .._log_prob import LogProbOptions, check_index_target
from .layer import TEACHER, Layer, Part, as_layer, check_layer, take
from .products import pitch_of

_SHORT_LIST = 256  # targets that Python looks through faster than torch does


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

    def is_all_active(self) -> bool:
        """Whether the host can see at once that every row gives a gradient."""
        options, target, _, sample_weight = self
        if sample_weight is not None or target.dtype is not torch.int64:
            return sample_weight is None
        is_short = target.is_cpu and target.shape[0] <= _SHORT_LIST
        return is_short and options.ignore_index not in target.tolist()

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

    def ready(self, backend: Backend, rows: int, dtype: torch.dtype) -> Labels:
        return self

    def problem(self, logits: Tensor, part: Part) -> Problem:
        options, target, weight, sample_weight = self
        if target.dtype is not torch.int64:
            target = _probabilities(target, part)
            target = target if target.dtype is logits.dtype else target.to(real_dtype(logits.dtype))
        elif part is not None:
            target = take(target, part)
        if sample_weight is not None:
            sample_weight = take(sample_weight, part)
        return Problem(logits, target, weight, options, sample_weight)

    @staticmethod
    def new_result(
        problem: Problem, extras: Extras, positions: tuple[int], with_state: bool
    ) -> Result:
        return new_result(problem, extras, positions, with_state)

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

    def is_all_active(self) -> bool:
        return self.mask is None and self.sample_weight is None

    def denominator(self, dtype: torch.dtype) -> float | Tensor:
        if self.mask is None:
            return self.layer.hidden.shape[0] * 1.0
        return self.mask.sum(dtype=real_dtype(dtype))

    def scratch_bytes(self, classes: int, dtype: torch.dtype) -> int:
        hidden, _, _, own_dtype = self.layer
        pitch = pitch_of(classes, own_dtype, hidden.device)
        return pitch * own_dtype.itemsize + 2 * hidden.shape[1] * hidden.itemsize

    def ready(self, backend: Backend, rows: int, dtype: torch.dtype) -> Teacher:
        """Return the teacher for chunks of up to so many rows, of a student in this dtype."""
        layer = self.layer.cast(backend)
        buffer = layer.new_buffer(rows, backend)
        return Teacher(self._options(dtype), layer, self.mask, self.sample_weight, buffer)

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
        loss = logits.new_empty(size=shape, dtype=real_dtype(logits.dtype))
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


def _sample_weight(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    return checks.as_reals(tensors["sample_weight"], dtype).flatten()


def check_labels(tensors: Mapping[str, Tensor], options: Options | LogProbOptions) -> None:
    input, target, classes = tensors["input"], tensors["target"], tensors["linear_weight"].shape[0]
    positions = input.shape[:-1]
    checks.check_device("target", target, input.device)
    if isinstance(options, LogProbOptions):
        check_index_target(target, positions)
        options = options.for_kernels()
    checks.check_classes("linear_weight", options.class_total or classes, 0 in positions)
    check_magnitudes(options, input.dtype)
    checks.check_target_shape(target, (*positions, classes), positions, options.ignore_index)
    if "weight" in tensors:
        checks.check_weight(tensors["weight"], classes, input)


def as_labels(
    tensors: Mapping[str, Tensor], options: Options | LogProbOptions, dtype: torch.dtype
) -> Labels:
    target = tensors["target"]
    if not target.is_floating_point():
        target = checks.as_target(target, dtype)
        target = target if target.dim() == 1 else target.flatten()
    return Labels(
        options.for_kernels() if isinstance(options, LogProbOptions) else options,
        target,
        checks.as_reals(tensors["weight"], dtype) if "weight" in tensors else None,
        _sample_weight(tensors, dtype) if "sample_weight" in tensors else None,
    )


def check_teacher(
    tensors: Mapping[str, Tensor], options: DistillationOptions, autocast_dtype: torch.dtype | None
) -> None:
    input, teacher_input = tensors["input"], tensors["teacher_input"]
    checks.check_device("teacher_input", teacher_input, input.device)
    check_layer(tensors, TEACHER, autocast_dtype)
    positions, classes = input.shape[:-1], tensors["linear_weight"].shape[0]
    if teacher_input.shape[:-1] != positions:
        raise ValueError(
            f"teacher_input must have input's positions, {tuple(positions)}, before its features, "
            f"got shape {tuple(teacher_input.shape)}"
        )
    if (own := tensors["teacher_weight"].shape[0]) != classes:
        raise ValueError(
            f"teacher_weight must have linear_weight's {classes} classes, got {own}; if the "
            "vocabularies differ only in padding, slice the larger"
        )
    checks.check_classes("linear_weight", classes, 0 in positions)
    _distillation.check_magnitudes(options, input.dtype)
    if "mask" in tensors:
        _distillation.check_mask(tensors["mask"], positions, input)


def as_teacher(
    tensors: Mapping[str, Tensor],
    options: DistillationOptions,
    dtype: torch.dtype,
    autocast_dtype: torch.dtype | None,
) -> Teacher:
    return Teacher(
        options,
        as_layer(tensors, TEACHER, autocast_dtype),
        tensors["mask"].contiguous().flatten() if "mask" in tensors else None,
        _sample_weight(tensors, dtype) if "sample_weight" in tensors else None,
    )
