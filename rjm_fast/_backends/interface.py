"""What a backend is given and what it must write.

A *row* is the ``C`` logits at one position. ``csrc/common/row_math.h`` derives every quantity
named here. "Real" is float64 for float64 logits and float32 for all others.
"""

from __future__ import annotations

import abc
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import counting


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
    divisor: float | Tensor | None  # None is the counted weight. It always divides the gradient
    class_start: int = 0  # where these classes start, if they are a shard of a larger set
    class_total: int = 0  # the size of that set; 0 is no shard
    # The state also holds what `Launch.entropy_grad_output` needs, and the entropy must be asked
    # for. Only for index targets without smoothing, and for no shard.
    differentiable_entropy: bool = False


class Problem(NamedTuple):
    """Checked tensors, all on one device."""

    logits: Tensor  # (outer, C) or (outer, C, inner), any strides
    # Contiguous int64 (outer[, inner]), or probabilities shaped like the logits, with any strides
    # and either their dtype or the real one.
    target: Tensor
    weight: Tensor | None  # contiguous real (C)
    options: Options
    # Contiguous real (outer[, inner]). It multiplies each row's loss and gradient. A row of weight
    # 0 gives zeros for both, whatever it holds, but is counted and keeps its state and statistics.
    sample_weight: Tensor | None = None

    def is_soft(self) -> bool:
        """Whether more than one class of a row can have a share of the target."""
        smoothing = self.options.label_smoothing
        # It is a tensor only in a trace, which cannot look.
        return (
            self.target.dtype is not torch.int64 or isinstance(smoothing, Tensor) or smoothing > 0
        )

    def denominator(self) -> Tensor:
        """Return the counted weight, or for a shard of the classes its part of that."""
        logits, target, weight, options, _ = self
        given = target, weight, options.ignore_index, real_dtype(logits.dtype)
        if not options.class_total:
            return counting.denominator(*given)
        classes = range(options.class_start, options.class_start + logits.shape[1])
        return counting.denominator_of_shard(*given, classes, options.class_total)

    def plan(self, launch: Launch) -> Plan:
        logits, target, weight, options, sample_weight = self
        return Plan(
            "softmax",
            launch.stage,
            logits.device,
            logits.dtype,
            target.dtype,
            weight is not None,
            sample_weight is not None,
            options.label_smoothing > 0,
            options.softcap > 0,
            options.reduce,
            launch.prediction is not None,
            launch.entropy is not None,
            options.differentiable_entropy,
            launch.entropy_grad_output is not None,
        )


class Extras(NamedTuple):
    """Which optional values to give for each row. They are 0 where it is ignored."""

    stats: bool = False  # the nll, and the prediction, which ignored rows get too
    entropy: bool = False
    row_loss: bool = False  # the loss before sample_weight


NO_EXTRAS = Extras()


# What users get of a result: the loss, nll, prediction and entropy.
Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class Result(NamedTuple):
    loss: Tensor  # real: 0-d, or (outer[, inner])
    # Flat and real: planes of one value a row (`StatePlane` in call.h), then 1 / divisor, or 0 for
    # a divisor of 0. Ignored rows hold zeros. Rows of sample weight 0 may hold anything.
    state: Tensor | None
    nll: Tensor | None  # real (outer[, inner])
    prediction: Tensor | None  # int64 (outer[, inner]), from class 0 of the whole set
    entropy: Tensor | None  # real (outer[, inner])
    row_loss: Tensor | None  # real (outer[, inner])

    def outputs(self) -> Outputs:
        return self.loss, self.nll, self.prediction, self.entropy


class RowSums(NamedTuple):
    """A row's sums over its classes, which can be combined with those of its other shards."""

    top: Tensor
    pivot_level: Tensor
    pivot_weight: Tensor
    others: Tensor
    tail: Tensor  # unspecified for probability targets
    mass: Tensor
    top_mass: Tensor
    power: Tensor
    complement: Tensor
    distance: Tensor
    plain_mass: Tensor
    plain_distance: Tensor
    moment: Tensor  # 0 unless the entropy is asked for


