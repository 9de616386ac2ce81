"""Turns a `Launch` of the softmax loss into launches of its kernels."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..interface import Launch, Options, Plan, Stage, real_dtype
from .arguments import (
    COUNT_SLOTS,
    PARTIAL_PLANES,
    Grid,
    LossScalars,
    is_evenly_smoothed,
    loss_scalars,
    number_and_address,
    reduction_spec,
)
from .schedule import KernelForm, Layout, ScheduleKey, make_schedule
from .signature import VECTOR_BYTES, Kernel
from .tuning import Tuning

if TYPE_CHECKING:
    from .runners import Runner

_ROWS_PER_COUNTER = 4096
_REDUCTION_THREADS = 512
# A backward that may have nothing to do starts only so many programs, which then loop.
_IDLE_PROGRAMS_PER_PROCESSOR = 16
_MAX_PROGRAMS = 1 << 21  # AMD numbers a grid's threads in 32 bits
_MOST_LAYOUTS = 1024
_NO_VIEW = (0, 0, 0, 0, 0)
_NO_WORKSPACE = (0, 0, 0, 0)


def counting_kernel(runner: Runner, double: bool) -> Kernel:
    spec = reduction_spec(double, _REDUCTION_THREADS, runner.limits.warp_size)
    return runner.kernel("count", spec)


class _Prepared(NamedTuple):
    """What is the same for all launches of one plan, shape and layout."""

    kernels: tuple[tuple[Kernel, int], ...]  # each with its number of programs
    # What follows the base in each View, or None for a tensor that is absent.
    logits: tuple[int, ...]
    probabilities: tuple[int, ...] | None
    grad: tuple[int, ...] | None
    rows: int
    inner: int
    classes: int
    grid: Grid
    workspace_size: int  # in reals


# The options and the number of classes, then what a launch takes from them: the end of `Inputs`,
# the scalars, and the divisor with its address.
_ReadOptions = tuple[Options, int, tuple[int, int, int], LossScalars, float | None, int]


class SoftmaxLauncher:
    """Runs the launches of one plan."""

    def __init__(self, plan: Plan, runner: Runner, tuning: Tuning) -> None:
        self._plan, self._runner, self._tuning = plan, runner, tuning
        self._indexed, self._real = plan.target_dtype is torch.int64, real_dtype(plan.dtype)
        self._double = plan.dtype is torch.float64
        self._reduces = plan.reduce and plan.stage in (Stage.FORWARD, Stage.STEP)
        self._prepared: dict[Hashable, _Prepared] = {}
        self._counter: Kernel | None = None
        self._last_options: _ReadOptions | tuple[None] = (None,)

    def launch(self, launch: Launch) -> None:
        """Every call comes through here, so it is flat, and builds no NamedTuple."""
        logits, target, weight, options, sample_weight = launch.problem
        grad, grad_output, guess = launch.grad, launch.grad_output, launch.guess
        logits_at, target_at = logits.data_ptr(), target.data_ptr()
        grad_at = 0 if grad is None else grad.data_ptr()
        # All that `_prepare` reads from the launch.
        key = (
            logits.shape,
            logits.stride(),
            logits_at % VECTOR_BYTES,
            self._indexed or (target.stride(), target_at % VECTOR_BYTES),
            grad is None or (grad.stride(), grad_at % VECTOR_BYTES),
            # Not from the plan, which a caller keeps while a tensor's smoothing falls to 0.
            is_evenly_smoothed(launch.problem) if options.label_smoothing else None,
            options.divisor is None,
            guess is None,
        )
        prepared = self._prepared.get(key)
        if prepared is None:
            if len(self._prepared) >= _MOST_LAYOUTS:
                self._prepared.clear()
            prepared = self._prepared[key] = self._prepare(launch)
        kernels, of_logits, of_target, of_grad, rows, inner, classes, grid, size = prepared

        read: Any = self._last_options
        if read[0] is not options or read[1] != classes:
            read = self._read_options(options, classes)
        _, _, class_numbers, scalars, divisor, divisor_at = read
        inputs = (
            (logits_at & -VECTOR_BYTES, *of_logits),
            _NO_VIEW if of_target is None else (target_at & -VECTOR_BYTES, *of_target),
            target_at,
            0 if weight is None else weight.data_ptr(),
            rows,
            inner,
            classes,
            *class_numbers,
        )
        loss_at = 0 if launch.loss is None else launch.loss.data_ptr()
        outputs = (
            _NO_VIEW if of_grad is None else (grad_at & -VECTOR_BYTES, *of_grad),
            0 if options.reduce else loss_at,
            loss_at if options.reduce else 0,
            0 if launch.state is None else launch.state.data_ptr(),
            0 if launch.nll is None else launch.nll.data_ptr(),
            0 if launch.prediction is None else launch.prediction.data_ptr(),
            0 if launch.entropy is None else launch.entropy.data_ptr(),
            0 if launch.row_loss is None else launch.row_loss.data_ptr(),
            0 if launch.sums is None else launch.sums.data_ptr(),
        )
        scale, scale_at = number_and_address(grad_output)
        scaling = (
            0 if sample_weight is None else sample_weight.data_ptr(),
            # Probability targets count every row; index targets are counted by a kernel.
            float(rows) if divisor is None else divisor,
            divisor_at,
            scale,
            scale_at,
            1 if scale_at and grad_output.dim() else 0,  # type: ignore[union-attr]
            guess or 0.0,
            0 if launch.entropy_grad_output is None else launch.entropy_grad_output.data_ptr(),
        )
        workspace = _NO_WORKSPACE
        if size:
            # Torch's allocator reuses it in stream order, and knows about graph capture.
            memory = logits.new_empty(size, dtype=self._real)
            first, step = memory.data_ptr(), self._real.itemsize
            losses = first + (COUNT_SLOTS + 1) * step
            partials = losses + grid.tiles * step
            workspace = first, first + step, losses if self._reduces else 0, partials
        args = inputs, outputs, scalars, scaling, grid, workspace
        for kernel, programs in kernels:
            kernel(programs, args)

    def _read_options(self, options: Options, classes: int) -> _ReadOptions:
        total, divisor = options.class_total or classes, options.divisor
        read: Any = (
            options,
            classes,
            (options.class_start, total, options.ignore_index),
            loss_scalars(options, total, self._double),
            *((None, 0) if divisor is None else number_and_address(divisor)),
        )
        if not (read[3].q_at or read[3].ce_weight_at or read[5]):  # a tensor's address may change
            self._last_options = read
        return read

    def _schedule_key(self, launch: Launch) -> ScheduleKey:
        plan, problem = self._plan, launch.problem
        shape, soft = problem.logits.shape, problem.is_soft()
        backward = plan.stage is Stage.BACKWARD
        return ScheduleKey(
            outer=shape[0],
            classes=shape[1],
            inner=shape[2] if len(shape) == 3 else 1,
            logits=_layout(problem.logits),
            probabilities=None if self._indexed else _layout(problem.target),
            grad=None if launch.grad is None else _layout(launch.grad),
            soft=soft,
            weighted=soft and plan.has_weight,
            evenly_smoothed=is_evenly_smoothed(problem),
            capped=plan.capped,
            predicts=plan.has_prediction and not backward,
            with_moment=plan.has_entropy,
            differentiable_entropy=plan.differentiable_entropy,
            with_entropy_gradient=plan.has_entropy_gradient,
            sums_only=plan.stage is Stage.SUMS,
            backward=backward,
        )

    def _prepare(self, launch: Launch) -> _Prepared:
        """Load every kernel before the first is launched, so that a failure changes no tensor."""
        runner = self._runner
        form, spec, key, tiles, splits, steps = make_schedule(
            self._schedule_key(launch), self._tuning, runner.limits
        )
        row_kernel, rows = runner.kernel(form.name.lower(), spec), key.outer * key.inner
        counts = self._reduces and self._indexed and launch.problem.options.divisor is None
        counters = min(-(-rows // _ROWS_PER_COUNTER), COUNT_SLOTS) if counts else 0
        single_program, workspace_size = False, 0
        if form is KernelForm.BACKWARD:
            most = _MAX_PROGRAMS
            if launch.guess is not None:
                most = _IDLE_PROGRAMS_PER_PROCESSOR * runner.limits.processors
            kernels = [(row_kernel, min(tiles * splits, most))]
        elif form is not KernelForm.SPLIT_K and (tiles == 1 or not self._reduces):
            kernels, single_program = [(row_kernel, tiles)], self._reduces
        else:
            workspace_size = COUNT_SLOTS + 1 + tiles
            if form is KernelForm.SPLIT_K:
                kernels = [(runner.kernel("partials", spec), tiles * splits + counters)]
                workspace_size += PARTIAL_PLANES * splits * rows
            else:
                self._counter = self._counter or counting_kernel(runner, self._double)
                kernels = [(self._counter, max(counters, 1))]
            kernels.append((row_kernel, tiles if key.grad is None else tiles * splits))
        return _Prepared(
            tuple(kernels),
            key.logits[1:],
            key.probabilities and key.probabilities[1:],
            key.grad and key.grad[1:],
            rows,
            key.inner,
            key.classes,
            Grid(tiles, splits, steps, counters, int(single_program)),
            workspace_size,
        )


def _layout(tensor: Tensor) -> Layout:
    dtype, strides = tensor.dtype, tensor.stride()
    offset = tensor.data_ptr() % VECTOR_BYTES // dtype.itemsize
    inner_stride = strides[2] if len(strides) == 3 and tensor.shape[2] > 1 else 0
    return Layout(dtype, offset, strides[0], strides[1], inner_stride)
