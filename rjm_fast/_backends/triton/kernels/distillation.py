"""The distillation loss and its gradient.

A program owns a tile of whole rows, (rows, classes). It reads both models' logits for their online
softmaxes, again for the loss, and a third time for the gradient, except that the forward KL's
gradient needs no sum and is written in the second pass.

A student's class with most of the probability is the *pivot*. Its gradient is minus the sum of the
others', in which nothing cancels.
"""

# mypy: disable-error-code="untyped-decorator"

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..distillation import DistillationArguments, Levels, Logits
from ..tiling import TiledArguments
from .access import rounded
from .distillation_math import LN_2, ClassTerms, Divergence, class_terms, make_divergence
from .row_math import MINUS_INFINITY, capped_level, log1p, not_null, product
from .scaling import (
    gradient_factor,
    load_rows,
    needs_logits,
    read_scales,
    store_rows,
    weighted_loss,
)
from .tiling import as_real, for_each_tile

LOG2_E = tl.constexpr(math.log2(math.e))


class Rows(NamedTuple):
    number: tl.tensor
    outer: tl.tensor
    inner: tl.tensor
    exists: tl.tensor


class Softmax(NamedTuple):
    """A model's highest level, and the sum of exp(gap) over all classes but one at that level."""

    top: tl.tensor
    others: tl.tensor


class Normalizers(NamedTuple):
    student: Softmax
    teacher: Softmax
    student_log2_sum: tl.tensor
    teacher_log2_sum: tl.tensor
    log2_sum_ratio: tl.tensor
    teacher_at_pivot: tl.tensor  # its level
    has_pivot: tl.tensor


@triton.jit
def _locate(tile: tl.tensor, args: DistillationArguments, spec: tl.constexpr) -> Rows:
    shape, lane = args.shape, tl.arange(0, spec.rows)[:, None]
    if spec.adjacent == "rows":
        tiles_each = (shape.inner - 1) // spec.rows + 1
        outer, inner = tile // tiles_each, tile % tiles_each * spec.rows + lane
        rows = Rows(outer * shape.inner + inner, outer, inner, inner < shape.inner)
    else:
        number = tile * spec.rows + lane
        outer = number // shape.inner
        rows = Rows(number, outer, number - outer * shape.inner, outer < shape.outer)
    return rows


