"""Turns a `Launch` of the softmax loss into launches of its kernels."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from ..._base.layout import real_dtype
from ..._losses.rjm import Rjm
from ..interface import Launch, Stage
from .arguments import (
    PARTIAL_PLANES,
    CountArguments,
    CountSpec,
    Grid,
    Inputs,
    KernelArguments,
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
    """What is the same for all launches of one kind, shape and layout."""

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
    """Runs the launches of one device."""

    def __init__(self, runner: Runner, tuning: Tuning) -> None:
        self._runner, self._tuning = runner, tuning
        self._prepared = functools.lru_cache(_MOST_LAYOUTS)(self._prepare)

    def launch(self, launch: Launch[Rjm]) -> None:
        problem, result = launch.problem, launch.result
        loss, logits, weighting = problem.loss, problem.logits, problem.weighting
        reduced_loss = result.loss if weighting.reduce else None
        # Probability targets count every row; index targets are counted by a kernel.
        counts = reduced_loss is not None and loss.has_indices() and weighting.divisor is None
        prepared = self._prepared(
            _schedule_key(launch), reduced_loss is not None, counts, weighting.guess is not None
        )
        logits_at, target_at = logits.data_ptr(), loss.target.data_ptr()
        rows, grid, real = prepared.rows, prepared.grid, real_dtype(logits.dtype)
        inputs = Inputs(
            logits=_view(logits_at, prepared.logits),
            probabilities=_view(target_at, prepared.probabilities),
            target=target_at,
            weight=address_of(loss.weight),
            rows=rows,
            inner=prepared.inner,
            classes=prepared.classes,
            class_start=loss.class_start,
            class_total=loss.class_total,
            ignore_index=loss.ignore_index,
        )
        outputs = Outputs(
            grad=_view(address_of(launch.grad), prepared.grad),
            unreduced_loss=0 if weighting.reduce else address_of(result.loss),
            state=address_of(result.state),
            nll=address_of(result.nll),
            prediction=address_of(result.prediction),
            entropy=address_of(result.entropy),
            row_loss=address_of(result.row_loss),
            sums=address_of(launch.sums),
        )
        workspace = partials = None
        if reduced_loss is not None and prepared.has_workspace:
            workspace = new_workspace(reduced_loss, grid.tiles)
        if prepared.partials_size:
            partials = logits.new_empty(prepared.partials_size, dtype=real)
        reduction = reduction_of(reduced_loss, workspace, grid.tiles, prepared.counters)
        args = KernelArguments(
            inputs=inputs,
            outputs=outputs,
            scalars=loss_scalars(loss, real is torch.float64),
            scaling=scaling_of(weighting, rows),
            grad_entropy=address_of(weighting.grad_entropy),
            grid=grid,
            reduction=reduction,
            partials=address_of(partials),
        )
        if prepared.counting is not None:
            prepared.counting(max(prepared.counters, 1), CountArguments(inputs, reduction))
        for kernel, programs in prepared.kernels:
            kernel(programs, args)

    def _prepare(self, given: ScheduleKey, reduces: bool, counts: bool, guessed: bool) -> _Prepared:
        """Load every kernel before the first is launched, so that a failure changes no tensor."""
        runner = self._runner
        form, spec, key, tiles, splits, steps = make_schedule(given, self._tuning, runner.limits)
        row_kernel, rows = runner.kernel(form.name.lower(), spec), key.outer * key.inner
        counters = min(-(-rows // _ROWS_PER_COUNTER), COUNT_SLOTS) if counts else 0
        counting, has_workspace, partials_size = None, reduces, 0
        if form is KernelForm.BACKWARD:
            most = most_programs(runner.limits, guessed)
            kernels = [(row_kernel, min(tiles * splits, most))]
        elif form is KernelForm.SPLIT_K:
            partials_size = PARTIAL_PLANES * splits * rows
            kernels = [
                (runner.kernel("partials", spec), tiles * splits + counters),
                (row_kernel, tiles if key.grad is None else tiles * splits),
            ]
        else:
            kernels, has_workspace = [(row_kernel, tiles)], reduces and tiles > 1
            if has_workspace:
                warps = _COUNTER_THREADS // runner.limits.warp_size
                count_spec = CountSpec(
                    TYPE_NAMES[real_dtype(key.logits.dtype)], _COUNTER_THREADS, warps
                )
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


def _schedule_key(launch: Launch[Rjm]) -> ScheduleKey:
    problem, result, stage = launch.problem, launch.result, launch.stage
    loss, shape = problem.loss, problem.logits.shape
    soft, backward = loss.is_soft(), stage is Stage.BACKWARD
    return ScheduleKey(
        outer=shape[0],
        classes=shape[1],
        inner=shape[2] if len(shape) == 3 else 1,
        logits=layout_of(problem.logits),
        probabilities=None if loss.has_indices() else layout_of(loss.target),
        grad=None if launch.grad is None else layout_of(launch.grad),
        soft=soft,
        weighted=soft and loss.weight is not None,
        evenly_smoothed=soft and is_evenly_smoothed(loss),
        capped=loss.softcap is not None,
        predicts=result.prediction is not None and not backward,
        with_moment=result.entropy is not None,
        differentiable_entropy=loss.differentiable_entropy,
        with_entropy_gradient=problem.weighting.grad_entropy is not None,
        sums_only=stage is Stage.SUMS,
        backward=backward,
    )


def _view(address: int, layout: tuple[int, ...] | None) -> View:
    return _NO_VIEW if layout is None else View(address & -VECTOR_BYTES, *layout)
