"""What a backend is given and what it must write.

A *row* is the ``C`` logits at one position. ``csrc/common/row_math.h`` derives every quantity
named here. "Real" is float64 for float64 logits and float32 for all others.
"""

from __future__ import annotations

import abc
import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor


class Options(NamedTuple):
    """Checked options. A tensor here is 0-d, real and on the logits' device."""

    ignore_index: int
    label_smoothing: float
    q: float | Tensor
    ce_weight: float | Tensor
    logit_scale: float
    softcap: float  # 0 is off
    z_loss: float
    reduce: bool  # add the rows up and divide, or keep one loss a row
    divisor: float | Tensor | None  # None is the counted weight; 1 when not reducing
    class_start: int = 0  # where these classes start, if they are a slice of a larger set
    class_total: int = 0  # the size of that set; 0 is no slice


class Problem(NamedTuple):
    """Checked tensors, all on one device."""

    logits: Tensor  # (outer, C) or (outer, C, inner), any strides
    # Contiguous int64 (outer[, inner]), or probabilities shaped like the logits, with any strides
    # and either their dtype or the real one.
    target: Tensor
    weight: Tensor | None  # contiguous real (C)
    options: Options

    @property
    def soft(self) -> bool:
        """Whether more than one class of a row can have a share of the target."""
        return self.options.label_smoothing > 0 or self.target.dtype is not torch.int64

    def packed(self) -> Problem:
        """Return the problem with contiguous index targets and weights."""
        logits, target, weight, options = self
        if target.dtype is torch.int64:
            target = target.contiguous()
        return Problem(logits, target, None if weight is None else weight.contiguous(), options)


class Result(NamedTuple):
    loss: Tensor  # real: 0-d, or (outer[, inner])
    # Flat and real: planes of one value a row (top, coefficient, pivot gradient and, if soft, power
    # scale), then 1 / divisor, or 0 for a divisor of 0. Ignored rows hold zeros.
    state: Tensor
    nll: Tensor | None  # real (outer[, inner])
    prediction: Tensor | None  # int64 (outer[, inner]), from class 0 of the whole set


class RowSums(NamedTuple):
    """A row's sums over its classes, which can be merged with those of its other slices."""

    top: Tensor
    pivot_level: Tensor
    pivot_weight: Tensor
    others: Tensor
    mass: Tensor
    power: Tensor
    deficit: Tensor
    distance: Tensor
    plain_mass: Tensor
    plain_distance: Tensor


class Stage(enum.IntEnum):
    FORWARD = 0  # writes loss, state, and nll and prediction where given
    BACKWARD = 1  # writes grad from state (and prediction, for probability targets)
    STEP = 2  # both, to the same bits
    SUMS = 3  # writes sums and prediction


class Launch(NamedTuple):
    """One piece of work on at least one row, with every output allocated and uninitialised."""

    stage: Stage
    problem: Problem
    loss: Tensor | None = None
    state: Tensor | None = None
    nll: Tensor | None = None
    prediction: Tensor | None = None  # always given with probability targets
    sums: Tensor | None = None  # contiguous real (len(RowSums._fields), rows)
    grad: Tensor | None = None  # like the logits, with its own strides; may be the logits
    upstream: float | Tensor = 1.0  # a real tensor is 0-d, or contiguous with one value a row
    skip_unit_upstream: bool = False  # write nothing if the 0-d upstream tensor holds 1


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def check_target_range(target: Tensor, classes: int, ignore_index: int) -> None:
    bad = ((target < 0) | (target >= classes)) & (target != ignore_index)
    if bad.any():
        raise target_range_error(int(target[bad][0]), classes, ignore_index)


def target_range_error(value: int, classes: int, ignore_index: int) -> IndexError:
    return IndexError(
        f"target {value} is out of bounds for {classes} classes: expected a value in "
        f"[0, {classes}) or ignore_index ({ignore_index})"
    )


