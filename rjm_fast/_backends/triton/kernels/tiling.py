"""The device's half of ``triton/tiling.py``."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..tiling import Tiling
from .reduction import divide
from .row_math import not_null, number_or_tensor


@triton.jit
def as_real(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values.to(like.dtype)


@triton.jit
def read_scale(tiling: Tiling) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return grad_output, 1 / divisor or 0, and the first tile that this program has to do."""
    grad_output = number_or_tensor(tiling.grad_output, tiling.grad_output_at)
    divisor = number_or_tensor(tiling.divisor, tiling.divisor_at)
    # The kernel finds out itself that a guess was right: asking from the host would be a sync.
    is_written = (tiling.guess != 0) & (tiling.guess == grad_output)
    first = tl.where(is_written, tiling.tiles, tl.program_id(0).to(tl.int64))
    return grad_output, tl.where(divisor == 0, 0.0, 1 / divisor), first


@triton.jit
def _store_loss(total: tl.tensor, tiling: Tiling) -> None:
    divisor = number_or_tensor(tiling.divisor, tiling.divisor_at)
    tl.store(tiling.loss, divide(total.to(tl.float64), divisor.to(tl.float64)))


@triton.jit
def add_to_loss(tile: tl.tensor, losses: tl.tensor, tiling: Tiling) -> None:
    if not_null(tiling.loss):
        total = tl.sum(losses)
        if tiling.tiles == 1:
            _store_loss(total, tiling)
        else:
            tl.store(tiling.tile_losses + tile, total)


@triton.jit
def rjm_total(args: Tiling, spec: tl.constexpr) -> None:
    size: tl.constexpr = 2048
    total = tl.full((size,), 0, tl.float64)
    start = tl.full((), 0, tl.int64)
    while start < args.tiles:
        tile = start + tl.arange(0, size)
        total += tl.load(args.tile_losses + tile, mask=tile < args.tiles, other=0.0).to(tl.float64)
        start += size
    _store_loss(tl.sum(total), args)
