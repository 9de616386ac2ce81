"""Chooses the tile in which a program reads and writes rows of logits."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from .geometry import Geometry, TensorLayout
from .signature import VECTOR_BYTES, DeviceLimits
from .tuning import Tuning

_MAX_THREADS = 1024
_MAX_BLOCK = 32768  # the end of a row's last block must fit in 32 bits
_SECTOR_BYTES = 32
_MAX_NARROW_BYTES = 64  # a thread reads so short a row by itself, through the L1 cache
_MIN_PEELED_CLASSES = 128  # below this a row's edges would cost as much as its body


@dataclasses.dataclass(frozen=True)
class TileSpec:
    """How a program reads and writes its tile, which is `block` classes by `rows` rows."""

    block: int
    rows: int
    column: int  # classes down axis 0: `block`, or 16 bytes of a single row
    warps: int
    threads: int
    registers: int  # a thread's cap, unless the kernel then spills; 0 leaves it to ptxas
    held: bool  # one block has a whole row
    across: bool  # neighbours in memory are rows, not classes
    nested: bool  # a row has an inner coordinate as well as an outer one
    column_partials: bool  # a single long row, whose columns keep a partial each until its end
    peeled: bool  # the classes before and after a row's aligned body go in a tile of their own
    vector: int  # this many neighbours are all inside a body or all outside it
    span: int  # classes that the threads of a row load side by side
    grad_span: int  # and store
    # For each tensor: so many neighbours are adjacent and aligned; 0 promises nothing.
    logits_width: int
    target_width: int  # of probabilities, or of a teacher's logits
    grad_width: int


class Demand(NamedTuple):
    """What a kernel asks of its registers."""

    cost: int  # roughly how many a logit needs, as a multiple of the plain loss's
    soft: bool = False  # it has many sums for each column
    backward: bool = False  # it has none


class _Shape(NamedTuple):
    """The fields of `TileSpec` that are chosen. The others follow from them."""

    block: int
    rows: int
    warps: int
    vector: int
    held: bool
    peeled: bool = False
    span: int = 1
    grad_span: int = 1
    registers: int = 0


def tile_for(geometry: Geometry, demand: Demand, tuning: Tuning, limits: DeviceLimits) -> TileSpec:
    """The tile sets the order of additions, so it must not depend on which outputs are wanted."""
    logits, across = geometry.logits, geometry.across
    shape = (_tile_across if across else _tile_along)(geometry, demand, tuning, limits)
    widest = VECTOR_BYTES // logits.dtype.itemsize

    def width(x: TensorLayout) -> int:
        if (x.inner_stride if across else x.class_stride) != 1:
            return 0
        starts = [x.offset, x.outer_stride, x.class_stride if across else x.inner_stride]
        if shape.peeled:  # bodies start where the logits' do
            theirs = (logits.offset, logits.outer_stride, logits.inner_stride)
            starts = [mine - other for mine, other in zip(starts, theirs, strict=True)]
        common = math.gcd(shape.vector, VECTOR_BYTES // x.dtype.itemsize, *starts)
        # Single rows are not known to be adjacent: the next may belong to another image.
        return 0 if across and common == 1 else common

    return TileSpec(
        **shape._asdict(),
        column=min(shape.block, widest) if shape.rows == 1 else shape.block,
        threads=shape.warps * limits.warp_size,
        across=across,
        nested=across or geometry.inner > 1,
        column_partials=not (shape.held or across),
        logits_width=width(logits),
        target_width=0 if geometry.target is None else width(geometry.target),
        grad_width=width(geometry.grad or logits),
    )


def _tile_along(geometry: Geometry, demand: Demand, tuning: Tuning, limits: DeviceLimits) -> _Shape:
    logits, classes, cost = geometry.logits, geometry.classes, demand.cost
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
    if block > tuning.held_classes // (cost * (4 if demand.backward else crowding)):
        smaller = cost > 2 or demand.backward
        warps = _warps_for(tuning.stream_warps // (2 if smaller else 1), limits)
        # Without vectors each load keeps an address of its own.
        fewer = max(cost // 2, 2 if demand.soft else 1)
        vectors = 1 if vector == 1 else max(tuning.stream_vectors // fewer, 1)
        block = min(warps * limits.warp_size * vectors * widest, _MAX_BLOCK)
        registers = tuning.stream_registers if cost <= 2 else 0
        return _Shape(block, 1, warps, vector, held=False, peeled=peeled, registers=registers)

    sharing = block // max(tuning.held_per_thread // cost, vector)  # threads a row
    narrow = block * size <= _MAX_NARROW_BYTES
    sharing = max(
        sharing, 1 if narrow or logits.class_stride != 1 else _SECTOR_BYTES // (vector * size)
    )
    sharing = min(sharing, _warps_for(tuning.held_warps // crowding, limits) * limits.warp_size)
    warps = max(_warps_for(tuning.group_warps, limits), sharing // limits.warp_size)
    rows, span = warps * limits.warp_size // sharing, sharing * vector
    # Nothing gathers a thread's stores as L1 does its loads, so narrow rows go out side by side.
    grad_span = block if narrow else span
    return _Shape(
        block, rows, warps, vector, held=True, peeled=peeled, span=span, grad_span=grad_span
    )


def _tile_across(
    geometry: Geometry, demand: Demand, tuning: Tuning, limits: DeviceLimits
) -> _Shape:
    logits, cost = geometry.logits, demand.cost
    warps = _warps_for(tuning.group_warps, limits)
    block = _power_of_two(geometry.classes)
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
        vector = math.gcd(widest, geometry.inner, *starts)
    sharing = max(block // per_thread, 1)  # warps a row
    warps = min(max(warps, sharing), _MAX_THREADS // limits.warp_size)
    rows = max(warps // sharing, 1) * limits.warp_size * vector
    return _Shape(block, rows, warps, vector, held)


def _warps_for(wanted: int, limits: DeviceLimits) -> int:
    """The table counts warps of 32 threads."""
    return max(min(32 * wanted, _MAX_THREADS) // limits.warp_size, 1)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
