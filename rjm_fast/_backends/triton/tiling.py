"""What the launchers of the binary and distillation losses share.

Each has one kernel for all stages, whose programs loop over tiles. An absent tensor is address 0,
and a tensor `x_at` takes the place of the number `x`. A reduced loss is stored tile by tile, and a
second kernel adds those up in a fixed order.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..gpu import KernelError
from ..interface import Launch, real_dtype
from .arguments import number_and_address
from .signature import Kernel

if TYPE_CHECKING:
    from .runners import Runner

TYPE_NAMES = {
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.uint8: "u8",
    torch.bool: "u8",
}
MOST_LAYOUTS = 256
_MAX_PROGRAMS = 1 << 21  # AMD numbers a grid's threads in 32 bits
# A backward that may have nothing to do starts only so many programs.
_IDLE_PROGRAMS_PER_PROCESSOR = 16


class Tiling(NamedTuple):
    tiles: Any
    loss: Any  # the reduced one
    tile_losses: Any  # only if there is that, and more than one tile
    divisor: Any
    divisor_at: Any
    grad_output: Any
    grad_output_at: Any  # a 0-d one
    guess: Any  # 0 if there is none, as a guess of 0 never counts


def real_name(logits_type: str) -> str:
    return "fp64" if logits_type == "fp64" else "fp32"


def tiling_types(real: str) -> Tiling:
    reals = f"*{real}"
    return Tiling("i64", reals, reals, real, reals, real, reals, real)


@dataclasses.dataclass(frozen=True)
class TotalSpec:
    real: str
    warps: int = 8
    registers: int = 0

    def argument_types(self) -> Tiling:
        return tiling_types(self.real)


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class TiledKernel:
    """A kernel whose arguments are a `Tiling` and then its own."""

    def __init__(self, runner: Runner, name: str, spec: Any, real: str, tiles: int) -> None:
        self._kernel, self._tiles = runner.kernel(name, spec), tiles
        self._total: Kernel = runner.kernel("total", TotalSpec(real))
        self._idle_programs = _IDLE_PROGRAMS_PER_PROCESSOR * runner.limits.processors

    def launch(self, launch: Launch, *own: Any) -> None:
        logits, options, tiles = launch.problem.logits, launch.problem.options, self._tiles
        loss = launch.loss if options.reduce else None
        tile_losses = None
        if loss is not None and tiles > 1:
            # Torch's allocator reuses it in stream order, and knows about graph capture.
            tile_losses = logits.new_empty(tiles, dtype=real_dtype(logits.dtype))
        grad_output = launch.grad_output
        varies = isinstance(grad_output, Tensor) and grad_output.dim() > 0
        tiling = (
            tiles,
            address_of(loss),
            address_of(tile_losses),
            *number_and_address(options.divisor),
            *number_and_address(1.0 if varies else grad_output),
            launch.guess or 0.0,
        )
        most = _MAX_PROGRAMS if launch.guess is None else self._idle_programs
        self._kernel(min(tiles, most), (tiling, *own))
        if tile_losses is None:
            return
        try:
            self._total(1, tiling)
        except KernelError as error:
            if address_of(launch.grad) == logits.data_ptr():  # so no other backend can start again
                raise RuntimeError(f"the logits are already overwritten: {error}") from error
            raise
