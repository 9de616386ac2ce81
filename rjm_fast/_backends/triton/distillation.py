"""Launches the kernel of the distillation loss."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._losses.distillation import Distillation
from ..gpu import address_of
from ..interface import Launch
from .geometry import Geometry, Placement, View, geometry_of, placement_of, view_of, view_types
from .scaling import scaling_of
from .signature import (
    MOST_SETTINGS,
    REGISTER_FILE,
    TYPE_NAMES,
    VECTOR_BYTES,
    DeviceLimits,
    Runner,
    ceil_div,
    number_and_address,
    real_name,
)
from .tile_loop import TiledArguments, TiledKernel, tiled_types
from .tiles import Demand, TileSpec, tile_for
from .tuning import Tuning

_LOG2_E = math.log2(math.e)


class ByRow(NamedTuple):
    """Contiguous tensors with one value a row."""

    mask: Any
    losses: Any
    row_loss: Any
    entropy: Any


class Levels(NamedTuple):
    """How a model's logits become levels, and those its tempered logits."""

    unit_log2: Any
    cap_decay: Any
    share: Any  # its unit over the larger of the two models'


class Mixture(NamedTuple):
    """The constants of the Jensen-Shannon divergence."""

    toward_minor: Any  # 1 if the student has the smaller weight, and otherwise -1
    minor: Any
    major: Any
    odds: Any
    student_weight: Any
    log_student_weight: Any
    far: Any
    far_ratio: Any
    most_distance: Any


class Scalars(NamedTuple):
    student: Levels
    teacher: Levels
    # The larger of the two models' units. In it a difference of their levels cannot overflow.
    ratio_unit: Any
    ratio_unit_log2: Any
    inverse_ratio_unit: Any
    chain: Any  # the slope of the tempered logits, without a softcap
    mixture: Mixture


class DistillationArguments(NamedTuple):
    logits: View
    teacher: View
    grad: View
    rows: Any
    inner: Any
    classes: Any
    by_row: ByRow
    q: Any
    q_at: Any
    scalars: Scalars


@dataclasses.dataclass(frozen=True)
class DistillationSpec(TileSpec):
    logits_type: str
    teacher_type: str
    divergence: str  # see `_divergence`
    capped: bool
    teacher_capped: bool
    with_entropy: bool

    def argument_types(self) -> TiledArguments:
        real = real_name(self.logits_type)
        reals, levels = f"*{real}", Levels(real, real, real)
        mixture = Mixture._make(real for _ in Mixture._fields)
        own = DistillationArguments(
            logits=view_types(self.logits_type),
            teacher=view_types(self.teacher_type),
            grad=view_types(self.logits_type),
            rows="i64",
            inner="i64",
            classes="i32",
            by_row=ByRow("*u8", reals, reals, reals),
            q="fp64",
            q_at="*fp64",
            scalars=Scalars(levels, levels, real, real, real, real, mixture),
        )
        return tiled_types(real, own)


@functools.lru_cache(maxsize=16)
def _mixture(beta: float, double: bool) -> Mixture:
    minor, odds = min(beta, 1 - beta), beta / (1 - beta)
    far = min((42 if double else 20) - math.log(minor), 700.0 if double else 85.0)
    return Mixture(
        toward_minor=1.0 if beta > 0.5 else -1.0,
        minor=minor,
        major=1 - minor,
        odds=odds,
        student_weight=1 - beta,
        log_student_weight=math.log1p(-beta),
        far=far,
        far_ratio=math.exp(far),
        most_distance=(1020 if double else 124) - math.log2(max(odds, 1.0)),
    )


