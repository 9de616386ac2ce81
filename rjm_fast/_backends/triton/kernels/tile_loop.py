"""The device's half of ``triton/tile_loop.py``."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..tile_loop import TiledArguments
from .reduction import add_up_parts, store_part
from .row_math import not_null, number_or_tensor
from .scaling import guess_was_wrong, inverse_of


@triton.jit
def as_real(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values.to(like.dtype)


@triton.jit
def for_each_tile(do_tile: tl.constexpr, args: TiledArguments, spec: tl.constexpr) -> None:
    """`do_tile(tile, inverse_divisor, args, spec)` returns its weighted losses."""
    scaling, reduction = args.scaling, args.reduction
    if guess_was_wrong(scaling):
        divisor = number_or_tensor(scaling.divisor, scaling.divisor_at)
        inverse_divisor, program = inverse_of(divisor), tl.program_id(0).to(tl.int64)
        tile, total = program, tl.full((), 0, tl.float64)
        while tile < args.tiles:
            losses = do_tile(tile, inverse_divisor, args, spec)
            if not_null(reduction.loss):
                total += tl.sum(losses).to(tl.float64)
            tile += tl.num_programs(0)
        if not_null(reduction.loss):
            store_part(total, program, divisor, reduction)
            add_up_parts(True, scaling, reduction, spec.warps)
