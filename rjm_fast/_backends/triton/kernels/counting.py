"""Counts the denominator of a mean over index targets, in a fixed order and in float64."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..arguments import CountArguments, Inputs, KernelArguments
from ..reduction import Reduction
from .reduction import read_divisor, reset
from .row_math import not_null
from .targets import counted_weight, read_targets


@triton.jit
def count_share(inputs: Inputs, reduction: Reduction, spec: tl.constexpr) -> None:
    counter = tl.program_id(0)
    size: tl.constexpr = 4 * spec.threads
    total = tl.full((size,), 0, tl.float64)
    start = counter.to(tl.int64) * size
    while start < inputs.rows:
        number = start + tl.arange(0, size)
        targets = read_targets(number, number < inputs.rows, inputs)
        total += counted_weight(targets, inputs).to(tl.float64)
        start += reduction.counters * size
    tl.store(reduction.counts + counter, tl.sum(total))


@triton.jit
def find_divisor(args: KernelArguments, spec: tl.constexpr) -> tl.tensor:
    """A program that has all of the rows counts them itself."""
    inputs, reduction = args.inputs, args.reduction
    if (reduction.counters == 0) | not_null(reduction.counts):
        divisor = read_divisor(args.scaling, reduction)
    else:
        number = tl.arange(0, spec.rows)
        divisor = tl.sum(counted_weight(read_targets(number, number < inputs.rows, inputs), inputs))
    return divisor


@triton.jit
def rjm_count(args: CountArguments, spec: tl.constexpr) -> None:
    reset(args.reduction)
    if tl.program_id(0) < args.reduction.counters:
        count_share(args.inputs, args.reduction, spec)
