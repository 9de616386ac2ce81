"""Rows too long for registers.

A program owns one row, or a tile of adjacent ones. It reads each logit twice: once for the sums,
which it rescales as the maximum grows, and once for the gradient. The second pass runs backwards,
so that it starts with what is most likely still in L2.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..arguments import Inputs, Job, Work
from .access import Rows, locate
from .results import conclude
from .row_math import Constants, RowGradient, make_constants, present
from .summary import Summary, absorb, collapse, empty_summary
from .targets import Targets, read_pivot, targets_of
from .tiles import read_block, read_edges, write_gradient


@triton.jit
def _steps_of(
    part: tl.tensor, inputs: Inputs, work: Work, form: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = part * work.steps
    return first, tl.minimum(first + work.steps, (inputs.classes - 1) // form.block + 1)


@triton.jit
def summarise_part(
    part: tl.tensor,
    targets: Targets,
    rows: Rows,
    job: Job,
    c: Constants,
    form: tl.constexpr,
) -> Summary:
    """Summarise some blocks of the rows. Part 0 has their edges too."""
    inputs, _, _, work = job
    wanted = targets.counted if form.strands and not form.predicts else rows.exists
    summary = empty_summary(form.block // form.column if form.strands else form.rows, c)
    step, end = _steps_of(part, inputs, work, form)
    while step < end:
        block = read_block(step, wanted, rows, job, False, form)
        summary = absorb(summary, block, targets.pivot, c, False, form)
        step += 1
    if form.strands:
        summary = collapse(summary, c, form)
    if form.peeled:
        edges = read_edges(part == 0, wanted, rows, job, form)
        summary = absorb(summary, edges, targets.pivot, c, False, form)
    return summary


@triton.jit
def write_part(
    part: tl.tensor,
    row: RowGradient,
    rows: Rows,
    job: Job,
    c: Constants,
    form: tl.constexpr,
) -> None:
    """Write the gradient of the classes that `summarise_part` covers."""
    inputs, _, outputs, work = job
    wanted = ~row.silent if form.strands else rows.exists
    first, step = _steps_of(part, inputs, work, form)
    while step > first:
        step -= 1
        block = read_block(step, wanted, rows, job, True, form)
        write_gradient(block, row, rows, outputs.grad, c, True, form)
    if form.peeled:
        edges = read_edges(part == 0, wanted, rows, job, form)
        write_gradient(edges, row, rows, outputs.grad, c, False, form)


@triton.jit
def rjm_streamed(job: Job, form: tl.constexpr) -> None:
    inputs, numbers, outputs, _ = job
    tile, part = tl.program_id(0), 0
    c = make_constants(numbers)
    rows = locate(tile, inputs, form)
    targets = targets_of(rows, inputs, form)
    pivot_logit = read_pivot(targets, rows, inputs, form)
    summary = summarise_part(part, targets, rows, job, c, form)
    row = conclude(summary, pivot_logit, targets, rows, tile, True, job, c, form)
    if not form.sums and present(outputs.grad.base):
        write_part(part, row, rows, job, c, form)