class Stage(enum.IntEnum):
    FORWARD = 0  # writes loss, state, and whichever extras are given
    BACKWARD = 1  # writes grad from state (and prediction, for probability targets)
    STEP = 2  # both, to the same bits
    SUMS = 3  # writes sums and prediction, and the moment to entropy if that is given


class Plan(NamedTuple):
    """The structure of a launch. Sizes, strides, addresses and numbers come with each `Launch`."""

    loss: str  # each loss has a class of plan of its own, and tuples compare by their fields alone
    stage: Stage
    device: torch.device
    dtype: torch.dtype
    target_dtype: torch.dtype
    has_weight: bool
    has_sample_weight: bool
    smoothed: bool
    capped: bool
    reduce: bool
    has_prediction: bool
    has_entropy: bool
    differentiable_entropy: bool
    has_entropy_gradient: bool


class Launch(NamedTuple):
    """One piece of work, with every output allocated and uninitialised."""

    stage: Stage
    problem: Any  # a `Problem`, or another loss's own
    loss: Tensor | None = None
    state: Tensor | None = None
    nll: Tensor | None = None
    prediction: Tensor | None = None  # always given with probability targets
    entropy: Tensor | None = None
    row_loss: Tensor | None = None
    sums: Tensor | None = None  # contiguous real: the planes of RowSums before the moment
    grad: Tensor | None = None  # like the logits, with its own strides; may be the logits
    grad_output: float | Tensor = 1.0  # a real tensor is 0-d, or contiguous with one value a row
    # BACKWARD only, with a 0-d grad_output. `grad` holds the gradient for this value, so nothing is
    # written to it if the two are equal and not 0.
    guess: float | None = None
    # Contiguous real, one value a row, and never with a guess. `grad` also gets this times the
    # gradient of each row's entropy, but in the rows whose gradient is zero whatever they hold.
    entropy_grad_output: Tensor | None = None


Launcher = Callable[[Launch], None]


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


