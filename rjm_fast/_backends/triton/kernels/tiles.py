"""Where a program's rows lie, and how their tiles are read and written.

A tile has classes on axis 0 and rows on axis 1, because Triton lays threads along the last axis
unless it can prove another one contiguous. Values with one number a row are (1, rows).

No alignment is asserted with `multiple_of`. It is made, by `rounded`, in arithmetic that Triton can
follow; so a wrong plan gives wrong numbers in the interpreter too, and not a fault on a GPU alone.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Inputs, Numbers, View
from .row_math import MINUS_INFINITY, Constants, RowGradient, class_gradient, present


class Rows(NamedTuple):
    number: tl.tensor
    exists: tl.tensor
    outer: tl.tensor
    inner: tl.tensor
    head: tl.tensor  # classes before the body
    body: tl.tensor  # classes in it, a whole number of vectors


class Tile(NamedTuple):
    index: tl.tensor  # of each class in its row
    place: tl.tensor  # of each class in the body
    inside: tl.tensor  # false for padding, which reads as a masked class with no share
    logit: tl.tensor
    given: tl.tensor  # for probability targets
    share: tl.tensor  # for soft forms; wrong at an index target, which is the pivot


@triton.jit
def rounded(value: tl.tensor, step: tl.constexpr) -> tl.tensor:
    if step > 1:
        value = value // step * step
    return value


@triton.jit
def row_start(view: View, rows: Rows, form: tl.constexpr) -> tl.tensor:
    start = view.offset + rows.outer * view.outer_stride
    if form.nested:
        start += rows.inner * view.inner_stride
    return start


@triton.jit
def locate(tile: tl.tensor, inputs: Inputs, form: tl.constexpr) -> Rows:
    number = tile.to(tl.int64) * form.rows + tl.arange(0, form.rows)[None, :]
    together: tl.constexpr = form.vector if form.across else 1
    exists = number < rounded(inputs.rows, together)
    outer, inner = number, number
    if form.nested:
        outer = (number // together) // (inputs.inner // together)
        inner = number - outer * rounded(inputs.inner, together)
    head = 0
    if form.peeled:
        start = row_start(inputs.logits, Rows(number, exists, outer, inner, head, head), form)
        head = (-start & (form.vector - 1)).to(tl.int32)
    body = rounded(inputs.classes - head, 1 if form.across else form.vector)
    return Rows(number, exists, outer, inner, head, body)


@triton.jit
def addresses(
    view: View,
    rows: Rows,
    index: tl.tensor,
    place: tl.tensor,
    width: tl.constexpr,
    form: tl.constexpr,
) -> tl.tensor:
    if width == 0:
        pointers = view.base + row_start(view, rows, form) + index.to(tl.int64) * view.class_stride
    elif form.across:
        start = rounded(view.offset + rows.outer * view.outer_stride, width) + rows.inner
        pointers = view.base + start + index.to(tl.int64) * rounded(view.class_stride, width)
    else:
        pointers = view.base + rounded(row_start(view, rows, form) + rows.head, width) + place
    return pointers


@triton.jit
def _read(
    index: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    wanted: tl.tensor,
    rows: Rows,
    inputs: Inputs,
    numbers: Numbers,
    in_body: tl.constexpr,
    eviction: tl.constexpr,
    form: tl.constexpr,
) -> Tile:
    real: tl.constexpr = numbers.q.dtype
    mask = inside & wanted
    at = addresses(inputs.logits, rows, index, place, form.logits_width if in_body else 0, form)
    logit = tl.load(at, mask=mask, other=MINUS_INFINITY, eviction_policy=eviction).to(real)
    given, share = numbers.spread, numbers.spread
    if form.given != "":
        at = addresses(inputs.given, rows, index, place, form.given_width if in_body else 0, form)
        given = tl.load(at, mask=mask, other=0.0, eviction_policy=eviction).to(real)
        share = given * numbers.keep + numbers.spread
    if form.weighted:
        share *= tl.load(inputs.weight + index, mask=inside, other=0.0)
    elif form.soft:
        share = tl.where(inside, share, 0.0)
    return Tile(index, place, inside, logit, given, share)


@triton.jit
def read_block(
    step: tl.tensor,
    wanted: tl.tensor,
    rows: Rows,
    inputs: Inputs,
    numbers: Numbers,
    last_read: tl.constexpr,
    form: tl.constexpr,
) -> Tile:
    """Read one block of the rows' bodies."""
    if form.strands:
        # Each column is one thread's 16 bytes, and is summed as if it were a row.
        length: tl.constexpr = 128 // inputs.logits.base.dtype.element_ty.primitive_bitwidth
        place = tl.arange(0, length)[:, None] + tl.arange(0, form.block // length)[None, :] * length
    else:
        place = tl.arange(0, form.block)[:, None]
    place += step * form.block
    index = place
    if form.peeled:
        index = place + rows.head
    eviction: tl.constexpr = "evict_first" if last_read and form.strands else ""
    inside = place < rows.body
    return _read(index, place, inside, wanted, rows, inputs, numbers, True, eviction, form)


@triton.jit
def read_edges(
    wanted: tl.tensor, rows: Rows, inputs: Inputs, numbers: Numbers, form: tl.constexpr
) -> Tile:
    """Read the classes on both sides of the rows' bodies, one by one."""
    lane = tl.arange(0, 2 * form.vector)[:, None]
    index = tl.where(lane < rows.head, lane, lane + rows.body)
    inside = index < inputs.classes
    return _read(index, index, inside, wanted, rows, inputs, numbers, False, "", form)


@triton.jit
def write_gradient(
    tile: Tile,
    row: RowGradient,
    rows: Rows,
    grad: View,
    c: Constants,
    in_body: tl.constexpr,
    form: tl.constexpr,
) -> None:
    value = class_gradient(tile.logit, tile.share, tile.index, row, c, form)
    at = addresses(grad, rows, tile.index, tile.place, form.grad_width if in_body else 0, form)
    # Several threads may read a logit that one of them is about to overwrite.
    tl.debug_barrier()
    # A long row's gradient must not push its logits out of L2 before their second read.
    modifier: tl.constexpr = ".cs" if form.strands else ""
    tl.store(at, value, mask=tile.inside & rows.exists, cache_modifier=modifier)


@triton.jit
def store_rows(pointer: tl.tensor, plane: tl.tensor, rows: Rows, value: tl.tensor) -> None:
    """Write one value a row, from element `plane` on, if the tensor is there."""
    tl.store(pointer + plane + rows.number, value, mask=rows.exists & present(pointer))
