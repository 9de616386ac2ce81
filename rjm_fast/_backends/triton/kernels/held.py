"""Rows that fit in registers.

A program owns one row, or many short ones. It reads each logit once and keeps it until it has
written the gradient, which is the least traffic that there can be. Forward is the same compiled
kernel with no gradient to write, and so gives the same bits.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..arguments import Job
from .access import locate
from .results import conclude
from .row_math import make_constants, present
from .summary import absorb, empty_summary
from .targets import read_pivot, targets_of
from .tiles import read_block, read_edges, write_gradient


@triton.jit
def rjm_held(job: Job, form: tl.constexpr) -> None:
    inputs, numbers, outputs, _ = job
    tile = tl.program_id(0)
    c = make_constants(numbers)
    rows = locate(tile, inputs, form)
    targets = targets_of(rows, inputs, form)
    # Ignored rows are read too: waiting for the target first would delay every other row.
    body = read_block(0, rows.exists, rows, job, True, form)
    pivot_logit = read_pivot(targets, rows, inputs, form)
    summary = empty_summary(form.rows, c)
    if form.peeled:
        edges = read_edges(True, rows.exists, rows, job, form)
        summary = absorb(summary, edges, targets.pivot, c, True, form)
    # The body comes last, so that its exponentials are those that the gradient needs.
    summary = absorb(summary, body, targets.pivot, c, not form.peeled, form)
    row = conclude(summary, pivot_logit, targets, rows, tile, True, job, c, form)
    if not form.sums and present(outputs.grad.base):
        write_gradient(body, row, rows, outputs.grad, c, True, form)
        if form.peeled:
            write_gradient(edges, row, rows, outputs.grad, c, False, form)
