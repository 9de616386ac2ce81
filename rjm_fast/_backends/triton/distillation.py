"""Turns a `Launch` of the distillation loss into launches of its kernel."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..distillation import DistillationOptions, DistillationPlan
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


def _divergence(options: DistillationOptions) -> str:
    """Three values of q have shorter formulas than Amari's for any q."""
    if options.jsd_beta:
        return "jensen-shannon"
    if isinstance(options.q, Tensor):
        return "amari"
    return {0: "forward", 0.5: "jeffries-matusita", 1: "reverse"}.get(options.q, "amari")


def _view(tensor: Tensor | None, layout: Layout | None) -> View:
    if tensor is None or layout is None:
        return View(0, 0, 0, 0, 0)
    return View(tensor.data_ptr() & -VECTOR_BYTES, *layout[1:])


class DistillationLauncher:
    """Runs the launches of one plan."""

    def __init__(self, plan: DistillationPlan, runner: Runner, tuning: Tuning) -> None:
        self._runner, self._tuning = runner, tuning
        self._prepared = functools.lru_cache(MOST_LAYOUTS)(self._prepare)

    def launch(self, launch: Launch) -> None:
        logits, teacher_logits, options, mask, sample_weight = launch.problem
        grad = launch.grad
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
            _divergence(options),
            options.softcap > 0,
            options.teacher_softcap > 0,
            launch.entropy is not None,
        )
        exact_q = options.q.double() if isinstance(options.q, Tensor) else options.q
        q, q_at = number_and_address(exact_q)
        double = logits.dtype is torch.float64
        own = DistillationArguments(
            logits=_view(logits, key.logits),
            teacher=_view(teacher_logits, key.probabilities),
            grad=_view(grad, key.grad),
            rows=key.outer * key.inner,
            inner=key.inner,
            classes=key.classes,
            by_row=ByRow(
                mask=address_of(mask),
                losses=0 if options.reduce else address_of(launch.loss),
                row_loss=address_of(launch.row_loss),
                entropy=address_of(launch.entropy),
            ),
            q=q,
            q_at=q_at,
            scalars=_scalars(options.jsd_beta, options.temperature, options[5:], double),
        )
        scaling = scaling_of(sample_weight, options.divisor, launch.grad_output, launch.guess)
        kernel.launch(own, scaling, launch.loss if options.reduce else None)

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
