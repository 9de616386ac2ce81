"""Reads a tile's logits and shares of the target, and writes its gradient."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import KernelArguments
from ..geometry import View
from .access import (
    ClassIndex,
    Rows,
    block_index,
    edge_index,
    eviction_policy,
    load_tile,
    store_tile,
)
from .row_math import MINUS_INFINITY, Constants, RowGradient, class_gradient, share_of


class Tile(NamedTuple):
    """Padding reads as a masked class with no share."""

    classes: ClassIndex
    logit: tl.tensor
    probability: tl.tensor  # for probability targets
    # For soft targets; wrong at an index target, which is the pivot. Evenly smoothed, it only says
    # whether the class has one.
    share: tl.tensor


@triton.jit
def is_class(tile: Tile, number: tl.tensor) -> tl.tensor:
    # This way round a thread compares with constants, and keeps no register for each class.
    return tile.classes.minor == number - tile.classes.major


@triton.jit
def _with_shares(
    logit: tl.tensor,
    index: ClassIndex,
    wanted: tl.tensor,
    rows: Rows,
    args: KernelArguments,
    in_body: tl.constexpr,
    eviction: tl.constexpr,
    spec: tl.constexpr,
) -> Tile:
    inputs, scalars = args.inputs, args.scalars
    real: tl.constexpr = scalars.q.dtype
    probability, share = scalars.spread, scalars.spread
    if spec.probabilities:
        probability_width: tl.constexpr = spec.target_width if in_body else 0
        probability = load_tile(
            inputs.probabilities, index, wanted, rows, 0, probability_width, eviction, spec
        ).to(real)
        share = share_of(probability, scalars)
    if spec.weighted:
        share *= tl.load(inputs.weight + (index.major + index.minor), mask=index.inside, other=0.0)
    elif spec.evenly_smoothed:
        share = index.inside
    elif spec.soft:
        share = tl.where(index.inside, share, 0.0)
    return Tile(index, logit.to(real), probability, share)


@triton.jit
def fetch_logits(
    step: tl.tensor,
    wanted: tl.tensor,
    rows: Rows,
    args: KernelArguments,
    last_read: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """Return a block's logits as they lie in memory, for `make_block`."""
    eviction: tl.constexpr = eviction_policy(last_read, spec.column_partials)
    index, view = block_index(step, rows, spec), args.inputs.logits
    return load_tile(view, index, wanted, rows, MINUS_INFINITY, spec.logits_width, eviction, spec)


@triton.jit
def make_block(
    logit: tl.tensor,
    step: tl.tensor,
    wanted: tl.tensor,
    rows: Rows,
    args: KernelArguments,
    last_read: tl.constexpr,
    spec: tl.constexpr,
) -> Tile:
    eviction: tl.constexpr = eviction_policy(last_read, spec.column_partials)
    index = block_index(step, rows, spec)
    return _with_shares(logit, index, wanted, rows, args, True, eviction, spec)


@triton.jit
def read_block(
    step: tl.tensor, wanted: tl.tensor, rows: Rows, args: KernelArguments, spec: tl.constexpr
) -> Tile:
    """Read a block for the last time."""
    logit = fetch_logits(step, wanted, rows, args, True, spec)
    return make_block(logit, step, wanted, rows, args, True, spec)


@triton.jit
def read_edges(
    owned: tl.tensor, wanted: tl.tensor, rows: Rows, args: KernelArguments, spec: tl.constexpr
) -> Tile:
    index = edge_index(owned, rows, args.inputs, spec)
    logit = load_tile(args.inputs.logits, index, wanted, rows, MINUS_INFINITY, 0, "", spec)
    return _with_shares(logit, index, wanted, rows, args, False, "", spec)


@triton.jit
def write_gradient(
    tile: Tile,
    row: RowGradient,
    rows: Rows,
    grad: View,
    c: Constants,
    in_body: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    value = class_gradient(tile.logit, tile.share, is_class(tile, row.pivot), row, c, spec)
    store_tile(grad, tile.classes, rows, value, spec.grad_width if in_body else 0, spec)
