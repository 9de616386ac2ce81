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
from .scaling import scaling_of
from .signature import (
    TYPE_NAMES,
    VECTOR_BYTES,
    AlignedPointer,
    Runner,
    address_of,
    number_and_address,
    real_name,
)
from .tiling import MOST_LAYOUTS, TiledArguments, TiledKernel, tiled_types
from .tuning import Tuning

_LOG2_E = math.log2(math.e)
# These come from register counts, and have not been timed. Each of a thread's rows has some twenty
# values of its own, so tiles of short rows are small.
_LOGITS_PER_THREAD, _FEWEST_WARPS = 8, 4
_SMALLEST_TILE, _LARGEST_TILE = 256, 2048
_ADJACENT_ROWS, _THEIR_CLASSES = 64, 16  # in a tile whose rows are neighbours in memory


class Logits(NamedTuple):
    base: Any
    outer_stride: Any
    class_stride: Any
    inner_stride: Any


class Shape(NamedTuple):
    outer: Any
    classes: Any
    inner: Any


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
    least_decay: Any


class Scalars(NamedTuple):
    student: Levels
    teacher: Levels
    unit_ratio: Any
    chain: Any  # the slope of the tempered logits, without a softcap
    mixture: Mixture


class DistillationArguments(NamedTuple):
    shape: Shape
    logits: Logits
    teacher_logits: Logits
    grad: Logits
    by_row: ByRow
    q: Any
    q_rest: Any  # 1 - q
    q_at: Any
    scalars: Scalars


@dataclasses.dataclass(frozen=True)
class DistillationSpec:
    """A tile is `rows` rows, and is read `block` classes at a time."""

    logits_type: str
    teacher_type: str
    divergence: str  # "forward", "reverse", "amari" for any q, or "jensen-shannon"
    capped: bool
    teacher_capped: bool
    with_entropy: bool
    adjacent: str  # what neighbours in memory are in all three tensors: "classes", "rows" or ""
    vector: int  # so many adjacent classes are aligned, and all inside a row or all outside it
    rows: int
    block: int
    warps: int
    registers: int = 0

    def argument_types(self) -> TiledArguments:
        real = real_name(self.logits_type)
        reals, pointer = f"*{real}", AlignedPointer if self.vector > 1 else str

        def logits(element: str) -> Logits:
            return Logits(pointer(f"*{element}"), "i64", "i64", "i64")

        levels, mixture = Levels(real, real), Mixture._make(real for _ in Mixture._fields)
        own = DistillationArguments(
            Shape("i64", "i32", "i64"),
            logits(self.logits_type),
            logits(self.teacher_type),
            logits(self.logits_type),
            ByRow("*u8", reals, reals, reals),
            real,
            real,
            reals,
            Scalars(levels, levels, real, real, mixture),
        )
        return tiled_types(real, own)


def _mixture(beta: float, double: bool) -> Mixture:
    minor, odds = min(beta, 1 - beta), beta / (1 - beta)
    far = min((42 if double else 20) - math.log(minor), 700.0 if double else 85.0)
    least_decay = (2.0**-1020 if double else 2.0**-124) * max(odds, 1.0)
    weights = 1.0 if beta > 0.5 else -1.0, minor, 1 - minor, odds, 1 - beta, math.log1p(-beta)
    return Mixture(*weights, far, math.exp(far), least_decay)


@functools.lru_cache(maxsize=64)
def _scalars(beta: float, temperature: float, scales: tuple[float, ...], double: bool) -> Scalars:
    def levels(scale: float, softcap: float) -> Levels:
        unit = softcap or scale
        return Levels(unit / temperature * _LOG2_E, -2 * _LOG2_E * scale / unit)

    student, teacher = levels(*scales[:2]), levels(*scales[2:])
    ratio = teacher.unit_log2 / student.unit_log2
    return Scalars(student, teacher, ratio, scales[0] / temperature, _mixture(beta or 0.5, double))


def _divergence(options: DistillationOptions) -> str:
    if options.jsd_beta:
        return "jensen-shannon"
    if isinstance(options.q, Tensor) or 0 < options.q < 1:
        return "amari"
    return "reverse" if options.q else "forward"


