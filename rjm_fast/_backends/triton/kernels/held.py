"""Rows that fit in registers.

A program owns one row, or many short ones. It reads each logit once and keeps it until it has
written the gradient, which is the least traffic that there can be. Forward is the same compiled
kernel with no gradient to write, and so gives the same bits.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..arguments import KernelArguments
from .access import locate
from .online_softmax import accumulate, empty_partial
from .reduction import add_up_parts
from .results import finish_rows
from .row_math import make_constants, not_null
from .scaling import read_scales
from .targets import read_pivot, targets_of
from .tiles import read_block, read_edges, write_gradient


@triton.jit
def rjm_held(args: KernelArguments, spec: tl.constexpr) -> None:
    inputs, grad = args.inputs, args.outputs.grad
    tile = tl.program_id(0)
    rows = locate(tile, inputs, spec)
    # The logits come first, even those of masked rows, so that their loads wait for nothing.
    body = read_block(0, rows.exists, rows, args, spec)
    if spec.peeled:
        edges = read_edges(True, rows.exists, rows, args, spec)
    scales = read_scales(rows, args.scaling)
    targets = targets_of(rows, inputs, spec)
    c = make_constants(args.scalars)
    pivot_logit = read_pivot(targets, rows.exists, rows, inputs, spec)
    partial = empty_partial(spec.rows, c)
    if spec.peeled:
        partial = accumulate(partial, edges, targets.pivot, c, True, spec)
    # The body is added last, so that its exponentials are those that the gradient needs.
    partial = accumulate(partial, body, targets.pivot, c, not spec.peeled, spec)
    row = finish_rows(partial, pivot_logit, targets, scales, rows, tile, True, args, c, spec)
    if not spec.sums_only and not_null(grad.base):
        write_gradient(body, row, rows, grad, c, True, spec)
        if spec.peeled:
            write_gradient(edges, row, rows, grad, c, False, spec)
    if not spec.sums_only:
        add_up_parts(True, args.scaling, args.reduction, spec.warps)
