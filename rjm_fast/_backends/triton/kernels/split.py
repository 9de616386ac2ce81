"""Long rows that are too few to fill the GPU, or too long for one chain of additions.

Several programs share a row, each owning one part, and read each logit twice. `rjm_parts`
summarises the parts. In `rjm_split` every program joins all of its row's summaries, which saves a
launch in between, and then writes its own part's gradient. No program waits for another.
"""

# mypy: disable-error-code="untyped-decorator, assignment, call-arg"

import triton
import triton.language as tl

from .. import arguments
from ..arguments import Inputs, Job, Work
from .access import Rows, locate
from .reduction import count_share
from .results import conclude
from .row_math import MINUS_INFINITY, Constants, Totals, level_of, make_constants, present
from .streamed import summarise_part, write_part
from .summary import NO_RANK, Leader, Summary, collapse, empty_summary, join
from .targets import read_pivot, targets_of

# The planes of `Work.part_sums` that follow the totals.
LOGIT_PLANE = tl.constexpr(len(Totals._fields))
RANK_PLANE = tl.constexpr(len(Totals._fields) + 1)
PIVOT_PLANE = tl.constexpr(arguments.PART_PLANES - 1)


@triton.jit
def rjm_parts(job: Job, form: tl.constexpr) -> None:
    inputs, numbers, _, work = job
    # The first programs count the denominator, which saves a launch.
    program = tl.program_id(0) - work.counters
    if program < 0:
        count_share(tl.program_id(0), inputs, work, form)
    else:
        part = program % work.parts
        c = make_constants(numbers)
        rows = locate(program // work.parts, inputs, form)
        targets = targets_of(rows, inputs, form)
        leader, totals = summarise_part(part, targets, rows, job, c, form)
        at, plane = work.part_sums + part * inputs.rows + rows.number, work.parts * inputs.rows
        for k in tl.static_range(len(totals) if form.soft else 1):
            tl.store(at + plane * k, totals[k], mask=rows.exists)
        tl.store(at + plane * LOGIT_PLANE, leader.logit, mask=rows.exists)
        ranks = (at + plane * RANK_PLANE).to(tl.pointer_type(tl.int32))
        tl.store(ranks, leader.rank, mask=rows.exists)
        # Read now: in the next launch another program may already have overwritten it.
        pivot_logit = read_pivot(targets, rows, inputs, form)
        tl.store(at + plane * PIVOT_PLANE, pivot_logit, mask=rows.exists)


@triton.jit
def _join_parts(
    rows: Rows, inputs: Inputs, work: Work, c: Constants, form: tl.constexpr
) -> Summary:
    # A single row's threads take a part each; otherwise each thread has a row already.
    together: tl.constexpr = form.threads if form.strands else 1
    plane = work.parts * inputs.rows
    summary = empty_summary(together * form.rows, c)
    zero = summary.totals.others
    start = 0
    while start < work.parts:
        part = start + tl.arange(0, together)[None, :]
        at, mask = work.part_sums + part * inputs.rows + rows.number, part < work.parts
        mask &= rows.exists
        sums = (tl.load(at, mask=mask, other=0.0),)
        for k in tl.static_range(1, LOGIT_PLANE):
            sums += (tl.load(at + plane * k, mask=mask, other=0.0) if form.soft else zero,)
        logit = tl.load(at + plane * LOGIT_PLANE, mask=mask, other=MINUS_INFINITY)
        ranks = (at + plane * RANK_PLANE).to(tl.pointer_type(tl.int32))
        leader = Leader(logit, level_of(logit, c, form), tl.load(ranks, mask=mask, other=NO_RANK))
        summary = join(summary, Summary(leader, Totals(*sums)), c, form)
        start += together
    if form.strands:
        summary = collapse(summary, c, form)
    return summary


@triton.jit
def rjm_split(job: Job, form: tl.constexpr) -> None:
    inputs, numbers, outputs, work = job
    # With no gradient to write, only the programs of part 0 are started.
    tile, part = tl.program_id(0) % work.tiles, (tl.program_id(0) // work.tiles).to(tl.int32)
    c = make_constants(numbers)
    rows = locate(tile, inputs, form)
    targets = targets_of(rows, inputs, form)
    at = work.part_sums + work.parts * inputs.rows * PIVOT_PLANE + rows.number
    pivot_logit = tl.load(at, mask=rows.exists, other=0.0)
    summary = _join_parts(rows, inputs, work, c, form)
    row = conclude(summary, pivot_logit, targets, rows, tile, part == 0, job, c, form)
    if not form.sums and present(outputs.grad.base):
        write_part(part, row, rows, job, c, form)
