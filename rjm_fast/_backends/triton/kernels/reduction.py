"""The two sums over rows: a mean's denominator before the rows' kernel, and the loss after it.

Neither reads the logits. Each adds in a fixed order and in float64, with no atomics, so that
millions of rows neither drift nor change bits between runs.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from .. import arguments
from ..arguments import Inputs, Job, Work
from .row_math import number_or_tensor
from .targets import counted_weight, read_targets

COUNT_SLOTS = tl.constexpr(arguments.COUNT_SLOTS)


@triton.jit
def count_share(counter: tl.tensor, inputs: Inputs, work: Work, form: tl.constexpr) -> None:
    size: tl.constexpr = 4 * form.threads
    total = tl.full((size,), 0, tl.float64)
    start = counter.to(tl.int64) * size
    while start < inputs.rows:
        number = start + tl.arange(0, size)
        targets = read_targets(number, number < inputs.rows, inputs)
        total += counted_weight(targets, inputs).to(tl.float64)
        start += work.counters * size
    tl.store(work.counts + counter, tl.sum(total))


@triton.jit
def find_divisor(job: Job, form: tl.constexpr) -> tl.tensor:
    inputs, numbers, _, work = job
    if work.counters == 0:
        divisor = number_or_tensor(numbers.divisor, numbers.divisor_at)
    elif work.alone != 0:
        number = tl.arange(0, form.rows)
        divisor = tl.sum(counted_weight(read_targets(number, number < inputs.rows, inputs), inputs))
    else:
        slot = tl.arange(0, COUNT_SLOTS)
        divisor = tl.sum(tl.load(work.counts + slot, mask=slot < work.counters, other=0.0))
    return divisor


@triton.jit
def divide(total: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.where(divisor == 0, float("nan"), total / divisor)


@triton.jit
def rjm_count(job: Job, form: tl.constexpr) -> None:
    count_share(tl.program_id(0), job.inputs, job.work, form)


@triton.jit
def rjm_total(job: Job, form: tl.constexpr) -> None:
    _, _, outputs, work = job
    size: tl.constexpr = 16 * form.threads
    total = tl.full((size,), 0, tl.float64)
    start = tl.full((), 0, tl.int64)
    while start < work.tiles:
        tile = start + tl.arange(0, size)
        total += tl.load(work.tile_losses + tile, mask=tile < work.tiles, other=0.0).to(tl.float64)
        start += size
    divisor = tl.load(work.counts + COUNT_SLOTS).to(tl.float64)
    tl.store(outputs.loss, divide(tl.sum(total), divisor))
