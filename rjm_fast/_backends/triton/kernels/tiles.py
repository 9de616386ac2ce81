"""Reads a tile's logits and shares of the target, and writes its gradient."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Job, View
from .access import Rows, Spot, block_spot, edge_spot, load_tile, store_tile
from .row_math import MINUS_INFINITY, Constants, RowGradient, class_gradient


class Tile(NamedTuple):
    """Padding reads as a masked class with no share."""

    spot: Spot
    logit: tl.tensor
    given: tl.tensor  # for probability targets
    share: tl.tensor  # for soft forms; wrong at an index target, which is the pivot


@triton.jit
def is_class(tile: Tile, index: tl.tensor) -> tl.tensor:
    # This way round a thread compares with constants, and keeps no register for each class.
    return tile.spot.minor == index - tile.spot.major


@triton.jit
def _read(
    spot: Spot,
    wanted: tl.tensor,
    rows: Rows,
    job: Job,
    in_body: tl.constexpr,
    eviction: tl.constexpr,
    form: tl.constexpr,
) -> Tile:
    inputs, numbers, _, _ = job
    real: tl.constexpr = numbers.q.dtype
    width: tl.constexpr = form.logits_width if in_body else 0
    logit = load_tile(inputs.logits, spot, wanted, rows, MINUS_INFINITY, width, eviction, form)
    given, share = numbers.spread, numbers.spread
    if form.given != "":
        given_width: tl.constexpr = form.given_width if in_body else 0
        given = load_tile(inputs.given, spot, wanted, rows, 0, given_width, eviction, form).to(real)
        share = given * numbers.keep + numbers.spread
    if form.weighted:
        share *= tl.load(inputs.weight + (spot.major + spot.minor), mask=spot.inside, other=0.0)
    elif form.soft:
        share = tl.where(spot.inside, share, 0.0)
    return Tile(spot, logit.to(real), given, share)


@triton.jit
def read_block(
    step: tl.tensor,
    wanted: tl.tensor,
    rows: Rows,
    job: Job,
    last_read: tl.constexpr,
    form: tl.constexpr,
) -> Tile:
    eviction: tl.constexpr = "evict_first" if last_read and form.strands else ""
    return _read(block_spot(step, rows, form), wanted, rows, job, True, eviction, form)


@triton.jit
def read_edges(
    owned: tl.tensor, wanted: tl.tensor, rows: Rows, job: Job, form: tl.constexpr
) -> Tile:
    return _read(edge_spot(owned, rows, job.inputs, form), wanted, rows, job, False, "", form)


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
    value = class_gradient(tile.logit, tile.share, is_class(tile, row.pivot), row, c, form)
    store_tile(grad, tile.spot, rows, value, form.grad_width if in_body else 0, form)