class Backend(abc.ABC):
    """Allocates the outputs of each stage, and leaves `run` to fill them.

    A target out of range raises `IndexError` for CPU tensors. Elsewhere it counts with weight 1,
    and its row gets a NaN loss and gradient. A divisor of 0 gives a NaN loss and a zero gradient.
    """

    name: str
    # Whether `run` is trusted with CPU targets that nobody has checked.
    takes_unchecked_targets = False

    @abc.abstractmethod
    def run(self, launch: Launch) -> None: ...

    @abc.abstractmethod
    def describe(self) -> str:
        """Return a line for ``rjm-fast info``."""

    def refusal(self, device: torch.device) -> str | None:
        """Return why tensors on `device` cannot be taken, or None if they can."""
        return None

    def prepare(self, fresh: Tensor) -> Tensor:
        """Ready a new, dense tensor for its first write, and return it."""
        return fresh

    def new_gradient(self, logits: Tensor) -> Tensor:
        return self.prepare(torch.empty_like(logits))

    def forward(self, problem: Problem, with_stats: bool = False) -> Result:
        """Return the loss, and the row statistics from which `backward` works."""
        return self._loss(Stage.FORWARD, problem, with_stats, None, 1.0)

    def step(
        self,
        problem: Problem,
        grad: Tensor,
        upstream: float | Tensor = 1.0,
        with_stats: bool = False,
    ) -> Result:
        """Do `forward` and `backward` in one visit to each row."""
        return self._loss(Stage.STEP, problem, with_stats, grad, upstream)

    def backward(
        self,
        problem: Problem,
        state: Tensor,
        prediction: Tensor | None,
        grad: Tensor,
        upstream: float | Tensor,
        holds_unit_gradient: bool = False,
    ) -> None:
        """Write the gradient, unless `grad` holds that for an upstream value of 1 and it is 1."""
        if grad.numel():
            self.run(
                Launch(
                    Stage.BACKWARD,
                    problem,
                    state=state,
                    prediction=prediction,
                    grad=grad,
                    upstream=upstream,
                    skip_unit_upstream=holds_unit_gradient,
                )
            )

    def sums(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Return the stacked `RowSums` (unspecified for ignored rows) and the prediction."""
        logits = problem.logits
        self._check_targets(problem)
        prediction = logits.new_empty(positions_of(logits), dtype=torch.int64)
        shape = (len(RowSums._fields), prediction.numel())
        sums = logits.new_empty(shape, dtype=real_dtype(logits.dtype))
        if prediction.numel():
            self.run(Launch(Stage.SUMS, problem, prediction=prediction, sums=sums))
        return sums, prediction

    def _check_targets(self, problem: Problem) -> None:
        logits, target, _, options = problem
        if not self.takes_unchecked_targets and target.is_cpu and target.dtype is torch.int64:
            check_target_range(target, options.class_total or logits.shape[1], options.ignore_index)

    def _loss(
        self,
        stage: Stage,
        problem: Problem,
        with_stats: bool,
        grad: Tensor | None,
        upstream: float | Tensor,
    ) -> Result:
        self._check_targets(problem)
        result = new_result(problem, with_stats)
        if problem.logits.numel():
            self.run(Launch(stage, problem, *result, None, grad, upstream))
        else:
            result.state.zero_()
            result.loss.zero_()
            divisor = problem.options.divisor
            result.loss.div_(0.0 if divisor is None else divisor)
        return result


def positions_of(logits: Tensor) -> tuple[int, ...]:
    shape = logits.shape
    return (shape[0],) if len(shape) == 2 else (shape[0], shape[2])


def new_result(problem: Problem, with_stats: bool) -> Result:
    logits, target, _, options = problem
    real = real_dtype(logits.dtype)
    positions = positions_of(logits)
    with_prediction = with_stats or target.dtype is not torch.int64
    return Result(
        logits.new_empty(() if options.reduce else positions, dtype=real),
        logits.new_empty((4 if problem.soft else 3) * math.prod(positions) + 1, dtype=real),
        logits.new_empty(positions, dtype=real) if with_stats else None,
        logits.new_empty(positions, dtype=torch.int64) if with_prediction else None,
    )
