"""Turns a `Launch` into kernel launches on one device."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..interface import Launch, Stage, real_dtype
from .arguments import (
    COUNT_SLOTS,
    PARTIAL_PLANES,
    VECTOR_BYTES,
    Grid,
    Inputs,
    KernelArguments,
    LossScalars,
    Outputs,
    Scaling,
    View,
    Workspace,
    is_evenly_smoothed,
    loss_scalars,
    number_and_address,
    reduction_spec,
)
from .schedule import KernelForm, Layout, Schedule, ScheduleKey, make_schedule
from .tuning import Tuning

if TYPE_CHECKING:
    from .runners import Launcher, Runner

_ROWS_PER_COUNTER = 4096
_REDUCTION_THREADS = 512
# A backward that may have nothing to do starts only so many programs, which then loop.
_IDLE_PROGRAMS_PER_PROCESSOR = 16
_MAX_PROGRAMS = 1 << 21  # AMD numbers a grid's threads in 32 bits
_NO_VIEW = View(0, 0, 0, 0, 0)
_NO_WORKSPACE = Workspace(0, 0, 0, 0)


class _LoadedKernels(NamedTuple):
    schedule: Schedule
    rows: Launcher
    partials: Launcher | None  # split-K runs this one first


class _Prepared(NamedTuple):
    """What is the same for all launches that share their notes, stage and alignment."""

    kernels: tuple[tuple[Launcher, int], ...]  # each with its number of programs
    layouts: tuple[Any, ...]  # what follows the base in the logits', target's and gradient's View
    sizes: tuple[int, ...]  # what follows the addresses in Inputs
    scalars: LossScalars
    divisor: tuple[float, int]
    grid: Grid
    workspace_size: int  # in reals


class Queue:
    """Launches on one runner, and remembers its schedules and kernels."""

    def __init__(self, runner: Runner, tuning: Tuning) -> None:
        self._runner, self._tuning = runner, tuning
        self._launcher = functools.cache(runner.launcher)
        self._loaded = functools.lru_cache(maxsize=1024)(self._load)
        self.counter = functools.cache(self._counter)

    def _counter(self, double: bool) -> Launcher:
        spec = reduction_spec(double, _REDUCTION_THREADS, self._runner.limits.warp_size)
        return self._launcher("count", spec)

    def _load(self, shape: torch.Size, *placements: Any, **features: bool) -> _LoadedKernels:
        logits, probabilities, grad = (x and _layout(shape, *x) for x in placements)
        inner = shape[2] if len(shape) == 3 else 1
        key = ScheduleKey(shape[0], shape[1], inner, logits, probabilities, grad, **features)
        schedule = make_schedule(key, self._tuning, self._runner.limits)
        split_k = schedule.form is KernelForm.SPLIT_K
        return _LoadedKernels(
            schedule,
            self._launcher(schedule.form.name.lower(), schedule.spec),
            self._launcher("partials", schedule.spec) if split_k else None,
        )

    def submit(self, launch: Launch) -> None:
        logits, target, weight, options, _ = launch.problem
        logits_at, target_at, grad_at = logits.data_ptr(), target.data_ptr(), _address(launch.grad)
        kernels, layouts, sizes, scalars, divisor, grid, workspace_size = self._prepare(launch)
        logits_view, target_view = _view(logits_at, layouts[0]), _view(target_at, layouts[1])
        workspace = _NO_WORKSPACE
        if workspace_size:
            real = real_dtype(logits.dtype)
            memory = logits.new_empty(workspace_size, dtype=real)
            reduces = options.reduce and launch.loss is not None
            workspace = _workspace(memory.data_ptr(), real.itemsize, grid.tiles, reduces)
        inputs = Inputs(logits_view, target_view, target_at, _address(weight), *sizes)
        outputs, scaling = _outputs(launch, _view(grad_at, layouts[2])), _scaling(launch, divisor)
        args = KernelArguments(inputs, outputs, scalars, scaling, grid, workspace)
        for run, programs in kernels:
            run(programs, args)

    def _prepare(self, launch: Launch) -> _Prepared:
        problem, grad = launch.problem, launch.grad
        logits, target, options = problem.logits, problem.target, problem.options
        indexed, soft = target.dtype is torch.int64, problem.is_soft()
        backward, double = launch.stage is Stage.BACKWARD, logits.dtype is torch.float64
        schedule, run_rows, run_partials = self._loaded(
            logits.shape,
            _placement(logits),
            None if indexed else _placement(target),
            None if grad is None else _placement(grad),
            soft=soft,
            weighted=soft and problem.weight is not None,
            evenly_smoothed=is_evenly_smoothed(problem),
            capped=options.softcap > 0,
            predicts=launch.prediction is not None and not backward,
            with_moment=launch.entropy is not None,
            sums_only=launch.sums is not None,
            backward=backward,
        )
        key, tiles, splits, steps = schedule[2:]
        rows, class_total = key.outer * key.inner, options.class_total or key.classes
        reduces = options.reduce and launch.loss is not None
        counts = reduces and indexed and options.divisor is None
        counters = min(-(-rows // _ROWS_PER_COUNTER), COUNT_SLOTS) if counts else 0
        single_program, workspace_size = False, 0
        if backward:
            most = _MAX_PROGRAMS
            if launch.guess is not None:
                most = _IDLE_PROGRAMS_PER_PROCESSOR * self._runner.limits.processors
            kernels = [(run_rows, min(tiles * splits, most))]
        elif run_partials is None and (tiles == 1 or not reduces):
            kernels, single_program = [(run_rows, tiles)], reduces
        else:
            workspace_size = COUNT_SLOTS + 1 + tiles
            if run_partials is None:
                kernels = [(self.counter(double), max(counters, 1))]
            else:
                kernels = [(run_partials, tiles * splits + counters)]
                workspace_size += PARTIAL_PLANES * splits * rows
            kernels.append((run_rows, tiles if grad is None else tiles * splits))
        return _Prepared(
            tuple(kernels),
            tuple(x and x[1:] for x in (key.logits, key.probabilities, key.grad)),
            (rows, key.inner, key.classes, options.class_start, class_total, options.ignore_index),
            loss_scalars(options, class_total, double),
            # Probability targets count every row; index targets are counted by a kernel.
            number_and_address(float(rows) if options.divisor is None else options.divisor),
            Grid(tiles, splits, steps, counters, int(single_program)),
            workspace_size,
        )


def _placement(tensor: Tensor) -> tuple[torch.dtype, int, tuple[int, ...]]:
    return tensor.dtype, tensor.data_ptr() % VECTOR_BYTES, tensor.stride()


def _layout(shape: torch.Size, dtype: torch.dtype, skew: int, strides: tuple[int, ...]) -> Layout:
    inner_stride = strides[2] if len(shape) == 3 and shape[2] > 1 else 0
    return Layout(dtype, skew // dtype.itemsize, strides[0], strides[1], inner_stride)


def _view(address: int, layout: tuple[int, ...] | None) -> View:
    return _NO_VIEW if layout is None else View(address & -VECTOR_BYTES, *layout)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _workspace(first: int, real_bytes: int, tiles: int, reduces: bool) -> Workspace:
    losses = first + (COUNT_SLOTS + 1) * real_bytes
    return Workspace(
        first, first + real_bytes, losses if reduces else 0, losses + tiles * real_bytes
    )


def _scaling(launch: Launch, divisor: tuple[float, int]) -> Scaling:
    grad_output, grad_output_at = number_and_address(launch.grad_output)
    guess, guess_at = (0.0, 0) if launch.guess is None else number_and_address(launch.guess)
    return Scaling(
        _address(launch.problem.sample_weight),
        *divisor,
        grad_output,
        grad_output_at,
        int(isinstance(launch.grad_output, Tensor) and launch.grad_output.dim() > 0),
        guess,
        guess_at,
    )


def _outputs(launch: Launch, grad: View) -> Outputs:
    reduce = launch.problem.options.reduce
    tensors = (
        None if reduce else launch.loss,
        launch.loss if reduce else None,
        launch.state,
        launch.nll,
        launch.prediction,
        launch.entropy,
        launch.row_loss,
        launch.sums,
        None,
    )
    return Outputs(grad, *[0 if x is None else x.data_ptr() for x in tensors])
