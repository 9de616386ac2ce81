"""Rows too long for registers.

A program owns one row, or a tile of adjacent ones. It reads each logit twice: once for the online
softmax, and once for the gradient. The second pass runs backwards, so that it starts with what is
most likely still in L2.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..arguments import KernelArguments
from .access import Rows, locate
from .online_softmax import Partial, accumulate, combine_columns, empty_partial
from .reduction import add_up_parts
from .results import finish_rows
from .row_math import Constants, RowGradient, make_constants, not_null
from .scaling import needs_logits, read_scales
from .targets import Targets, read_pivot, targets_of
from .tiles import fetch_logits, make_block, read_block, read_edges, write_gradient


@triton.jit
def _steps_of(
    split: tl.tensor, args: KernelArguments, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = split * args.grid.steps
    return first, tl.minimum(first + args.grid.steps, (args.inputs.classes - 1) // spec.block + 1)


@triton.jit
def rows_to_read(
    targets: Targets, rows: Rows, args: KernelArguments, spec: tl.constexpr
) -> tl.tensor:
    """A row that has a program to itself is skipped if no output depends on its logits."""
    wanted = rows.exists
    if spec.column_partials and not spec.predicts:
        has_extras = not_null(args.outputs.row_loss) | spec.with_moment
        wanted = needs_logits(targets.counted, rows, args.scaling, has_extras)
    return wanted


@triton.jit
def accumulate_split(
    split: tl.tensor,
    target: tl.tensor,
    wanted: tl.tensor,
    rows: Rows,
    args: KernelArguments,
    c: Constants,
    spec: tl.constexpr,
) -> Partial:
    """Return the partial of some blocks of the rows. Split 0 has their edges too."""
    partial = empty_partial(spec.block // spec.column if spec.column_partials else spec.rows, c)
    step, end = _steps_of(split, args, spec)
    ahead = fetch_logits(step, wanted, rows, args, False, spec)
    while step < end:
        block = make_block(ahead, step, wanted, rows, args, False, spec)
        step += 1
        # The next block is on its way while this one is added.
        ahead = fetch_logits(step, wanted & (step < end), rows, args, False, spec)
        partial = accumulate(partial, block, target, c, False, spec)
    if spec.column_partials:
        partial = combine_columns(partial, c, spec)
    if spec.peeled:
        edges = read_edges(split == 0, wanted, rows, args, spec)
        partial = accumulate(partial, edges, target, c, False, spec)
    return partial


@triton.jit
def write_split(
    split: tl.tensor,
    row: RowGradient,
    rows: Rows,
    args: KernelArguments,
    c: Constants,
    spec: tl.constexpr,
) -> None:
    """Write the gradient of the classes that `accumulate_split` covers."""
    wanted = ~row.masked if spec.column_partials else rows.exists
    first, step = _steps_of(split, args, spec)
    while step > first:
        step -= 1
        block = read_block(step, wanted, rows, args, spec)
        write_gradient(block, row, rows, args.outputs.grad, c, True, spec)
    if spec.peeled:
        edges = read_edges(split == 0, wanted, rows, args, spec)
        write_gradient(edges, row, rows, args.outputs.grad, c, False, spec)


@triton.jit
def rjm_streamed(args: KernelArguments, spec: tl.constexpr) -> None:
    tile, split = tl.program_id(0), 0
    c = make_constants(args.scalars)
    rows = locate(tile, args.inputs, spec)
    targets = targets_of(rows, args.inputs, spec)
    wanted = rows_to_read(targets, rows, args, spec)
    pivot_logit = read_pivot(targets, wanted, rows, args.inputs, spec)
    partial = accumulate_split(split, targets.pivot, wanted, rows, args, c, spec)
    scales = read_scales(rows, args.scaling)  # only now: the loop has no registers to spare
    row = finish_rows(partial, pivot_logit, targets, scales, rows, tile, True, args, c, spec)
    if not spec.sums_only and not_null(args.outputs.grad.base):
        write_split(split, row, rows, args, c, spec)
    if not spec.sums_only:
        add_up_parts(True, args.scaling, args.reduction, spec.warps)
