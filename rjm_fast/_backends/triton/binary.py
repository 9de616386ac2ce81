"""Turns a `Launch` of the binary loss into launches of its kernel."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

from ..._losses.binary import Binary
from ..binary_operands import Layout, Operands, Walk, layout_of, operands_of, walks_of
from ..interface import Launch
from .scaling import scaling_of
from .signature import TYPE_NAMES, VECTOR_BYTES, AlignedPointer, Runner, address_of, real_name
from .tiling import MOST_LAYOUTS, TiledArguments, TiledKernel, tiled_types
from .tuning import Tuning

_THREADS, _TILE = 128, 1024
# Each program ends with an atomic, which costs as much as a tile. So it takes several.
_PROGRAMS_PER_PROCESSOR = 64
_INT32_END = 2**31


class Dimensions(NamedTuple):
    """A list of them, the fastest first."""

    size: Any
    stride: Any
    rest: Any  # more `Dimensions`, or 0


class Operand(NamedTuple):
    base: Any
    dimensions: Any  # 0 if it is dense


class BinaryArguments(NamedTuple):
    count: Any
    logits: Operand
    target: Operand
    weight: Operand
    pos_weight: Operand
    grad_outputs: Operand
    losses: Operand
    grad: Operand


@dataclasses.dataclass(frozen=True)
class OperandSpec:
    element: str  # Triton's name for its type, or empty if it is absent
    rank: int = 0  # 0 if it is dense, in the logits' order, and aligned

    def argument_types(self, index: str) -> Operand:
        dimensions: Any = "i32"
        for _ in range(self.rank):
            dimensions = Dimensions(index, index, dimensions)
        pointer = f"*{self.element or 'u8'}"
        return Operand(pointer if self.rank else AlignedPointer(pointer), dimensions)


@dataclasses.dataclass(frozen=True)
class BinarySpec:
    logits: OperandSpec
    target: OperandSpec
    weight: OperandSpec
    pos_weight: OperandSpec
    grad_outputs: OperandSpec
    # Results are compiled in even when they are absent, so that every stage has the same kernel.
    losses: OperandSpec
    grad: OperandSpec
    index: str  # the type of an element's number and of its offsets
    warps: int
    tile: int = _TILE
    registers: int = 80  # left alone, ptxas takes up to 128 and saves few instructions

    def argument_types(self) -> TiledArguments:
        operands = (getattr(self, name).argument_types(self.index) for name in Operands._fields)
        return tiled_types(real_name(self.logits.element), BinaryArguments("i64", *operands))


def _describe(walk: Walk | None, count: int, aligned: bool) -> tuple[OperandSpec, Any]:
    """Return what is compiled in, and the value of `Operand.dimensions`."""
    if walk is None:
        return OperandSpec(""), 0
    if aligned and walk.dimensions == ((count, 1),):
        return OperandSpec(TYPE_NAMES[walk.dtype]), 0
    dimensions: Any = 0
    for size, stride in reversed(walk.dimensions):
        dimensions = size, stride, dimensions
    return OperandSpec(TYPE_NAMES[walk.dtype], len(walk.dimensions)), dimensions


class BinaryLauncher:
    """Runs the launches of one device."""

    def __init__(self, runner: Runner, tuning: Tuning) -> None:
        self._runner = runner
        self._prepared = functools.lru_cache(MOST_LAYOUTS)(self._prepare)

    def launch(self, launch: Launch[Binary]) -> None:
        operands = operands_of(launch)
        addresses = [address_of(operand) for operand in operands]
        aligned = tuple([address % VECTOR_BYTES == 0 for address in addresses])
        weighting = launch.problem.weighting
        reduce = weighting.reduce
        kernel, count, dimensions = self._prepared(layout_of(operands), aligned, reduce)
        if operands.grad_outputs is not None:  # it has strides, and so is one of the operands
            weighting = dataclasses.replace(weighting, grad_output=1.0)
        kernel.launch(
            BinaryArguments(count, *map(Operand, addresses, dimensions)),
            scaling_of(weighting, count),
            launch.result.loss if reduce else None,
        )

    def _prepare(
        self, layout: Layout, aligned: tuple[bool, ...], reduce: bool
    ) -> tuple[TiledKernel, int, tuple[Any, ...]]:
        assert layout[0] is not None
        count, walks = layout[0][1].numel(), walks_of(layout)
        described = (
            _describe(*each) for each in zip(walks, [count] * len(walks), aligned, strict=True)
        )
        specs, dimensions = zip(*described, strict=True)
        logits, target, weight, pos_weight, outputs, losses, grad = specs
        real = real_name(logits.element)
        if not (losses.element or reduce):
            losses = OperandSpec(real)
        spans = (sum(size * step for size, step in walk.dimensions) for walk in walks if walk)
        index = "i32" if max(count + _TILE, *spans) < _INT32_END else "i64"
        grad = grad if grad.element else OperandSpec(logits.element)
        warps = _THREADS // self._runner.limits.warp_size
        spec = BinarySpec(logits, target, weight, pos_weight, outputs, losses, grad, index, warps)
        tiles = -(-count // _TILE)
        programs = min(tiles, _PROGRAMS_PER_PROCESSOR * self._runner.limits.processors)
        return TiledKernel(self._runner, "binary", spec, real, tiles, programs), count, dimensions
