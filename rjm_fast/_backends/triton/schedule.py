"""Chooses the form of kernel for a problem, and shares the problem out among programs."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from typing import NamedTuple

import torch

from .arguments import Specialization, TileSpec
from .signature import REGISTER_FILE, TYPE_NAMES, VECTOR_BYTES, DeviceLimits
from .tuning import Tuning

_MAX_THREADS = 1024
_MAX_BLOCK = 32768  # the end of a row's last block must fit in 32 bits
_MAX_STEPS = 64  # a longer chain of float32 additions would drift
_MIN_ACROSS_RUN = 32  # adjacent rows; fewer do not fill a warp
_SECTOR_BYTES = 32
_MAX_NARROW_BYTES = 64  # a thread reads so short a row by itself, through the L1 cache
_MIN_PEELED_CLASSES = 128  # below this a row's edges would cost as much as its body


class Layout(NamedTuple):
    """A tensor as (outer, C, inner), in elements."""

    dtype: torch.dtype
    offset: int  # from the aligned address below it
    outer_stride: int
    class_stride: int
    inner_stride: int


class ScheduleKey(NamedTuple):
    """All of a launch that its schedule depends on: the shape, the layouts and the features."""

    outer: int
    classes: int
    inner: int
    logits: Layout
    probabilities: Layout | None  # or a teacher's logits
    grad: Layout | None
    soft: bool = False
    weighted: bool = False
    evenly_smoothed: bool = False
    capped: bool = False
    predicts: bool = False
    with_moment: bool = False
    differentiable_entropy: bool = False
    with_entropy_gradient: bool = False
    sums_only: bool = False
    backward: bool = False


class KernelForm(enum.Enum):
    HELD = enum.auto()
    STREAMED = enum.auto()
    SPLIT_K = enum.auto()
    BACKWARD = enum.auto()


class Schedule(NamedTuple):
    """Which kernel runs, and on what grid. The counts are those of `arguments.Grid`."""

    form: KernelForm
    spec: Specialization
    key: ScheduleKey  # with its dimensions as the kernels see them
    tiles: int
    splits: int
    steps: int


class _TileShape(NamedTuple):
    block: int
    rows: int
    warps: int
    vector: int
    held: bool
    column_partials: bool = False
    peeled: bool = False
    span: int = 1
    grad_span: int = 1
    registers: int = 0


def make_schedule(key: ScheduleKey, tuning: Tuning, limits: DeviceLimits) -> Schedule:
    """The tile sets the order of additions, so it must not depend on which outputs are wanted."""
    across = _lies_across(key)
    key = _simplified(key, across)
    tile, spec = _tiling(key._replace(outer=1), across, tuning, limits)
    tiles = _ceil_div(key.outer * key.inner, tile.rows)
    blocks = 1 if tile.held else _ceil_div(key.classes, tile.block)
    if key.backward:
        form, splits = KernelForm.BACKWARD, blocks
    elif tile.held:
        form, splits = KernelForm.HELD, 1
    else:
        to_fill = tuning.programs_per_processor * limits.processors // tiles
        # Each split reads the partials of all, which must stay small beside its own classes.
        affordable = math.isqrt(key.classes)
        splits = min(max(to_fill, _ceil_div(blocks, _MAX_STEPS)), blocks, affordable)
        form = KernelForm.STREAMED if splits == 1 else KernelForm.SPLIT_K
    steps = _ceil_div(blocks, splits)
    return Schedule(form, spec, key, tiles, _ceil_div(blocks, steps), steps)


@functools.lru_cache(maxsize=1024)
def _tiling(
    key: ScheduleKey, across: bool, tuning: Tuning, limits: DeviceLimits
) -> tuple[_TileShape, Specialization]:
    """Return the part of a schedule that is the same for every batch size."""
    tile = (_tile_across if across else _tile_along)(key, _register_cost(key), tuning, limits)
    return tile, _specialization(key, _tile_spec(key, tile, across, limits))


def distillation_tile(
    key: ScheduleKey, tuning: Tuning, limits: DeviceLimits
) -> tuple[ScheduleKey, TileSpec]:
    """Return the key with its dimensions as the kernel sees them, and the tile.

    A row that does not fit one block is read a block at a time, and is never split.
    """
    across = _lies_across(key)
    key, per_thread = _simplified(key, across), tuning.distillation_per_thread
    sizes = dataclasses.replace(
        tuning,
        held_classes=32 * tuning.distillation_warps * per_thread,
        held_per_thread=per_thread,
        held_warps=tuning.distillation_warps,
        across_classes=per_thread,
        stream_vectors=max(per_thread * min(key.logits.dtype.itemsize, 4) // VECTOR_BYTES, 1),
        stream_warps=tuning.distillation_warps,
    )
    cost = 2 if key.logits.dtype is torch.float64 else 1
    tile = (_tile_across if across else _tile_along)(key, cost, sizes, limits)
    most = REGISTER_FILE // (tile.warps * limits.warp_size)
    tile = tile._replace(registers=min(tuning.distillation_registers, most))
    return key, _tile_spec(key, tile, across, limits)


def layout_of(tensor: torch.Tensor) -> Layout:
    dtype, strides = tensor.dtype, tensor.stride()
    offset = tensor.data_ptr() % VECTOR_BYTES // dtype.itemsize
    inner_stride = strides[2] if len(strides) == 3 and tensor.shape[2] > 1 else 0
    return Layout(dtype, offset, strides[0], strides[1], inner_stride)


def _lies_across(key: ScheduleKey) -> bool:
    logits = key.logits
    if key.inner == 1:
        return 0 < logits.outer_stride < logits.class_stride
    return logits.inner_stride < logits.class_stride and key.inner >= _MIN_ACROSS_RUN


def _simplified(key: ScheduleKey, across: bool) -> ScheduleKey:
    """Make adjacent rows the inner dimension, or drop an inner one that continues the outer."""
    outer, inner = key.outer, key.inner
    tensors = {
        name: layout
        for name in ("logits", "probabilities", "grad")
        if (layout := getattr(key, name)) is not None
    }
    continues = all(x.outer_stride == inner * x.inner_stride for x in tensors.values())
    if across and inner == 1:
        outer, inner = 1, outer
        for name, x in tensors.items():
            tensors[name] = x._replace(outer_stride=0, inner_stride=x.outer_stride)
    elif not across and inner > 1 and continues:
        outer, inner = outer * inner, 1
        for name, x in tensors.items():
            tensors[name] = x._replace(outer_stride=x.inner_stride, inner_stride=0)
    return key._replace(outer=outer, inner=inner, **tensors)


def _register_cost(key: ScheduleKey) -> int:
    """Return roughly how many registers a logit needs, as a multiple of the plain loss's."""
    per_class_shares = key.probabilities is not None or key.weighted
    doublings = (
        key.soft,
        per_class_shares,
        key.capped,
        key.logits.dtype is torch.float64,
    )
    return 1 << sum(doublings)


