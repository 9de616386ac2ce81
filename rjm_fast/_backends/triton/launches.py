"""Turns a `Launch` of the softmax loss into launches of its kernels."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from ..interface import Launch, Options, Plan, Stage, real_dtype
from .arguments import (
    PARTIAL_PLANES,
    CountArguments,
    CountSpec,
    Grid,
    Inputs,
    KernelArguments,
    LossScalars,
    Outputs,
    View,
    is_evenly_smoothed,
    loss_scalars,
)
from .reduction import COUNT_SLOTS, new_workspace, reduction_of
from .scaling import most_programs, scaling_of
from .schedule import KernelForm, ScheduleKey, layout_of, make_schedule
from .signature import TYPE_NAMES, VECTOR_BYTES, Kernel, Runner, address_of
from .tuning import Tuning

_ROWS_PER_COUNTER = 4096
_COUNTER_THREADS = 512
_MOST_LAYOUTS = 1024
_NO_VIEW = View(0, 0, 0, 0, 0)


class _Prepared(NamedTuple):
    """What is the same for all launches of one plan, shape and layout."""

    counting: Kernel | None  # runs first
    kernels: tuple[tuple[Kernel, int], ...]  # each with its number of programs
    # What follows the base in each View, or None for a tensor that is absent.
    logits: tuple[int, ...]
    probabilities: tuple[int, ...] | None
    grad: tuple[int, ...] | None
    rows: int
    inner: int
    classes: int
    grid: Grid
    counters: int
    has_workspace: bool
    partials_size: int


class SoftmaxLauncher:
    """Runs the launches of one plan."""

    def __init__(self, plan: Plan, runner: Runner, tuning: Tuning) -> None:
        self._plan, self._runner, self._tuning = plan, runner, tuning
        self._indexed, self._real = plan.target_dtype is torch.int64, real_dtype(plan.dtype)
        self._double = plan.dtype is torch.float64
        self._reduces = plan.reduce and plan.stage in (Stage.FORWARD, Stage.STEP)
        self._prepared: dict[Hashable, _Prepared] = {}
        self._last_scalars: tuple[Options, int, LossScalars] | None = None

    def launch(self, launch: Launch) -> None:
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
        rows, grid, class_total = (
            prepared.rows,
            prepared.grid,
            options.class_total or prepared.classes,
        )
        inputs = Inputs(
            logits=_view(logits_at, prepared.logits),
            probabilities=_view(target_at, prepared.probabilities),
            target=target_at,
            weight=address_of(weight),
            rows=rows,
            inner=prepared.inner,
            classes=prepared.classes,
            class_start=options.class_start,
            class_total=class_total,
            ignore_index=options.ignore_index,
        )
        outputs = Outputs(
            grad=_view(grad_at, prepared.grad),
            unreduced_loss=0 if options.reduce else address_of(launch.loss),
            state=address_of(launch.state),
            nll=address_of(launch.nll),
            prediction=address_of(launch.prediction),
            entropy=address_of(launch.entropy),
            row_loss=address_of(launch.row_loss),
            sums=address_of(launch.sums),
        )
        loss = launch.loss if self._reduces else None
        workspace = partials = None
        if loss is not None and prepared.has_workspace:
            workspace = new_workspace(loss, grid.tiles)
        if prepared.partials_size:
            partials = logits.new_empty(prepared.partials_size, dtype=self._real)
        reduction = reduction_of(loss, workspace, grid.tiles, prepared.counters)
        # Probability targets count every row; index targets are counted by a kernel.
        divisor = float(rows) if options.divisor is None else options.divisor
        args = KernelArguments(
            inputs=inputs,
            outputs=outputs,
            scalars=self._scalars(options, class_total),
            scaling=scaling_of(sample_weight, divisor, grad_output, guess),
            grad_entropy=address_of(launch.entropy_grad_output),
            grid=grid,
            reduction=reduction,
            partials=address_of(partials),
        )
        if prepared.counting is not None:
            prepared.counting(max(prepared.counters, 1), CountArguments(inputs, reduction))
        for kernel, programs in prepared.kernels:
            kernel(programs, args)

    def _scalars(self, options: Options, class_total: int) -> LossScalars:
        last = self._last_scalars
        if last is not None and last[0] is options and last[1] == class_total:
            return last[2]
        scalars = loss_scalars(options, class_total, self._double)
        if not (scalars.q_at or scalars.ce_weight_at):  # a tensor's address may change
            self._last_scalars = options, class_total, scalars
        return scalars

    def _schedule_key(self, launch: Launch) -> ScheduleKey:
        plan, problem = self._plan, launch.problem
        shape, soft = problem.logits.shape, problem.is_soft()
        backward = plan.stage is Stage.BACKWARD
        return ScheduleKey(
            outer=shape[0],
            classes=shape[1],
            inner=shape[2] if len(shape) == 3 else 1,
            logits=layout_of(problem.logits),
            probabilities=None if self._indexed else layout_of(problem.target),
            grad=None if launch.grad is None else layout_of(launch.grad),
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
        counting, has_workspace, partials_size = None, self._reduces, 0
        if form is KernelForm.BACKWARD:
            most = most_programs(runner.limits, launch.guess is not None)
            kernels = [(row_kernel, min(tiles * splits, most))]
        elif form is KernelForm.SPLIT_K:
            partials_size = PARTIAL_PLANES * splits * rows
            kernels = [
                (runner.kernel("partials", spec), tiles * splits + counters),
                (row_kernel, tiles if key.grad is None else tiles * splits),
            ]
        else:
            kernels, has_workspace = [(row_kernel, tiles)], self._reduces and tiles > 1
            if has_workspace:
                warps = _COUNTER_THREADS // runner.limits.warp_size
                count_spec = CountSpec(TYPE_NAMES[self._real], _COUNTER_THREADS, warps)
                counting = runner.kernel("count", count_spec)
        return _Prepared(
            counting,
            tuple(kernels),
            key.logits[1:],
            key.probabilities and key.probabilities[1:],
            key.grad and key.grad[1:],
            rows,
            key.inner,
            key.classes,
            Grid(tiles, splits, steps),
            counters,
            has_workspace,
            partials_size,
        )


def _view(address: int, layout: tuple[int, ...] | None) -> View:
    return _NO_VIEW if layout is None else View(address & -VECTOR_BYTES, *layout)
