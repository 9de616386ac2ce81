"""Turns a `Launch` of the distillation loss into launches of its kernel."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._losses.distillation import Distillation
from ..interface import Launch
from .arguments import TileSpec, View, view_types
from .scaling import scaling_of
from .schedule import Layout, ScheduleKey, distillation_tile, layout_of
from .signature import TYPE_NAMES, VECTOR_BYTES, Runner, address_of, number_and_address, real_name
from .tiling import MOST_LAYOUTS, TiledArguments, TiledKernel, tiled_types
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


def _mixture(beta: float, double: bool) -> Mixture:
    minor, odds = min(beta, 1 - beta), beta / (1 - beta)
    far = min((42 if double else 20) - math.log(minor), 700.0 if double else 85.0)
    most_distance = (1020 if double else 124) - math.log2(max(odds, 1.0))
    weights = 1.0 if beta > 0.5 else -1.0, minor, 1 - minor, odds, 1 - beta, math.log1p(-beta)
    return Mixture(*weights, far, math.exp(far), most_distance)


@functools.lru_cache(maxsize=64)
def _scalars(beta: float, temperature: float, scales: tuple[float, ...], double: bool) -> Scalars:
    logit_scale, softcap, teacher_scale, teacher_softcap = scales
    larger = max(softcap or logit_scale, teacher_softcap or teacher_scale)

    def levels(scale: float, softcap: float) -> Levels:
        unit = softcap or scale
        return Levels(unit / temperature * _LOG2_E, -2 * _LOG2_E * scale / unit, unit / larger)

    return Scalars(
        student=levels(logit_scale, softcap),
        teacher=levels(teacher_scale, teacher_softcap),
        ratio_unit=larger / temperature,
        ratio_unit_log2=larger / temperature * _LOG2_E,
        inverse_ratio_unit=temperature / larger,
        chain=logit_scale / temperature,
        mixture=_mixture(beta or 0.5, double),
    )


def _divergence(loss: Distillation) -> str:
    """Three values of q have shorter formulas than Amari's for any q."""
    if loss.jsd_beta:
        return "jensen-shannon"
    if isinstance(loss.q, Tensor):
        return "amari"
    return {0: "forward", 0.5: "jeffries-matusita", 1: "reverse"}.get(loss.q, "amari")


def _view(tensor: Tensor | None, layout: Layout | None) -> View:
    if tensor is None or layout is None:
        return View(0, 0, 0, 0, 0)
    return View(tensor.data_ptr() & -VECTOR_BYTES, *layout[1:])


class DistillationLauncher:
    """Runs the launches of one device."""

    def __init__(self, runner: Runner, tuning: Tuning) -> None:
        self._runner, self._tuning = runner, tuning
        self._prepared = functools.lru_cache(MOST_LAYOUTS)(self._prepare)

    def launch(self, launch: Launch[Distillation]) -> None:
        problem, result, grad = launch.problem, launch.result, launch.grad
        loss, logits, weighting = problem.loss, problem.logits, problem.weighting
        teacher_logits = loss.teacher_logits
        given = ScheduleKey(
            outer=logits.shape[0],
            classes=logits.shape[1],
            inner=math.prod(logits.shape[2:]),
            logits=layout_of(logits),
            probabilities=layout_of(teacher_logits),
            grad=None if grad is None else layout_of(grad),
        )
        kernel, key = self._prepared(
            given,
            _divergence(loss),
            loss.softcap is not None,
            loss.teacher_softcap is not None,
            result.entropy is not None,
        )
        q, q_at = number_and_address(loss.q)
        scales = (
            *(loss.logit_scale, loss.softcap or 0.0),
            *(loss.teacher_logit_scale, loss.teacher_softcap or 0.0),
        )
        double = logits.dtype is torch.float64
        own = DistillationArguments(
            logits=_view(logits, key.logits),
            teacher=_view(teacher_logits, key.probabilities),
            grad=_view(grad, key.grad),
            rows=key.outer * key.inner,
            inner=key.inner,
            classes=key.classes,
            by_row=ByRow(
                mask=address_of(weighting.mask),
                losses=0 if weighting.reduce else address_of(result.loss),
                row_loss=address_of(result.row_loss),
                entropy=address_of(result.entropy),
            ),
            q=q,
            q_at=q_at,
            scalars=_scalars(loss.jsd_beta or 0.0, loss.temperature, scales, double),
        )
        scaling = scaling_of(weighting, key.outer * key.inner)
        kernel.launch(own, scaling, result.loss if weighting.reduce else None)

    def _prepare(
        self, key: ScheduleKey, divergence: str, capped: bool, teacher_capped: bool, entropy: bool
    ) -> tuple[TiledKernel, ScheduleKey]:
        key, tile = distillation_tile(key, self._tuning, self._runner.limits)
        assert key.probabilities is not None
        spec = DistillationSpec(
            **vars(tile),
            logits_type=TYPE_NAMES[key.logits.dtype],
            teacher_type=TYPE_NAMES[key.probabilities.dtype],
            divergence=divergence,
            capped=capped,
            teacher_capped=teacher_capped,
            with_entropy=entropy,
        )
        tiles, real = -(-key.outer * key.inner // tile.rows), real_name(spec.logits_type)
        return TiledKernel(self._runner, "distillation", spec, real, tiles, tiles), key
