"""The distillation loss and its gradient.

A program owns a tile of whole rows, shaped as `access.py` says. It reads both models' logits for
their online softmaxes, again for the loss, and a third time for the gradient, except that the
forward KL's gradient needs no sum and is written in the second pass. Each pass runs the other way
from the last, so that it starts with what is most likely still in L2.

A student's class with most of the probability is the *pivot*. Its gradient is minus the sum of the
others', in which nothing cancels.
"""

# mypy: disable-error-code="untyped-decorator"

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..distillation import DistillationArguments, Levels, Scalars
from ..tile_loop import TiledArguments
from .access import (
    ClassIndex,
    Rows,
    block_index,
    edge_index,
    eviction_policy,
    load_tile,
    locate,
    rounded,
    store_tile,
)
from .distillation_math import LN_2, ClassTerms, Divergence, class_terms, make_divergence
from .row_math import MINUS_INFINITY, capped_level, log1p, not_null, product, reduce_like, shift_of
from .scaling import (
    gradient_factor,
    load_rows,
    needs_logits,
    read_scales,
    store_rows,
    weighted_loss,
)
from .tile_loop import as_real, for_each_tile

LOG2_E = tl.constexpr(math.log2(math.e))


class Logits(NamedTuple):
    """As they lie in memory."""

    student: tl.tensor
    teacher: tl.tensor


class Block(NamedTuple):
    """Some classes' levels in the two models. Padding reads as a class that both mask."""

    classes: ClassIndex
    student: tl.tensor
    teacher: tl.tensor
    slope: tl.tensor  # of the student's level


class Softmax(NamedTuple):
    """A model's highest level, and the sum of exp(gap) over all classes but one at that level."""

    top: tl.tensor
    others: tl.tensor


class Softmaxes(NamedTuple):
    student: Softmax
    teacher: Softmax
    teacher_at_pivot: tl.tensor  # its level


class Normalizers(NamedTuple):
    student_top: tl.tensor
    teacher_top: tl.tensor
    student_log2_sum: tl.tensor
    teacher_log2_sum: tl.tensor
    sum_ratio: tl.tensor  # the difference of those two, in `Scalars.ratio_unit`
    pivot_level: tl.tensor  # the student's top; or NaN, which equals no level, if there is no pivot


class Sums(NamedTuple):
    loss: tl.tensor
    surprise: tl.tensor  # the student's entropy, in bits
    # These two leave out the pivot.
    pull: tl.tensor
    overlap: tl.tensor


class Comparison(NamedTuple):
    """What the second and third passes know of the rows."""

    rows: Rows
    normalizers: Normalizers
    divergence: Divergence
    factor: tl.tensor  # on the gradient
    masked: tl.tensor  # the gradient is zero, whatever the row holds


class Centering(NamedTuple):
    by_overlap: tl.tensor  # the gradient is taken from the overlaps, and not from the pulls
    center: tl.tensor  # the sum of those
    pivot_gradient: tl.tensor


@triton.jit
def _load(
    index: ClassIndex,
    wanted: tl.tensor,
    rows: Rows,
    args: DistillationArguments,
    in_body: tl.constexpr,
    last_read: tl.constexpr,
    spec: tl.constexpr,
) -> Logits:
    eviction: tl.constexpr = eviction_policy(last_read, spec.column_partials)
    width: tl.constexpr = spec.logits_width if in_body else 0
    teacher_width: tl.constexpr = spec.target_width if in_body else 0
    return Logits(
        load_tile(args.logits, index, wanted, rows, MINUS_INFINITY, width, eviction, spec),
        load_tile(args.teacher, index, wanted, rows, MINUS_INFINITY, teacher_width, eviction, spec),
    )


@triton.jit
def _make_block(index: ClassIndex, logits: Logits, scalars: Scalars, spec: tl.constexpr) -> Block:
    student, teacher = (
        as_real(logits.student, scalars.chain),
        as_real(logits.teacher, scalars.chain),
    )
    slope = tl.full((1, 1), 1, student.dtype)
    if spec.capped:
        student, slope = capped_level(student, scalars.student)
    if spec.teacher_capped:
        teacher, _ = capped_level(teacher, scalars.teacher)
    return Block(index, student, teacher, slope)


@triton.jit
def _read_edges(
    wanted: tl.tensor, rows: Rows, args: DistillationArguments, spec: tl.constexpr
) -> Block:
    index = edge_index(True, rows, args, spec)
    return _make_block(
        index, _load(index, wanted, rows, args, False, False, spec), args.scalars, spec
    )


