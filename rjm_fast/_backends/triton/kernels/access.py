"""Loads and stores of tiles, in the shapes that make Triton pick the intended threads.

A tile of many rows is (classes, rows), and a value for each row is (1, rows). A tile of a single
row is (16 bytes of classes, columns), so that a column belongs to one thread.

Triton spreads threads along a contiguous axis until it is covered, and would give a row of 256
classes a whole warp, each thread of which repeats the row's mathematics. So memory sees a tile of
many rows *folded*: cut into spans of classes, one span a line. The span sets the threads a row.

No alignment is asserted with `multiple_of`. It is made, by `rounded`, in arithmetic that Triton can
follow; so a wrong schedule gives wrong numbers in the interpreter too, not a fault on a GPU alone.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Inputs
from ..geometry import View


class Rows(NamedTuple):
    number: tl.tensor
    exists: tl.tensor
    outer: tl.tensor
    inner: tl.tensor
    head: tl.tensor  # classes before the body
    body: tl.tensor  # classes in it, a whole number of vectors


class ClassIndex(NamedTuple):
    """The classes of a tile: `major + minor`, where `major` does not vary down a column."""

    major: tl.tensor
    minor: tl.tensor
    start: tl.tensor  # of a block, in the body
    place: tl.tensor  # of each of its classes, in the body
    inside: tl.tensor  # false for padding


@triton.jit
def rounded(value: tl.tensor, step: tl.constexpr) -> tl.tensor:
    if step > 1:
        value = value // step * step
    return value


@triton.jit
def row_start(view: View, rows: Rows, spec: tl.constexpr) -> tl.tensor:
    start = view.offset + rows.outer * view.outer_stride
    if spec.nested:
        start += rows.inner * view.inner_stride
    return start


@triton.jit
def locate(tile: tl.tensor, inputs: Inputs, spec: tl.constexpr) -> Rows:
    """Any `inputs` will do that has `logits`, `rows`, `inner` and `classes`."""
    number = tile.to(tl.int64) * spec.rows + tl.arange(0, spec.rows)[None, :]
    together: tl.constexpr = spec.vector if spec.across else 1
    exists = number < rounded(inputs.rows, together)
    outer, inner = number, number
    if spec.nested:
        outer = (number // together) // (inputs.inner // together)
        inner = number - outer * rounded(inputs.inner, together)
    head = 0
    if spec.peeled:
        start = row_start(inputs.logits, Rows(number, exists, outer, inner, head, head), spec)
        head = (-start & (spec.vector - 1)).to(tl.int32)
    body = rounded(inputs.classes - head, 1 if spec.across else spec.vector)
    return Rows(number, exists, outer, inner, head, body)


@triton.jit
def block_index(step: tl.tensor, rows: Rows, spec: tl.constexpr) -> ClassIndex:
    start = step * spec.block
    minor = tl.arange(0, spec.column)[:, None]
    first = start
    if spec.rows == 1:
        first = start + tl.arange(0, spec.block // spec.column)[None, :] * spec.column
    place = first + minor
    return ClassIndex(first + rows.head, minor, start, place, place < rows.body)


@triton.jit
def edge_index(owned: tl.tensor, rows: Rows, inputs: Inputs, spec: tl.constexpr) -> ClassIndex:
    """The classes on both sides of a body, read one by one; or padding, if not `owned`."""
    lane = tl.arange(0, 2 * spec.vector)
    lane = lane[None, :] if spec.rows == 1 else lane[:, None]
    classes = tl.where(lane < rows.head, lane, lane + rows.body)
    inside = (classes < inputs.classes) & owned
    if spec.rows == 1:
        index = ClassIndex(classes, tl.full((1, 1), 0, tl.int32), 0, classes, inside)
    else:
        index = ClassIndex(0, classes, 0, classes, inside)
    return index


@triton.jit
def _fold(tile: tl.tensor, span: tl.constexpr) -> tl.tensor:
    spans: tl.constexpr = tile.shape[0] // span
    cube = tl.permute(tl.reshape(tile, (spans, span, tile.shape[1])), (0, 2, 1))
    return tl.reshape(cube, (spans * tile.shape[1], span))


@triton.jit
def _unfold(lines: tl.tensor, rows: tl.constexpr) -> tl.tensor:
    spans: tl.constexpr = lines.shape[0] // rows
    cube = tl.permute(tl.reshape(lines, (spans, rows, lines.shape[1])), (0, 2, 1))
    return tl.reshape(cube, (spans * lines.shape[1], rows))


@triton.jit
def _by_line(value: tl.tensor, spans: tl.constexpr, rows: tl.constexpr) -> tl.tensor:
    return _fold(tl.broadcast_to(value, (spans, rows)), 1)


@triton.jit
def _reach(
    view: View,
    index: ClassIndex,
    wanted: tl.tensor,
    rows: Rows,
    width: tl.constexpr,
    span: tl.constexpr,
    spec: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the pointers and the mask: folded, unless `span` is 0."""
    mask = index.inside & wanted
    if width == 0:
        classes = (index.major + index.minor).to(tl.int64)
        offsets = row_start(view, rows, spec) + classes * view.class_stride
        if span > 0:
            offsets, mask = _fold(offsets, span), _fold(mask, span)
    elif spec.across:
        start = rounded(view.offset + rows.outer * view.outer_stride, width) + rows.inner
        offsets = start + index.place.to(tl.int64) * rounded(view.class_stride, width)
    elif span == 0:
        offsets = rounded(row_start(view, rows, spec) + rows.head, width) + index.place
    else:
        # Made in the folded shape, because Triton forgets alignment across a reshape.
        spans: tl.constexpr = spec.block // span
        place = (tl.arange(0, spans * spec.rows) // spec.rows * span)[:, None] + tl.arange(0, span)
        place += index.start
        start = _by_line(row_start(view, rows, spec) + rows.head, spans, spec.rows)
        offsets = rounded(start, width) + place
        mask = place < rounded(_by_line(tl.where(wanted, rows.body, 0), spans, spec.rows), width)
    return view.base + offsets, mask


@triton.constexpr_function
def _span_for(width: int, span: int, rows: int, across: bool) -> int:
    if rows == 1 or (across and width > 0):
        return 0
    # With no contiguous axis, which one gets the threads depends on Triton's version.
    return span if width > 0 else 1


@triton.constexpr_function
def eviction_policy(last_read: bool, column_partials: bool) -> str:
    return "evict_first" if last_read and column_partials else ""


@triton.jit
def load_tile(
    view: View,
    index: ClassIndex,
    wanted: tl.tensor,
    rows: Rows,
    padding: tl.constexpr,
    width: tl.constexpr,
    eviction: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    span: tl.constexpr = _span_for(width, spec.span, spec.rows, spec.across)
    pointers, mask = _reach(view, index, wanted, rows, width, span, spec)
    tile = tl.load(pointers, mask=mask, other=padding, eviction_policy=eviction)
    if span > 0:
        tile = _unfold(tile, spec.rows)
    return tile


@triton.jit
def store_tile(
    view: View,
    index: ClassIndex,
    rows: Rows,
    tile: tl.tensor,
    width: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    span: tl.constexpr = _span_for(width, spec.grad_span, spec.rows, spec.across)
    pointers, mask = _reach(view, index, rows.exists, rows, width, span, spec)
    tile = tile.to(view.base.dtype.element_ty)
    if span > 0:
        tile = _fold(tile, span)
    # Several threads may read a logit that one of them is about to overwrite.
    tl.debug_barrier()
    # A long row's gradient must not push its logits out of L2 before their second read.
    tl.store(pointers, tile, mask=mask, cache_modifier=".cs" if spec.column_partials else "")