class DistillationLauncher:
    """Runs the launches of one plan."""

    def __init__(self, plan: DistillationPlan, runner: Runner, tuning: Tuning) -> None:
        self._plan, self._runner = plan, runner
        self._prepared = functools.lru_cache(MOST_LAYOUTS)(self._prepare)

    def launch(self, launch: Launch) -> None:
        logits, teacher_logits, options, mask, sample_weight = launch.problem
        grad = launch.grad
        addresses = logits.data_ptr(), teacher_logits.data_ptr(), address_of(grad)
        kernel, shape, (of_logits, of_teacher, of_grad) = self._prepared(
            logits.shape,
            (logits.stride(), teacher_logits.stride(), (logits if grad is None else grad).stride()),
            (addresses[0] | addresses[1] | addresses[2]) % VECTOR_BYTES == 0,
            _divergence(options),
            options.softcap > 0,
            options.teacher_softcap > 0,
            launch.entropy is not None,
        )
        q, q_at = number_and_address(options.q)
        double = self._plan.dtype is torch.float64
        own = DistillationArguments(
            shape=shape,
            logits=Logits(addresses[0], *of_logits),
            teacher_logits=Logits(addresses[1], *of_teacher),
            grad=Logits(addresses[2], *of_grad),
            by_row=ByRow(
                mask=address_of(mask),
                losses=0 if options.reduce else address_of(launch.loss),
                row_loss=address_of(launch.row_loss),
                entropy=address_of(launch.entropy),
            ),
            q=q,
            q_rest=1.0 - q,
            q_at=q_at,
            scalars=_scalars(options.jsd_beta, options.temperature, options[5:], double),
        )
        scaling = scaling_of(sample_weight, options.divisor, launch.grad_output, launch.guess)
        kernel.launch(own, scaling, launch.loss if options.reduce else None)

    def _prepare(
        self,
        size: torch.Size,
        strides: tuple[tuple[int, ...], ...],
        aligned: bool,
        divergence: str,
        *flags: bool,
    ) -> tuple[TiledKernel, Shape, tuple[tuple[int, ...], ...]]:
        plan, shape = self._plan, Shape(size[0], size[1], math.prod(size[2:]))
        if shape.inner == 1:  # adjacent rows are looked for along the inner dimension
            shape = Shape(1, shape.classes, shape.outer)
            strides = tuple((0, each[1], each[0]) for each in strides)
        adjacent, vector = "", 1
        block = min(1 << (shape.classes - 1).bit_length(), _LARGEST_TILE)
        if all(each[1] == 1 for each in strides):
            adjacent = "classes"
            widest = VECTOR_BYTES // min(plan.dtype.itemsize, plan.teacher_dtype.itemsize)
            steps = (step for each in strides for step in each[::2])
            vector = widest if aligned and math.gcd(shape.classes, *steps) % widest == 0 else 1
        elif all(each[2] == 1 for each in strides) and shape.inner >= _ADJACENT_ROWS // 2:
            adjacent, block = "rows", min(block, _THEIR_CLASSES)
        rows = max(_SMALLEST_TILE // block, _ADJACENT_ROWS if adjacent == "rows" else 1)
        threads = rows * block // _LOGITS_PER_THREAD
        warps = max(threads // self._runner.limits.warp_size, _FEWEST_WARPS)
        types = TYPE_NAMES[plan.dtype], TYPE_NAMES[plan.teacher_dtype]
        capped, teacher_capped, with_entropy = flags
        spec = DistillationSpec(
            *types,
            divergence,
            capped,
            teacher_capped,
            with_entropy,
            adjacent,
            vector,
            rows,
            block,
            warps,
        )
        if adjacent == "rows":
            tiles = shape.outer * -(-shape.inner // rows)
        else:
            tiles = -(-shape.outer * shape.inner // rows)
        kernel = TiledKernel(self._runner, "distillation", spec, real_name(types[0]), tiles, tiles)
        return kernel, shape, strides
