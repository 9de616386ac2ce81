"""Launches the kernels of the softmax loss."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from ..._base.layout import real_dtype
from ..._losses.rjm import Rjm
from ..gpu import address_of
from ..interface import Launch
from .arguments import (
    PARTIAL_PLANES,
    CountArguments,
    CountSpec,
    Features,
    Grid,
    Inputs,
    KernelArguments,
    Outputs,
    is_evenly_smoothed,
    loss_scalars,
)
from .geometry import Geometry, Placement, geometry_of, placement_of, view_of
from .reduction import COUNT_SLOTS, new_workspace, reduction_of
from .scaling import most_programs, scaling_of
from .schedule import KernelForm, make_schedule
from .signature import MOST_SETTINGS, Kernel, Runner, ceil_div, real_name

_ROWS_PER_COUNTER = 4096
_COUNTER_THREADS = 512


class _Settings(NamedTuple):
    """What is the same for all launches of one kind, shape and layout."""

    geometry: Geometry
    grid: Grid
    kernels: tuple[tuple[Kernel, int], ...]  # each with its number of programs
    counting: Kernel | None = None  # runs before those
    counters: int = 0
    has_workspace: bool = False
    partials_size: int = 0


def launch_softmax(runner: Runner, launch: Launch[Rjm]) -> None:
    problem, result, grad = launch.problem, launch.result, launch.grad
    loss, logits, weighting = problem.loss, problem.logits, problem.weighting
    probabilities = None if loss.has_indices() else loss.target
    reduced_loss = result.loss if weighting.reduce else None
    settings = _settings(
        runner,
        logits.shape,
        (placement_of(logits), placement_of(probabilities), placement_of(grad)),
        _features(launch),
        reduced_loss is not None,
        weighting.divisor is not None,
        weighting.guess is not None,
    )
    geometry, grid = settings.geometry, settings.grid
    rows = geometry.outer * geometry.inner
    inputs = Inputs(
        logits=view_of(logits, geometry.logits),
        probabilities=view_of(probabilities, geometry.target),
        target=loss.target.data_ptr(),
        weight=address_of(loss.weight),
        rows=rows,
        inner=geometry.inner,
        classes=geometry.classes,
        class_start=loss.class_start,
        class_total=loss.class_total,
        ignore_index=loss.ignore_index,
    )
    outputs = Outputs(
        grad=view_of(grad, geometry.grad),
        unreduced_loss=0 if weighting.reduce else address_of(result.loss),
        state=address_of(result.state),
        nll=address_of(result.nll),
        prediction=address_of(result.prediction),
        entropy=address_of(result.entropy),
        row_loss=address_of(result.row_loss),
        sums=address_of(launch.sums),
    )
    workspace = partials = None
    if reduced_loss is not None and settings.has_workspace:
        workspace = new_workspace(reduced_loss, grid.tiles)
    if settings.partials_size:
        partials = logits.new_empty(settings.partials_size, dtype=real_dtype(logits.dtype))
    reduction = reduction_of(reduced_loss, workspace, grid.tiles, settings.counters)
    args = KernelArguments(
        inputs=inputs,
        outputs=outputs,
        scalars=loss_scalars(loss, logits.dtype is torch.float64),
        scaling=scaling_of(weighting, rows),
        grad_entropy=address_of(weighting.grad_entropy),
        grid=grid,
        reduction=reduction,
        partials=address_of(partials),
    )
    if settings.counting is not None:
        settings.counting(max(settings.counters, 1), CountArguments(inputs, reduction))
    for kernel, programs in settings.kernels:
        kernel(programs, args)


def _features(launch: Launch[Rjm]) -> Features:
    problem, result = launch.problem, launch.result
    loss, sums_only = problem.loss, launch.sums is not None
    soft, backward = loss.is_soft(), result.loss is None and not sums_only
    return Features(
        soft=soft,
        weighted=soft and loss.weight is not None,
        evenly_smoothed=soft and is_evenly_smoothed(loss),
        capped=loss.softcap is not None,
        predicts=result.prediction is not None and not backward,
        with_moment=result.entropy is not None,
        differentiable_entropy=loss.differentiable_entropy,
        with_entropy_gradient=problem.weighting.grad_entropy is not None,
        sums_only=sums_only,
        backward=backward,
    )


@functools.lru_cache(MOST_SETTINGS)
def _settings(
    runner: Runner,
    shape: tuple[int, ...],
    placements: tuple[Placement, Placement, Placement],
    features: Features,
    reduces: bool,
    has_divisor: bool,
    guessed: bool,
) -> _Settings:
    """Load every kernel before the first is launched, so that a failure changes no tensor."""
    geometry, limits = geometry_of(shape, *placements), runner.limits
    form, spec, grid = make_schedule(geometry, features, runner.tuning, limits)
    kernel, rows = runner.kernel(form.name.lower(), spec), geometry.outer * geometry.inner
    pieces = grid.tiles * grid.splits
    if form is KernelForm.BACKWARD:
        return _Settings(geometry, grid, ((kernel, min(pieces, most_programs(limits, guessed))),))

    # Probability targets count every row; index targets are counted by a kernel.
    counts = reduces and not has_divisor and geometry.target is None
    counters = min(ceil_div(rows, _ROWS_PER_COUNTER), COUNT_SLOTS) if counts else 0
    if form is KernelForm.SPLIT_K:
        first = runner.kernel("partials", spec), pieces + counters
        second = kernel, grid.tiles if geometry.grad is None else pieces
        return _Settings(
            geometry,
            grid,
            (first, second),
            counters=counters,
            has_workspace=reduces,
            partials_size=PARTIAL_PLANES * grid.splits * rows,
        )

    kernels = ((kernel, grid.tiles),)
    if not reduces or grid.tiles == 1:
        return _Settings(geometry, grid, kernels, counters=counters)
    warps = _COUNTER_THREADS // limits.warp_size
    counting = runner.kernel(
        "count", CountSpec(real_name(spec.logits_type), _COUNTER_THREADS, warps)
    )
    return _Settings(geometry, grid, kernels, counting, counters, has_workspace=True)
