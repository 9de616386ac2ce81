"""Split-K, for long rows that are too few to fill the GPU, or too long for one chain of additions.

Several programs share a row, each owning one split of its classes, and read each logit twice.
`rjm_partials` writes a partial for each split. In `rjm_split_k` every program combines all of its
row's partials, which saves a launch in between, and then writes its own split's gradient. No
program waits for another.
"""

# mypy: disable-error-code="untyped-decorator, assignment, call-arg"

import triton
import triton.language as tl

from ..arguments import PARTIAL_PLANES, KernelArguments
from .access import Rows, locate
from .counting import count_share
from .online_softmax import NO_RANK, Partial, RunningMax, combine, combine_columns, empty_partial
from .reduction import add_up_parts, reset
from .results import finish_rows
from .row_math import (
    MINUS_INFINITY,
    Constants,
    Totals,
    level_of,
    make_constants,
    not_null,
    uses_total,
)
from .scaling import read_scales
from .streamed import accumulate_split, rows_to_read, write_split
from .targets import read_pivot, targets_of

# The planes of `KernelArguments.partials` that follow the totals.
LOGIT_PLANE = tl.constexpr(len(Totals._fields))
RANK_PLANE = tl.constexpr(len(Totals._fields) + 1)
PIVOT_PLANE = tl.constexpr(PARTIAL_PLANES - 1)


@triton.jit
def rjm_partials(args: KernelArguments, spec: tl.constexpr) -> None:
    inputs, grid = args.inputs, args.grid
    # The first programs count the denominator, which saves a launch.
    program = tl.program_id(0) - args.reduction.counters
    reset(args.reduction)
    if program < 0:
        count_share(inputs, args.reduction, spec)
    else:
        split = program % grid.splits
        c = make_constants(args.scalars)
        rows = locate(program // grid.splits, inputs, spec)
        targets = targets_of(rows, inputs, spec)
        wanted = rows_to_read(targets, rows, args, spec)
        top, totals = accumulate_split(split, targets.pivot, wanted, rows, args, c, spec)
        at = args.partials + split * inputs.rows + rows.number
        plane = grid.splits * inputs.rows
        for k in tl.static_range(LOGIT_PLANE):
            if uses_total(spec, k):
                tl.store(at + plane * k, totals[k], mask=rows.exists)
        tl.store(at + plane * LOGIT_PLANE, top.logit, mask=rows.exists)
        ranks = (at + plane * RANK_PLANE).to(tl.pointer_type(tl.int32))
        tl.store(ranks, top.rank, mask=rows.exists)
        # Read now: in the next launch another program may already have overwritten it.
        pivot_logit = read_pivot(targets, wanted, rows, inputs, spec)
        tl.store(at + plane * PIVOT_PLANE, pivot_logit, mask=rows.exists)


@triton.jit
def _combine_splits(rows: Rows, args: KernelArguments, c: Constants, spec: tl.constexpr) -> Partial:
    splits, size = args.grid.splits, args.inputs.rows
    # A single row's threads take a split each; otherwise each thread has a row already.
    together: tl.constexpr = spec.threads if spec.column_partials else 1
    plane = splits * size
    partial = empty_partial(together * spec.rows, c)
    zero = partial.totals.others
    start = 0
    while start < splits:
        split = start + tl.arange(0, together)[None, :]
        at = args.partials + split * size + rows.number
        mask = (split < splits) & rows.exists
        sums = (tl.load(at, mask=mask, other=0.0),)
        for k in tl.static_range(1, LOGIT_PLANE):
            sums += (
                tl.load(at + plane * k, mask=mask, other=0.0) if uses_total(spec, k) else zero,
            )
        logit = tl.load(at + plane * LOGIT_PLANE, mask=mask, other=MINUS_INFINITY)
        ranks = (at + plane * RANK_PLANE).to(tl.pointer_type(tl.int32))
        top = RunningMax(logit, level_of(logit, c, spec), tl.load(ranks, mask=mask, other=NO_RANK))
        partial = combine(partial, Partial(top, Totals(*sums)), c, spec)
        start += together
    if spec.column_partials:
        partial = combine_columns(partial, c, spec)
    return partial


@triton.jit
def rjm_split_k(args: KernelArguments, spec: tl.constexpr) -> None:
    inputs, grid = args.inputs, args.grid
    # With no gradient to write, only the programs of split 0 are started.
    tile, split = tl.program_id(0) % grid.tiles, (tl.program_id(0) // grid.tiles).to(tl.int32)
    c = make_constants(args.scalars)
    rows = locate(tile, inputs, spec)
    targets = targets_of(rows, inputs, spec)
    at = args.partials + grid.splits * inputs.rows * PIVOT_PLANE + rows.number
    pivot_logit = tl.load(at, mask=rows.exists, other=0.0)
    scales = read_scales(rows, args.scaling)
    partial = _combine_splits(rows, args, c, spec)
    row = finish_rows(partial, pivot_logit, targets, scales, rows, tile, split == 0, args, c, spec)
    if not spec.sums_only and not_null(args.outputs.grad.base):
        write_split(split, row, rows, args, c, spec)
    if not spec.sums_only:
        add_up_parts(split == 0, args.scaling, args.reduction, spec.warps)