@triton.jit
def _pass_over_body(
    visit: tl.constexpr,
    state: tl.tensor,
    known: tl.tensor,
    steps: tl.tensor,
    wanted: tl.tensor,
    rows: Rows,
    args: DistillationArguments,
    number: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """Make pass 1, 2 or 3, in which `visit` takes the state and a block, and returns the next."""
    last_read: tl.constexpr = number == (2 if spec.divergence == "forward" else 3)
    step = tl.maximum(steps - 1, 0) if number == 2 else steps * 0
    index = block_index(step, rows, spec)
    ahead = _load(index, wanted & (steps > 0), rows, args, True, last_read, spec)
    while steps > 0:
        block = _make_block(block_index(step, rows, spec), ahead, args.scalars, spec)
        steps -= 1
        step = tl.maximum(step - 1, 0) if number == 2 else step + 1
        # The next block is on its way during this one's arithmetic.
        following = block_index(step, rows, spec)
        ahead = _load(following, wanted & (steps > 0), rows, args, True, last_read, spec)
        state = visit(state, block, known, args, True, spec)
    return state


@triton.jit
def _for_each_column(value: tl.constexpr, like: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    columns: tl.constexpr = spec.block // spec.column if spec.column_partials else spec.rows
    return tl.full((1, columns), value, like.dtype)


@triton.jit
def _add_levels(old: Softmax, levels: tl.tensor, model: Levels) -> Softmax:
    top = tl.maximum(reduce_like(levels, tl.max, old.top), old.top)
    gaps, rises = levels - shift_of(top), top > old.top
    below = reduce_like(tl.where(gaps == 0, 0.0, tl.exp2(gaps * model.unit_log2)), tl.sum, top)
    ties = reduce_like(tl.where(gaps == 0, 1.0, 0.0), tl.sum, top) - tl.where(rises, 1.0, 0.0)
    decay = tl.exp2((old.top - top) * model.unit_log2)
    earlier = tl.where(rises, tl.fma(old.others, decay, decay), old.others)
    return Softmax(top, earlier + (below + ties))


@triton.jit
def _add_to_softmaxes(
    old: Softmaxes,
    block: Block,
    scalars: Scalars,
    args: DistillationArguments,
    in_body: tl.constexpr,
    spec: tl.constexpr,
) -> Softmaxes:
    student = _add_levels(old.student, block.student, scalars.student)
    at_top = tl.where(block.student - shift_of(student.top) == 0, block.teacher, MINUS_INFINITY)
    at_pivot = reduce_like(at_top, tl.max, student.top)
    at_pivot = tl.where(student.top > old.student.top, at_pivot, old.teacher_at_pivot)
    return Softmaxes(student, _add_levels(old.teacher, block.teacher, scalars.teacher), at_pivot)


@triton.jit
def _total(columns: tl.tensor) -> tl.tensor:
    return tl.sum(columns, 1, keep_dims=True)


@triton.jit
def _combine(columns: Softmax, model: Levels) -> Softmax:
    top = tl.max(columns.top, 1, keep_dims=True)
    gaps = columns.top - shift_of(top)
    decay = tl.exp2(gaps * model.unit_log2)
    below = _total(tl.fma(columns.others, decay, tl.where(gaps == 0, 0.0, decay)))
    ties = _total(tl.where(gaps == 0, 1.0, 0.0))
    return Softmax(top, below + tl.maximum(ties - 1, 0.0))


@triton.jit
def _find_softmaxes(
    steps: tl.tensor, wanted: tl.tensor, rows: Rows, args: DistillationArguments, spec: tl.constexpr
) -> Softmaxes:
    scalars = args.scalars
    lowest = _for_each_column(MINUS_INFINITY, scalars.chain, spec)
    empty = Softmax(lowest, _for_each_column(0, scalars.chain, spec))
    found = Softmaxes(empty, empty, lowest)
    found = _pass_over_body(_add_to_softmaxes, found, scalars, steps, wanted, rows, args, 1, spec)
    if spec.column_partials:
        student = _combine(found.student, scalars.student)
        at_top = tl.where(found.student.top == student.top, found.teacher_at_pivot, MINUS_INFINITY)
        teacher = _combine(found.teacher, scalars.teacher)
        found = Softmaxes(student, teacher, tl.max(at_top, 1, keep_dims=True))
    if spec.peeled:
        edges = _read_edges(wanted, rows, args, spec)
        found = _add_to_softmaxes(found, edges, scalars, args, False, spec)
    return found


@triton.jit
def _nan_if_undefined(model: Softmax) -> tl.tensor:
    """Return NaN for a row that has no distribution, and otherwise 0."""
    return model.others * 0 + model.top * 0


@triton.jit
def _normalizers(p: Softmax, y: Softmax, scalars: Scalars) -> Normalizers:
    spread = log1p(tl.abs(p.others - y.others) / (1 + tl.minimum(p.others, y.others)))
    sum_ratio = tl.where(p.others < y.others, -spread, spread) * scalars.inverse_ratio_unit
    p_log2_sum, y_log2_sum = log1p(p.others) * LOG2_E, log1p(y.others) * LOG2_E
    pivot_level = tl.where(p.others < 0.5, p.top, float("nan"))
    return Normalizers(p.top, y.top, p_log2_sum, y_log2_sum, sum_ratio, pivot_level)


@triton.jit
def _comparison(
    found: Softmaxes,
    counted: tl.tensor,
    inverse_divisor: tl.tensor,
    rows: Rows,
    tiled: TiledArguments,
    spec: tl.constexpr,
) -> Comparison:
    args, student, teacher = tiled.own, found.student, found.teacher
    factor, masked = gradient_factor(counted, read_scales(rows, tiled.scaling), inverse_divisor)
    factor = factor * args.scalars.chain + _nan_if_undefined(student) + _nan_if_undefined(teacher)
    writes = rows.exists & not_null(args.grad.base)
    rows = Rows(rows.number, writes, rows.outer, rows.inner, rows.head, rows.body)
    normalizers = _normalizers(student, teacher, args.scalars)
    return Comparison(rows, normalizers, make_divergence(args, spec), factor, masked)


@triton.jit
def _compare(
    student: tl.tensor, teacher: tl.tensor, known: Comparison, scalars: Scalars, spec: tl.constexpr
) -> tuple[ClassTerms, tl.tensor]:
    """Return the terms of classes with these levels, and log2 p."""
    n = known.normalizers
    student_gap, teacher_gap = student - n.student_top, teacher - n.teacher_top
    log2_p = tl.fma(student_gap, scalars.student.unit_log2, -n.student_log2_sum)
    log2_y = tl.fma(teacher_gap, scalars.teacher.unit_log2, -n.teacher_log2_sum)
    ratio = tl.fma(student_gap, scalars.student.share, teacher_gap * -scalars.teacher.share)
    ratio -= n.sum_ratio
    ratio = tl.where(ratio == ratio, ratio, 0.0)  # it is NaN at a class that both models mask
    greater = tl.exp2(tl.maximum(log2_p, log2_y))
    return class_terms(ratio, greater, known.divergence, scalars, spec), log2_p


@triton.jit
def _write_gradient(
    values: tl.tensor,
    block: Block,
    known: Comparison,
    args: DistillationArguments,
    in_body: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    values = tl.where(known.masked, 0.0, values * known.factor * block.slope)
    store_tile(
        args.grad, block.classes, known.rows, values, spec.grad_width if in_body else 0, spec
    )


@triton.jit
def _add_to_sums(
    sums: Sums,
    block: Block,
    known: Comparison,
    args: DistillationArguments,
    in_body: tl.constexpr,
    spec: tl.constexpr,
) -> Sums:
    loss, surprise, pull, overlap = sums
    terms, log2_p = _compare(block.student, block.teacher, known, args.scalars, spec)
    loss += reduce_like(terms.loss, tl.sum, loss)
    if spec.with_entropy:
        surprise -= reduce_like(product(terms.student, log2_p), tl.sum, loss)
    if spec.divergence == "forward":
        _write_gradient(terms.pull, block, known, args, in_body, spec)
    else:
        is_pivot = block.student == known.normalizers.pivot_level
        pull += reduce_like(tl.where(is_pivot, 0.0, terms.pull), tl.sum, loss)
        if spec.divergence != "reverse":
            overlap += reduce_like(tl.where(is_pivot, 0.0, terms.overlap), tl.sum, loss)
    return Sums(loss, surprise, pull, overlap)


@triton.jit
def _find_sums(
    steps: tl.tensor,
    wanted: tl.tensor,
    known: Comparison,
    args: DistillationArguments,
    spec: tl.constexpr,
) -> Sums:
    zero, rows = _for_each_column(0, args.scalars.chain, spec), known.rows
    sums = Sums(zero, zero, zero, zero)
    sums = _pass_over_body(_add_to_sums, sums, known, steps, wanted, rows, args, 2, spec)
    if spec.column_partials:
        sums = Sums(
            _total(sums.loss), _total(sums.surprise), _total(sums.pull), _total(sums.overlap)
        )
    if spec.peeled:
        sums = _add_to_sums(sums, _read_edges(wanted, rows, args, spec), known, args, False, spec)
    return sums


@triton.jit
def _write_centered(
    centering: Centering,
    block: Block,
    known: Comparison,
    args: DistillationArguments,
    in_body: tl.constexpr,
    spec: tl.constexpr,
) -> Centering:
    terms, _ = _compare(block.student, block.teacher, known, args.scalars, spec)
    values = terms.pull
    if spec.divergence != "reverse":
        values = tl.where(centering.by_overlap, terms.overlap, values)
    values = tl.fma(terms.student, -centering.center, values)
    is_pivot = block.student == known.normalizers.pivot_level
    values = tl.where(is_pivot, centering.pivot_gradient, values)
    _write_gradient(values, block, known, args, in_body, spec)
    return centering


@triton.jit
def _center_pulls(
    steps: tl.tensor,
    found: Softmaxes,
    sums: Sums,
    known: Comparison,
    args: DistillationArguments,
    spec: tl.constexpr,
) -> None:
    """Write the gradient of a divergence that needs the sums."""
    rows, normalizers, divergence, factor, masked = known
    student = found.student
    pivot = _compare(student.top, found.teacher_at_pivot, known, args.scalars, spec)[0]
    has_pivot = student.top == normalizers.pivot_level
    overlap = sums.overlap + tl.where(has_pivot, pivot.overlap, 0.0)
    by_overlap = overlap < divergence.little_overlap
    center = tl.where(by_overlap, overlap, sums.pull + tl.where(has_pivot, pivot.pull, 0.0))
    of_others = student.others / (1 + student.others)
    pivot_gradient = center * of_others - tl.where(by_overlap, sums.overlap, sums.pull)
    centering = Centering(by_overlap, center, pivot_gradient)
    factor *= tl.where(by_overlap, -divergence.overlap_weight, divergence.pull_weight)
    known = Comparison(rows, normalizers, divergence, factor, masked)
    _pass_over_body(_write_centered, centering, known, steps, ~masked, rows, args, 3, spec)
    if spec.peeled:
        _write_centered(centering, _read_edges(~masked, rows, args, spec), known, args, False, spec)


@triton.jit
def _do_tile(
    tile: tl.tensor, inverse_divisor: tl.tensor, tiled: TiledArguments, spec: tl.constexpr
) -> tl.tensor:
    args = tiled.own
    rows, by_row, has_grad = locate(tile, args, spec), args.by_row, not_null(args.grad.base)
    counted = rows.exists & (load_rows(by_row.mask, rows, 1) != 0)
    has_extras = not_null(by_row.row_loss) | not_null(by_row.entropy)
    wanted = needs_logits(counted, rows, tiled.scaling, has_extras)
    all_steps = tl.cdiv(rounded(args.classes, spec.vector if spec.peeled else 1), spec.block)
    steps = tl.where(tl.max(tl.where(wanted, 1.0, 0.0)) > 0, all_steps, 0)

    found = _find_softmaxes(steps, wanted, rows, args, spec)
    undefined = _nan_if_undefined(found.student) + _nan_if_undefined(found.teacher)
    if spec.divergence == "forward":
        steps = tl.where(has_grad, all_steps, steps)
    known = _comparison(found, counted, inverse_divisor, rows, tiled, spec)
    sums = _find_sums(steps, wanted, known, args, spec)

    loss = tl.where(sums.loss < 0, 0.0, sums.loss) * known.divergence.loss_weight + undefined
    weighted = weighted_loss(loss, counted, read_scales(rows, tiled.scaling))
    store_rows(by_row.losses, 0, rows, weighted)
    store_rows(by_row.row_loss, 0, rows, tl.where(counted, loss, 0.0))
    if spec.with_entropy:
        entropy = sums.surprise * LN_2 + _nan_if_undefined(found.student)
        store_rows(by_row.entropy, 0, rows, tl.where(counted, entropy, 0.0))
    if spec.divergence != "forward":
        # Made again, since the second pass has no registers to spare for the gradient's factor.
        known = _comparison(found, counted, inverse_divisor, rows, tiled, spec)
        _center_pulls(tl.where(has_grad, all_steps, 0), found, sums, known, args, spec)
    return weighted


@triton.jit
def rjm_distillation(args: TiledArguments, spec: tl.constexpr) -> None:
    for_each_tile(_do_tile, args, spec)
