"""The gradient from a saved state.

No class depends on another, so a program owns one block of a tile of rows at a time, and reads and
writes each logit once. If the single step guessed this grad_output, it has already written the
gradient.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..arguments import KernelArguments
from .access import Rows, locate
from .results import gradient_of
from .row_math import Constants, RowGradient, RowState, make_constants, state_planes
from .scaling import guess_was_wrong, read_scales
from .streamed import write_split
from .targets import targets_of


@triton.jit
def _saved_gradient(
    rows: Rows, inverse_divisor: tl.tensor, args: KernelArguments, c: Constants, spec: tl.constexpr
) -> RowGradient:
    """The pivot is only ever compared with classes, so no value of it can reach an address."""
    inputs, outputs = args.inputs, args.outputs
    pivot, counted, valid = targets_of(rows, inputs, spec)
    if spec.probabilities:
        predicted = tl.load(outputs.prediction + rows.number, mask=rows.exists, other=-1)
        local = predicted - inputs.class_start
        pivot = tl.where((local >= 0) & (local < inputs.classes), local, -1).to(tl.int32)
    at = outputs.state + rows.number
    shift = tl.load(at, mask=rows.exists, other=0.0)
    fourth, fifth = shift, shift
    if spec.soft or spec.with_entropy_gradient:
        fourth = tl.load(at + inputs.rows * 3, mask=rows.exists, other=0.0)
        fifth = tl.load(at + inputs.rows * 4, mask=rows.exists, other=0.0)
    state = RowState(
        tl.where(valid, shift, float("nan")),  # the target may have changed since forward
        tl.load(at + inputs.rows, mask=rows.exists, other=0.0),
        tl.load(at + inputs.rows * 2, mask=rows.exists, other=0.0),
        power_scale=fourth,
        top_share=fifth,
        entropy_scale=fourth,
        mean_below=fifth,
    )
    scales = read_scales(rows, args.scaling)
    return gradient_of(state, inverse_divisor, pivot, counted, scales, rows, args, c, spec)


@triton.jit
def rjm_backward(args: KernelArguments, spec: tl.constexpr) -> None:
    inputs, outputs, scaling, grid = args.inputs, args.outputs, args.scaling, args.grid
    if guess_was_wrong(scaling):
        c = make_constants(args.scalars)
        inverse_divisor = tl.load(outputs.state + inputs.rows * state_planes(spec))
        item = tl.program_id(0).to(tl.int64)
        while item < grid.tiles * grid.splits:
            rows = locate(item // grid.splits, inputs, spec)
            row = _saved_gradient(rows, inverse_divisor, args, c, spec)
            write_split((item % grid.splits).to(tl.int32), row, rows, args, c, spec)
            item += tl.num_programs(0)
