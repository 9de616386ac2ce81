"""Samples the rows of a gradient, and multiplies the samples by a dense factor."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..sampling import BagArguments, SamplingArguments


@triton.jit
def _load_tile(
    row: tl.tensor, first: tl.tensor, classes: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    ids = first + tl.arange(0, tile)
    # Only without a mask that varies does Triton load whole vectors.
    if first + tile <= classes:
        entries = tl.load(row + ids)
    else:
        entries = tl.load(row + ids, ids < classes, 0.0)
    return entries if entries.dtype == tl.float64 else entries.to(tl.float32)


@triton.jit
def _sample_row(number: tl.tensor, args: SamplingArguments, spec: tl.constexpr) -> None:
    row = args.grad + number * args.pitch * spec.unit
    ids, values = args.ids + number * args.slots, args.sampled + number * args.slots
    # In float32, a peaked row's small entries would not move the sums, and never be picked.
    sums = tl.zeros((spec.tile,), tl.float64)
    for first in range(0, args.classes, spec.tile):
        sums += tl.abs(_load_tile(row, first, args.classes, spec.tile)).to(tl.float64)
    total = tl.sum(sums)
    step = total / args.slots.to(tl.float64)
    is_finite = total - total == 0

    # Positions count steps from the first point, so that the points lie at 0, 1, 2 and so on.
    density = tl.minimum(1 / step, tl.full((), 1.7e308, tl.float64))
    least = (1 / density).to(values.dtype.element_ty)
    position, kept = -tl.load(args.draws + number), tl.zeros((), tl.int32)
    for first in range(0, tl.where(is_finite, args.classes, 0), spec.tile):
        entries = _load_tile(row, first, args.classes, spec.tile)
        widths = tl.abs(entries).to(tl.float64) * density
        end = position + tl.sum(widths)
        if tl.ceil(position) < end:  # most tiles of a peaked row hold no point
            ends = position + tl.cumsum(widths, 0)
            hits = (tl.ceil(ends - widths) < ends).to(tl.int32)
            slots = kept + tl.cumsum(hits, 0) - 1
            # A point that rounding puts on the very end of the row could find no slot left.
            stored = (hits != 0) & (slots < args.slots)
            sampled = tl.where(entries < 0, tl.minimum(entries, -least), tl.maximum(entries, least))
            tl.store(ids + slots, first + tl.arange(0, spec.tile), stored)
            tl.store(values + slots, sampled, stored)
            kept += tl.sum(hits)
        position = end

    for first in range(kept, args.slots, spec.tile):
        slots = first + tl.arange(0, spec.tile)
        nan_or_zero = tl.where(slots == 0, total - total, 0.0).to(values.dtype.element_ty)
        tl.store(ids + slots, 0, slots < args.slots)
        tl.store(values + slots, nan_or_zero, slots < args.slots)


@triton.jit
def rjm_sample(args: SamplingArguments, spec: tl.constexpr) -> None:
    number = tl.program_id(0).to(tl.int64)
    while number < args.rows:
        _sample_row(number, args, spec)
        number += tl.num_programs(0)


@triton.jit
def _sum_tile(tile: tl.tensor, args: BagArguments, spec: tl.constexpr) -> None:
    bags, bag = args.bags, tile // args.tiles_a_row
    features = tile % args.tiles_a_row * spec.tile + tl.arange(0, spec.tile)
    inside = features < args.features * spec.unit
    out = args.out + bag * args.out_pitch * spec.unit + features
    real: tl.constexpr = bags.scales.dtype.element_ty
    first, end = tl.load(bags.begins + bag), tl.load(bags.ends + bag)
    sums, terms = tl.zeros((spec.terms, spec.tile), real), tl.arange(0, spec.terms)[:, None]
    if spec.accumulates:
        inside &= first < end
        # Read after the sum, a narrow tile would be read by every warp while one writes it.
        sums = tl.load(out[None, :] + 0 * terms, (terms == 0) & inside[None, :], 0.0).to(real)
    while first < end:
        samples = first + terms
        scales = tl.load(bags.scales + samples, samples < end, 0.0)
        sources = tl.load(bags.sources + samples, samples < end, 0).to(tl.int64)
        rows = args.factor + sources * args.factor_pitch * spec.unit
        # The row of an unused slot may hold NaNs.
        factors = tl.load(rows + features[None, :], ~(scales == 0) & inside[None, :], 0.0)
        sums = tl.fma(tl.broadcast_to(scales, sums.shape), factors.to(real), sums)
        first += spec.terms
    tl.store(out, tl.sum(sums, 0).to(out.dtype.element_ty), inside)


@triton.jit
def rjm_sum_bags(args: BagArguments, spec: tl.constexpr) -> None:
    tile = tl.program_id(0).to(tl.int64)
    while tile < args.tiles:
        _sum_tile(tile, args, spec)
        tile += tl.num_programs(0)