def _scalars(loss: Distillation, double: bool) -> Scalars:
    temperature = loss.temperature
    larger = max(loss.softcap or loss.logit_scale, loss.teacher_softcap or loss.teacher_logit_scale)

    def levels(scale: float, softcap: float | None) -> Levels:
        unit = softcap or scale
        return Levels(unit / temperature * _LOG2_E, -2 * _LOG2_E * scale / unit, unit / larger)

    return Scalars(
        student=levels(loss.logit_scale, loss.softcap),
        teacher=levels(loss.teacher_logit_scale, loss.teacher_softcap),
        ratio_unit=larger / temperature,
        ratio_unit_log2=larger / temperature * _LOG2_E,
        inverse_ratio_unit=temperature / larger,
        chain=loss.logit_scale / temperature,
        mixture=_mixture(loss.jsd_beta or 0.5, double),
    )


def _divergence(loss: Distillation) -> str:
    """Three values of q have shorter formulas than Amari's for any q."""
    if loss.jsd_beta:
        return "jensen-shannon"
    if isinstance(loss.q, Tensor):
        return "amari"
    return {0: "forward", 0.5: "jeffries-matusita", 1: "reverse"}.get(loss.q, "amari")


def distillation_tile(geometry: Geometry, tuning: Tuning, limits: DeviceLimits) -> TileSpec:
    """A row that does not fit one block is read a block at a time, and is never split."""
    dtype, per_thread = geometry.logits.dtype, tuning.distillation_per_thread
    sizes = dataclasses.replace(
        tuning,
        held_classes=32 * tuning.distillation_warps * per_thread,
        held_per_thread=per_thread,
        held_warps=tuning.distillation_warps,
        across_classes=per_thread,
        stream_vectors=max(per_thread * min(dtype.itemsize, 4) // VECTOR_BYTES, 1),
        stream_warps=tuning.distillation_warps,
    )
    tile = tile_for(geometry, Demand(cost=2 if dtype is torch.float64 else 1), sizes, limits)
    registers = min(tuning.distillation_registers, REGISTER_FILE // tile.threads)
    return dataclasses.replace(tile, registers=registers)


@functools.lru_cache(MOST_SETTINGS)
def _settings(
    runner: Runner,
    shape: tuple[int, ...],
    placements: tuple[Placement, Placement, Placement],
    **features: Any,  # of `DistillationSpec`
) -> tuple[TiledKernel, Geometry]:
    geometry = geometry_of(shape, *placements)
    assert geometry.target is not None
    spec = DistillationSpec(
        **vars(distillation_tile(geometry, runner.tuning, runner.limits)),
        **features,
        logits_type=TYPE_NAMES[geometry.logits.dtype],
        teacher_type=TYPE_NAMES[geometry.target.dtype],
    )
    tiles, real = ceil_div(geometry.outer * geometry.inner, spec.rows), real_name(spec.logits_type)
    return TiledKernel(runner, "distillation", spec, real, tiles, programs=tiles), geometry


def launch_distillation(runner: Runner, launch: Launch[Distillation]) -> None:
    problem, result, grad = launch.problem, launch.result, launch.grad
    loss, logits, weighting = problem.loss, problem.logits, problem.weighting
    kernel, geometry = _settings(
        runner,
        logits.shape,
        (placement_of(logits), placement_of(loss.teacher_logits), placement_of(grad)),
        divergence=_divergence(loss),
        capped=loss.softcap is not None,
        teacher_capped=loss.teacher_softcap is not None,
        with_entropy=result.entropy is not None,
    )
    rows, (q, q_at) = geometry.outer * geometry.inner, number_and_address(loss.q)
    own = DistillationArguments(
        logits=view_of(logits, geometry.logits),
        teacher=view_of(loss.teacher_logits, geometry.target),
        grad=view_of(grad, geometry.grad),
        rows=rows,
        inner=geometry.inner,
        classes=geometry.classes,
        by_row=ByRow(
            mask=address_of(weighting.mask),
            losses=0 if weighting.reduce else address_of(result.loss),
            row_loss=address_of(result.row_loss),
            entropy=address_of(result.entropy),
        ),
        q=q,
        q_at=q_at,
        scalars=_scalars(loss, logits.dtype is torch.float64),
    )
    kernel.launch(own, scaling_of(weighting, rows), result.loss if weighting.reduce else None)