class Backend(abc.ABC):
    """Compiles a launcher for each plan, and runs launches on them.

    A target out of range raises `IndexError` for CPU tensors. Elsewhere it counts with weight 1,
    and its row gets a NaN loss and gradient. A divisor of 0 gives a NaN loss and a zero gradient.
    No stage reads out of bounds, whatever the targets hold by then.
    """

    name: str
    # Whether its launchers are trusted with CPU targets that nobody has checked.
    takes_unchecked_targets = False
    # Whether backward does next to nothing when `Launch.guess` was right.
    skips_right_guess = True
    # Whether its launches must be given a state to write, even if nothing will read it.
    needs_state = True

    @abc.abstractmethod
    def compile(self, plan: Any) -> Launcher:
        """Return what runs this plan's launches, each of which has at least one logit.

        Raises:
            BackendUnavailableError: It has no kernel for this loss.
        """

    @abc.abstractmethod
    def describe(self) -> str:
        """Return a line for ``rjm-fast info``."""

    def refusal(self, device: torch.device) -> str | None:
        """Return why tensors on `device` cannot be taken, or None if they can."""
        return None

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return an unwritten, contiguous tensor. Its storage need not be resizable."""
        return torch.empty(shape, dtype=dtype, device=device)

    def empty_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Do as `empty`, with the strides that ``torch.empty_like`` gives."""
        return torch.empty_like(tensor, dtype=dtype)

    @functools.cached_property
    def launchers(self) -> dict[Any, Launcher]:
        return {}

    def launcher(self, launch: Launch) -> Launcher:
        """Return what runs this launch, and any other with its plan that is as empty or not."""
        problem = launch.problem
        if not problem.logits.numel():
            return _run_empty
        plan = problem.plan(launch)
        launcher = self.launchers.get(plan)
        if launcher is None:
            launcher = self.launchers[plan] = self.compile(plan)
        if self.takes_unchecked_targets or not (problem.logits.is_cpu and isinstance(plan, Plan)):
            return launcher
        return functools.partial(_check_targets_first, launcher)

    def run(self, launch: Launch) -> None:
        self.launcher(launch)(launch)

    def forward(
        self, problem: Problem, extras: Extras = NO_EXTRAS, out: Result | None = None
    ) -> Result:
        """Return the loss, and the row statistics from which `backward` works."""
        result = out or new_result(problem, extras)
        self.run(Launch(Stage.FORWARD, problem, *result))
        return result

    def step(
        self,
        problem: Problem,
        grad: Tensor,
        grad_output: float | Tensor = 1.0,
        extras: Extras = NO_EXTRAS,
        out: Result | None = None,
    ) -> Result:
        """Do `forward` and `backward` in one visit to each row."""
        result = out or new_result(problem, extras)
        self.run(Launch(Stage.STEP, problem, *result, None, grad, grad_output))
        return result

    def backward(
        self,
        problem: Problem,
        state: Tensor | None,
        prediction: Tensor | None,
        grad: Tensor,
        grad_output: float | Tensor,
        guess: float | None = None,
    ) -> None:
        """Write the gradient, unless `grad` holds it already: see `Launch.guess`."""
        saved = None, state, None, prediction, None, None, None
        self.run(Launch(Stage.BACKWARD, problem, *saved, grad, grad_output, guess))

    def sums(self, problem: Problem, with_moment: bool = False) -> tuple[Tensor, Tensor]:
        """Return the stacked `RowSums` (unspecified for ignored rows) and the prediction."""
        logits = problem.logits
        prediction = logits.new_empty(positions_of(logits), dtype=torch.int64)
        shape = (len(RowSums._fields), prediction.numel())
        sums = logits.new_empty(shape, dtype=real_dtype(logits.dtype))
        moment = sums[-1] if with_moment else None
        if moment is None:
            sums[-1] = 0.0
        self.run(Launch(Stage.SUMS, problem, prediction=prediction, entropy=moment, sums=sums[:-1]))
        return sums, prediction


def _check_targets_first(launcher: Launcher, launch: Launch) -> None:
    logits, target, _, options, _ = launch.problem
    if target.dtype is torch.int64:
        classes = options.class_total or logits.shape[1]
        counting.check_target_range(target, classes, options.ignore_index)
    launcher(launch)


def _run_empty(launch: Launch) -> None:
    if launch.state is not None and launch.stage is not Stage.BACKWARD:
        launch.state.zero_()
    if launch.loss is not None:
        divisor = launch.problem.options.divisor
        launch.loss.zero_().div_(0.0 if divisor is None else divisor)


def positions_of(logits: Tensor) -> tuple[int, ...]:
    shape = logits.shape
    return (shape[0],) if len(shape) == 2 else (shape[0], shape[2])


def state_size(problem: Problem) -> int:
    planes = 5 if problem.is_soft() or problem.options.differentiable_entropy else 3
    return planes * math.prod(positions_of(problem.logits)) + 1


def new_result(
    problem: Problem,
    extras: Extras,
    positions: tuple[int, ...] | None = None,
    with_state: bool = True,
) -> Result:
    """Allocate a launch's outputs. `positions` is the shape to give one value a row."""
    logits, target, _, options, _ = problem
    if positions is None:
        positions = positions_of(logits)
    # By keyword, torch parses a size in two thirds of the time.
    loss = logits.new_empty(
        size=() if options.reduce else positions, dtype=real_dtype(logits.dtype)
    )
    stats, entropy, row_loss = extras
    with_prediction = stats or target.dtype is not torch.int64
    return Result(
        loss,
        loss.new_empty(state_size(problem)) if with_state else None,
        loss.new_empty(size=positions) if stats else None,
        loss.new_empty(size=positions, dtype=torch.int64) if with_prediction else None,
        loss.new_empty(size=positions) if entropy else None,
        loss.new_empty(size=positions) if row_loss else None,
    )