@triton.jit
def _pointers(logits: Logits, rows: Rows, classes: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    start = rows.outer * logits.outer_stride
    start += rows.inner if spec.adjacent == "rows" else rows.inner * logits.inner_stride
    if spec.adjacent == "classes":
        offsets = rounded(start, spec.vector) + classes
    else:
        offsets = start + classes.to(tl.int64) * logits.class_stride
    return logits.base + offsets


@triton.jit
def _classes(
    step: tl.tensor, args: DistillationArguments, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    classes = step * spec.block + tl.arange(0, spec.block)[None, :]
    return classes, classes < rounded(args.shape.classes, spec.vector)


@triton.jit
def _read(
    step: tl.tensor, rows: Rows, wanted: tl.tensor, args: DistillationArguments, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a block's levels in the student and in the teacher, and the slope of the first."""
    classes, inside = _classes(step, args, spec)
    student = tl.load(_pointers(args.logits, rows, classes, spec), inside & wanted, MINUS_INFINITY)
    pointers = _pointers(args.teacher_logits, rows, classes, spec)
    teacher = as_real(tl.load(pointers, inside & wanted, MINUS_INFINITY), args.q)
    student, slope = as_real(student, args.q), tl.full((1, 1), 1, args.q.dtype)
    if spec.capped:
        student, slope = capped_level(student, args.scalars.student)
    if spec.teacher_capped:
        teacher, _ = capped_level(teacher, args.scalars.teacher)
    return student, teacher, slope


@triton.jit
def _write(
    step: tl.tensor,
    rows: Rows,
    active: tl.tensor,
    values: tl.tensor,
    args: DistillationArguments,
    spec: tl.constexpr,
) -> None:
    classes, inside = _classes(step, args, spec)
    values = tl.where(active, values, 0.0).to(args.grad.base.dtype.element_ty)
    tl.debug_barrier()  # several threads may read a logit that one of them is about to overwrite
    tl.store(_pointers(args.grad, rows, classes, spec), values, inside & rows.exists)


@triton.jit
def _total(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms, 1, keep_dims=True)


@triton.jit
def _add_class(lanes: Softmax, level: tl.tensor, model: Levels) -> Softmax:
    """Each lane keeps a softmax of its own, which takes one exponential a class."""
    decay = tl.exp2(tl.abs(level - lanes.top) * -model.unit_log2)
    decay, rises = tl.where(level == MINUS_INFINITY, 0.0, decay), level > lanes.top
    others = tl.where(rises, tl.fma(lanes.others, decay, decay), lanes.others + decay)
    return Softmax(tl.where(rises, level, lanes.top), others)


@triton.jit
def _combine(lanes: Softmax, model: Levels) -> Softmax:
    """The sum is NaN for a row that has no distribution."""
    top = tl.max(lanes.top, 1, keep_dims=True)
    decay, at_top = tl.exp2((lanes.top - top) * model.unit_log2), lanes.top == top
    below = _total(tl.fma(lanes.others, decay, tl.where(at_top, 0.0, decay)))
    return Softmax(top, below + (_total(at_top.to(top.dtype)) - 1))


@triton.jit
def _normalize(
    steps: tl.tensor, rows: Rows, wanted: tl.tensor, args: DistillationArguments, spec: tl.constexpr
) -> Normalizers:
    lowest = tl.full((spec.rows, spec.block), MINUS_INFINITY, args.q.dtype)
    student = Softmax(lowest, tl.full((spec.rows, spec.block), 0, args.q.dtype))
    teacher, at_pivot, step = student, lowest, 0
    while step < steps:
        student_level, teacher_level, _ = _read(step, rows, wanted, args, spec)
        at_pivot = tl.where(student_level > student.top, teacher_level, at_pivot)
        student = _add_class(student, student_level, args.scalars.student)
        teacher = _add_class(teacher, teacher_level, args.scalars.teacher)
        step += 1
    p, y = _combine(student, args.scalars.student), _combine(teacher, args.scalars.teacher)
    at_pivot = tl.max(tl.where(student.top == p.top, at_pivot, MINUS_INFINITY), 1, keep_dims=True)
    spread = log1p(tl.abs(p.others - y.others) / (1 + tl.minimum(p.others, y.others))) * LOG2_E
    log2_ratio = tl.where(p.others < y.others, -spread, spread)
    p_log2_sum, y_log2_sum = log1p(p.others) * LOG2_E, log1p(y.others) * LOG2_E
    return Normalizers(p, y, p_log2_sum, y_log2_sum, log2_ratio, at_pivot, p.others < 0.5)


@triton.jit
def _compare(
    student: tl.tensor,
    teacher: tl.tensor,
    n: Normalizers,
    divergence: Divergence,
    args: DistillationArguments,
    spec: tl.constexpr,
) -> tuple[ClassTerms, tl.tensor]:
    """Return the terms of classes with these levels, and log2 p."""
    scalars = args.scalars
    student_gap, teacher_gap = student - n.student.top, teacher - n.teacher.top
    log2_p = student_gap * scalars.student.unit_log2 - n.student_log2_sum
    log2_y = teacher_gap * scalars.teacher.unit_log2 - n.teacher_log2_sum
    difference = student_gap - teacher_gap * scalars.unit_ratio
    log2_ratio = difference * scalars.student.unit_log2 - n.log2_sum_ratio
    # The ratio is NaN at a class that both models mask.
    log2_ratio = tl.where(log2_ratio == log2_ratio, log2_ratio, 0.0)
    return class_terms(log2_ratio, tl.exp2(tl.maximum(log2_p, log2_y)), divergence, spec), log2_p


@triton.jit
def _do_tile(
    tile: tl.tensor, inverse_divisor: tl.tensor, tiled: TiledArguments, spec: tl.constexpr
) -> tl.tensor:
    args, divergence = tiled.own, make_divergence(tiled.own, spec)
    rows, by_row, has_grad = _locate(tile, args, spec), args.by_row, not_null(args.grad.base)
    counted = rows.exists & (load_rows(by_row.mask, rows, 1) != 0)
    has_extras = not_null(by_row.row_loss) | not_null(by_row.entropy)
    wanted = needs_logits(counted, rows, tiled.scaling, has_extras)
    all_steps = (args.shape.classes - 1) // spec.block + 1
    steps = tl.where(tl.max(tl.where(wanted, 1.0, 0.0)) > 0, all_steps, 0)

    n = _normalize(steps, rows, wanted, args, spec)
    undefined = (n.student.others + n.teacher.others) * 0
    scales = read_scales(rows, tiled.scaling)
    factor, masked = gradient_factor(counted, scales, inverse_divisor)
    factor, active = factor * args.scalars.chain + undefined, ~masked

    losses = tl.full((spec.rows, spec.block), 0, args.q.dtype)
    pulls, overlaps, surprise, step = losses, losses, losses, 0
    if spec.divergence == "forward":
        steps = tl.where(has_grad, all_steps, steps)
    while step < steps:
        student, teacher, slope = _read(step, rows, wanted, args, spec)
        terms, log2_p = _compare(student, teacher, n, divergence, args, spec)
        losses += terms.loss
        if spec.with_entropy:
            surprise -= product(terms.student, log2_p)
        if spec.divergence == "forward":
            if has_grad:
                _write(step, rows, active, terms.pull * factor * slope, args, spec)
        else:
            is_pivot = (student == n.student.top) & n.has_pivot
            pulls += tl.where(is_pivot, 0.0, terms.pull)
            if spec.divergence != "reverse":
                overlaps += tl.where(is_pivot, 0.0, terms.overlap)
        step += 1

    loss = _total(losses)
    loss = tl.where(loss < 0, 0.0, loss) + undefined
    weighted = weighted_loss(loss, counted, scales)
    store_rows(by_row.losses, 0, rows, weighted)
    store_rows(by_row.row_loss, 0, rows, tl.where(counted, loss, 0.0))
    if spec.with_entropy:
        entropy = _total(surprise) * LN_2 + n.student.others * 0
        store_rows(by_row.entropy, 0, rows, tl.where(counted, entropy, 0.0))
    if spec.divergence != "forward" and has_grad:
        _center_pulls(
            rows, active, factor, _total(pulls), _total(overlaps), n, divergence, args, spec
        )
    return weighted


@triton.jit
def _center_pulls(
    rows: Rows,
    active: tl.tensor,
    factor: tl.tensor,
    pulls: tl.tensor,
    overlaps: tl.tensor,
    n: Normalizers,
    divergence: Divergence,
    args: DistillationArguments,
    spec: tl.constexpr,
) -> None:
    """Write the gradient, given the sums of the pulls and of the overlaps without the pivot's."""
    pivot = _compare(n.student.top, n.teacher_at_pivot, n, divergence, args, spec)[0]
    overlap = overlaps + tl.where(n.has_pivot, pivot.overlap, 0.0)
    by_overlap = overlap < divergence.little_overlap
    center = tl.where(by_overlap, overlap, pulls + tl.where(n.has_pivot, pivot.pull, 0.0))
    of_others = n.student.others / (1 + n.student.others)
    of_pivot = center * of_others - tl.where(by_overlap, overlaps, pulls)
    factor *= tl.where(by_overlap, -divergence.overlap_weight, divergence.pull_weight)
    # Backwards, so that it starts with what is most likely still in L2.
    step = (args.shape.classes - 1) // spec.block + 1
    while step > 0:
        step -= 1
        student, teacher, slope = _read(step, rows, active, args, spec)
        terms, _ = _compare(student, teacher, n, divergence, args, spec)
        centered = tl.where(by_overlap, terms.overlap, terms.pull) - terms.student * center
        centered = tl.where((student == n.student.top) & n.has_pivot, of_pivot, centered)
        _write(step, rows, active, centered * factor * slope, args, spec)


@triton.jit
def rjm_distillation(args: TiledArguments, spec: tl.constexpr) -> None:
    for_each_tile(_do_tile, args, spec)
