"""Chooses the form of kernel for a problem, and shares the problem out among programs."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import torch

from .arguments import VECTOR_BYTES, Form
from .settings import Settings

_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_MAX_THREADS = 1024
_MAX_BLOCK = 32768  # the end of a row's last block must fit in 32 bits
_MAX_STEPS = 64  # a longer chain of float32 additions would drift
_MIN_ACROSS_RUN = 32  # adjacent rows; fewer do not fill a warp
_SECTOR_BYTES = 32
_MAX_NARROW_BYTES = 64  # a thread reads so short a row by itself, through the L1 cache
_MIN_PEELED_CLASSES = 128  # below this a row's edges would cost as much as its body


class Limits(NamedTuple):
    warp_size: int
    processors: int


class Layout(NamedTuple):
    """A tensor as (outer, C, inner), in elements."""

    dtype: torch.dtype
    offset: int  # from the aligned address below it
    outer_stride: int
    class_stride: int
    inner_stride: int


class Request(NamedTuple):
    """All of a launch that its plan depends on."""

    outer: int
    classes: int
    inner: int
    logits: Layout
    given: Layout | None
    grad: Layout | None
    soft: bool
    weighted: bool
    capped: bool
    predicts: bool
    sums: bool
    backward: bool


class Method(enum.Enum):
    HELD = enum.auto()
    STREAMED = enum.auto()
    SPLIT = enum.auto()
    BACKWARD = enum.auto()


class Plan(NamedTuple):
    method: Method
    form: Form
    request: Request  # with its dimensions as the kernels see them
    tiles: int
    parts: int
    steps: int


class _Tile(NamedTuple):
    block: int
    rows: int
    warps: int
    vector: int
    held: bool
    strands: bool = False
    peeled: bool = False
    span: int = 1
    grad_span: int = 1
    registers: int = 0


def make_plan(request: Request, settings: Settings, limits: Limits) -> Plan:
    """The tile sets the order of additions, so it depends on neither `grad` nor `predicts`."""
    across = _lies_across(request)
    request = _simplified(request, across)
    tile = (_tile_across if across else _tile_along)(request, settings, limits)
    tiles = _ceil_div(request.outer * request.inner, tile.rows)
    blocks = 1 if tile.held else _ceil_div(request.classes, tile.block)
    if request.backward:
        method, parts = Method.BACKWARD, blocks
    elif tile.held:
        method, parts = Method.HELD, 1
    else:
        to_fill = settings.programs_per_processor * limits.processors // tiles
        # Each part reads the sums of all parts, which must stay small beside its own classes.
        affordable = math.isqrt(request.classes)
        parts = min(max(to_fill, _ceil_div(blocks, _MAX_STEPS)), blocks, affordable)
        method = Method.STREAMED if parts == 1 else Method.SPLIT
    steps = _ceil_div(blocks, parts)
    form = _form(request, tile, across, limits)
    return Plan(method, form, request, tiles, _ceil_div(blocks, steps), steps)


def _lies_across(request: Request) -> bool:
    logits = request.logits
    if request.inner == 1:
        return 0 < logits.outer_stride < logits.class_stride
    return logits.inner_stride < logits.class_stride and request.inner >= _MIN_ACROSS_RUN


def _simplified(request: Request, across: bool) -> Request:
    """Make adjacent rows the inner dimension, or drop an inner one that continues the outer."""
    outer, inner = request.outer, request.inner
    tensors = {
        name: layout
        for name in ("logits", "given", "grad")
        if (layout := getattr(request, name)) is not None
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
    return request._replace(outer=outer, inner=inner, **tensors)


def _register_cost(request: Request) -> int:
    """Return roughly how many times the registers of the plainest kernel a logit takes."""
    per_class_shares = request.given is not None or request.weighted
    doublings = (
        request.soft,
        per_class_shares,
        request.capped,
        request.logits.dtype is torch.float64,
    )
    return 1 << sum(doublings)


def _tile_along(request: Request, settings: Settings, limits: Limits) -> _Tile:
    logits, classes, cost = request.logits, request.classes, _register_cost(request)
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
    if block > settings.held_classes // (cost * (4 if request.backward else crowding)):
        smaller = cost > 2 or request.backward
        warps = _warps_for(settings.stream_warps // (2 if smaller else 1), limits)
        # Without vectors each load keeps an address of its own.
        vectors = 1 if vector == 1 else max(settings.stream_vectors // cost, 1)
        block = min(warps * limits.warp_size * vectors * widest, _MAX_BLOCK)
        registers = settings.stream_registers if cost == 1 and not request.predicts else 0
        return _Tile(block, 1, warps, vector, False, True, peeled, registers=registers)

    sharing = block // max(settings.held_per_thread // cost, vector)  # threads a row
    narrow = block * size <= _MAX_NARROW_BYTES
    sharing = max(
        sharing, 1 if narrow or logits.class_stride != 1 else _SECTOR_BYTES // (vector * size)
    )
    sharing = min(sharing, _warps_for(settings.held_warps // crowding, limits) * limits.warp_size)
    warps = max(_warps_for(settings.group_warps, limits), sharing // limits.warp_size)
    rows, span = warps * limits.warp_size // sharing, sharing * vector
    # Nothing gathers a thread's stores as L1 does its loads, so narrow rows go out side by side.
    return _Tile(block, rows, warps, vector, True, False, peeled, span, block if narrow else span)


def _tile_across(request: Request, settings: Settings, limits: Limits) -> _Tile:
    logits, cost = request.logits, _register_cost(request)
    warps = _warps_for(settings.group_warps, limits)
    block = _power_of_two(request.classes)
    held = block <= settings.across_classes // cost
    per_thread = max(settings.held_per_thread // cost, 1)
    if not held:
        block = min(per_thread, 8)
    # A thread takes whole rows while it can, so that their sums need no exchange.
    rows_per_thread = min(max(per_thread // block, 1), 4)
    vector = 1
    if logits.inner_stride == 1:
        widest = min(VECTOR_BYTES // logits.dtype.itemsize, rows_per_thread)
        starts = (logits.offset, logits.outer_stride, logits.class_stride)
        vector = math.gcd(widest, request.inner, *starts)
    sharing = max(block // per_thread, 1)  # warps a row
    warps = min(max(warps, sharing), _MAX_THREADS // limits.warp_size)
    rows = max(warps // sharing, 1) * limits.warp_size * vector
    return _Tile(block, rows, warps, vector, held)


def _form(request: Request, tile: _Tile, across: bool, limits: Limits) -> Form:
    logits, given = request.logits, request.given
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

    return Form(
        element=_TYPE_NAMES[logits.dtype],
        given="" if given is None else _TYPE_NAMES[given.dtype],
        soft=request.soft,
        weighted=request.weighted,
        capped=request.capped,
        predicts=request.predicts,
        sums=request.sums,
        block=tile.block,
        rows=tile.rows,
        column=min(tile.block, widest) if tile.rows == 1 else tile.block,
        warps=tile.warps,
        threads=tile.warps * limits.warp_size,
        registers=tile.registers,
        across=across,
        nested=across or request.inner > 1,
        strands=tile.strands,
        peeled=tile.peeled,
        vector=tile.vector,
        span=tile.span,
        grad_span=tile.grad_span,
        logits_width=width(logits),
        given_width=0 if given is None else width(given),
        grad_width=width(request.grad or logits),
    )


def _warps_for(wanted: int, limits: Limits) -> int:
    """The table counts warps of 32 threads."""
    return max(min(32 * wanted, _MAX_THREADS) // limits.warp_size, 1)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)
