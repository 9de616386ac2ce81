"""The binary loss and its gradient, in one pass. ``csrc/cpu/losses/binary.cpp`` derives them."""

# mypy: disable-error-code="untyped-decorator"

import math
import struct

import triton
import triton.language as tl

from ..binary import BinaryArguments, Operand
from ..tile_loop import TiledArguments
from .row_math import not_null, number_or_tensor
from .tile_loop import as_real, for_each_tile

LN_2, LOG2_E = tl.constexpr(math.log(2)), tl.constexpr(math.log2(math.e))
# What ln 2 loses when it is rounded to each type.
LN_2_REST_64 = tl.constexpr(2.3190468138462996e-17)
LN_2_REST_32 = tl.constexpr(math.log(2) - struct.unpack("f", struct.pack("f", math.log(2)))[0])


@triton.jit
def _pointers(operand: Operand, number: tl.tensor, rank: tl.constexpr) -> tl.tensor:
    offset = number
    if rank > 0:
        offset, dimensions = number * 0, operand.dimensions
        for _ in tl.static_range(rank):
            quotient = number // dimensions.size
            offset += (number - quotient * dimensions.size) * dimensions.stride
            number, dimensions = quotient, dimensions.rest
    return operand.base + offset


@triton.jit
def _load(operand: Operand, number: tl.tensor, inside: tl.tensor, rank: tl.constexpr) -> tl.tensor:
    return tl.load(_pointers(operand, number, rank), mask=inside, other=0)


@triton.jit
def _store(
    operand: Operand, number: tl.tensor, inside: tl.tensor, values: tl.tensor, rank: tl.constexpr
) -> None:
    if not_null(operand.base):
        narrowed = values.to(operand.base.dtype.element_ty)
        pointers = _pointers(operand, number, rank)
        tl.debug_barrier()  # the thread that overwrites a logit need not be the one that read it
        tl.store(pointers, narrowed, mask=inside)


@triton.jit
def _root_of_odds(size: tl.tensor) -> tl.tensor:
    """Return exp(-size / 2), with the rounding of its argument put back."""
    half = tl.where(size > 2000, 2000.0, size) * -0.5
    power = half * LOG2_E
    rest: tl.constexpr = LN_2_REST_64 if size.dtype == tl.float64 else LN_2_REST_32
    lost = tl.fma(-power, tl.full(size.shape, LN_2, size.dtype), half) - power * rest
    rough = tl.exp2(power)
    return tl.fma(rough, lost, rough)


@triton.jit
def _inverse_root(x: tl.tensor) -> tl.tensor:
    """For x from 1 to 2. Each step of Newton's method doubles the digits."""
    root = tl.rsqrt(x.to(tl.float32)).to(x.dtype)
    for _ in tl.static_range(2 if x.dtype == tl.float64 else 1):
        root += root * (1 - x * root * root) * 0.5
    return root


@triton.jit
def _do_elements(
    number: tl.tensor,
    inside: tl.tensor,
    factor: tl.tensor,
    args: BinaryArguments,
    spec: tl.constexpr,
) -> tl.tensor:
    logit = as_real(_load(args.logits, number, inside, spec.logits.rank), factor)
    target = _load(args.target, number, inside, spec.target.rank)
    positive = as_real(target, logit)
    # Narrowed first, a float64 target near 1 would be 1.
    negative = (1 - target).to(logit.dtype) if target.dtype == tl.float64 else 1 - positive
    if spec.pos_weight.element != "":
        positive *= as_real(_load(args.pos_weight, number, inside, spec.pos_weight.rank), logit)

    root = _root_of_odds(tl.abs(logit))
    likely_root = _inverse_root(tl.fma(root, root, tl.full(root.shape, 1, root.dtype)))
    unlikely_root, leans_negative = root * likely_root, logit < 0
    likely = tl.where(leans_negative, negative, positive)
    unlikely = tl.where(leans_negative, positive, negative)
    miss = unlikely_root * unlikely_root / (1 + likely_root)
    loss = tl.fma(likely, miss, unlikely * (1 - unlikely_root))
    slope = tl.fma(-likely, root, unlikely) * unlikely_root * (likely_root * likely_root)

    if spec.weight.element != "":
        weight = as_real(_load(args.weight, number, inside, spec.weight.rank), logit)
        loss, slope = loss * weight, slope * weight
    if spec.grad_outputs.element != "":
        slope *= _load(args.grad_outputs, number, inside, spec.grad_outputs.rank)
    slope *= factor * 0.5
    _store(args.grad, number, inside, tl.where(leans_negative, -slope, slope), spec.grad.rank)
    if spec.losses.element != "":
        _store(args.losses, number, inside, loss, spec.losses.rank)
    return tl.where(inside, loss, 0.0)


@triton.jit
def _do_tile(
    tile: tl.tensor, inverse_divisor: tl.tensor, args: TiledArguments, spec: tl.constexpr
) -> tl.tensor:
    grad_output = number_or_tensor(args.scaling.grad_output, args.scaling.grad_output_at)
    factor, start = grad_output * inverse_divisor, tile * spec.tile
    number = (start.to(tl.int32) if spec.index == "i32" else start) + tl.arange(0, spec.tile)
    # Only without a mask that varies does Triton load and store whole vectors.
    if start + spec.tile <= args.own.count:
        losses = _do_elements(number, tl.full((spec.tile,), 1, tl.int1), factor, args.own, spec)
    else:
        losses = _do_elements(number, number < args.own.count, factor, args.own, spec)
    return losses


@triton.jit
def rjm_binary(args: TiledArguments, spec: tl.constexpr) -> None:
    for_each_tile(_do_tile, args, spec)