def _tile_along(key: ScheduleKey, cost: int, tuning: Tuning, limits: DeviceLimits) -> _TileShape:
    logits, classes = key.logits, key.classes
    size = logits.dtype.itemsize
    widest = VECTOR_BYTES // size
    vector, peeled = 1, False
    if logits.class_stride == 1:
        starts = (logits.offset, logits.outer_stride, logits.inner_stride)
        vector = math.gcd(widest, classes, *starts)
        if vector < widest and classes >= _MIN_PEELED_CLASSES:
            vector, peeled = widest, True

    block = _power_of_two(max(classes // vector, 1) * vector)
    # The plainest kernel fills the register file. Any other gets half the threads, to be safe.
    crowding = 2 if cost > 1 or peeled else 1
    # Backward gains nothing from holding a row, and small programs overlap better.
    if block > tuning.held_classes // (cost * (4 if key.backward else crowding)):
        smaller = cost > 2 or key.backward
        warps = _warps_for(tuning.stream_warps // (2 if smaller else 1), limits)
        # Without vectors each load keeps an address of its own.
        fewer = max(cost // 2, 2 if key.soft else 1)
        vectors = 1 if vector == 1 else max(tuning.stream_vectors // fewer, 1)
        block = min(warps * limits.warp_size * vectors * widest, _MAX_BLOCK)
        registers = tuning.stream_registers if cost <= 2 else 0
        return _TileShape(block, 1, warps, vector, False, True, peeled, registers=registers)

    sharing = block // max(tuning.held_per_thread // cost, vector)  # threads a row
    narrow = block * size <= _MAX_NARROW_BYTES
    sharing = max(
        sharing, 1 if narrow or logits.class_stride != 1 else _SECTOR_BYTES // (vector * size)
    )
    sharing = min(sharing, _warps_for(tuning.held_warps // crowding, limits) * limits.warp_size)
    warps = max(_warps_for(tuning.group_warps, limits), sharing // limits.warp_size)
    rows, span = warps * limits.warp_size // sharing, sharing * vector
    # Nothing gathers a thread's stores as L1 does its loads, so narrow rows go out side by side.
    return _TileShape(
        block, rows, warps, vector, True, False, peeled, span, block if narrow else span
    )


def _tile_across(key: ScheduleKey, cost: int, tuning: Tuning, limits: DeviceLimits) -> _TileShape:
    logits = key.logits
    warps = _warps_for(tuning.group_warps, limits)
    block = _power_of_two(key.classes)
    held = block <= tuning.across_classes // cost
    per_thread = max(tuning.held_per_thread // cost, 1)
    if not held:
        block = min(per_thread, 8)
    # A thread takes whole rows while it can, so that their sums need no exchange.
    rows_per_thread = min(max(per_thread // block, 1), 4)
    vector = 1
    if logits.inner_stride == 1:
        widest = min(VECTOR_BYTES // logits.dtype.itemsize, rows_per_thread)
        starts = (logits.offset, logits.outer_stride, logits.class_stride)
        vector = math.gcd(widest, key.inner, *starts)
    sharing = max(block // per_thread, 1)  # warps a row
    warps = min(max(warps, sharing), _MAX_THREADS // limits.warp_size)
    rows = max(warps // sharing, 1) * limits.warp_size * vector
    return _TileShape(block, rows, warps, vector, held)


def _tile_spec(key: ScheduleKey, tile: _TileShape, across: bool, limits: DeviceLimits) -> TileSpec:
    logits, probabilities = key.logits, key.probabilities
    widest = VECTOR_BYTES // logits.dtype.itemsize

    def width(x: Layout) -> int:
        if (x.inner_stride if across else x.class_stride) != 1:
            return 0
        starts = [x.offset, x.outer_stride, x.class_stride if across else x.inner_stride]
        if tile.peeled:  # bodies start where the logits' do
            theirs = (logits.offset, logits.outer_stride, logits.inner_stride)
            starts = [mine - other for mine, other in zip(starts, theirs, strict=True)]
        common = math.gcd(tile.vector, VECTOR_BYTES // x.dtype.itemsize, *starts)
        # Single rows are not known to be adjacent: the next may belong to another image.
        return 0 if across and common == 1 else common

    return TileSpec(
        block=tile.block,
        rows=tile.rows,
        column=min(tile.block, widest) if tile.rows == 1 else tile.block,
        warps=tile.warps,
        threads=tile.warps * limits.warp_size,
        registers=tile.registers,
        across=across,
        nested=across or key.inner > 1,
        column_partials=tile.column_partials,
        peeled=tile.peeled,
        vector=tile.vector,
        span=tile.span,
        grad_span=tile.grad_span,
        logits_width=width(logits),
        target_width=0 if probabilities is None else width(probabilities),
        grad_width=width(key.grad or logits),
    )


def _specialization(key: ScheduleKey, tile: TileSpec) -> Specialization:
    return Specialization(
        **vars(tile),
        logits_type=TYPE_NAMES[key.logits.dtype],
        probability_type=TYPE_NAMES[key.probabilities.dtype] if key.probabilities else "",
        soft=key.soft,
        weighted=key.weighted,
        evenly_smoothed=key.evenly_smoothed,
        capped=key.capped,
        predicts=key.predicts,
        with_moment=key.with_moment,
        differentiable_entropy=key.differentiable_entropy,
        with_entropy_gradient=key.with_entropy_gradient,
        sums_only=key.sums_only,
    )


def _warps_for(wanted: int, limits: DeviceLimits) -> int:
    """The table counts warps of 32 threads."""
    return max(min(32 * wanted, _MAX_THREADS) // limits.warp_size, 1)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)
