"""Launches the kernel of the binary loss."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

from ..._losses.binary import Binary
from ..binary_operands import Layout, Operands, Walk, layout_of, operands_of, walks_of
from ..gpu import address_of
from ..interface import Launch
from .scaling import scaling_of
from .signature import (
    MOST_SETTINGS,
    TYPE_NAMES,
    VECTOR_BYTES,
    AlignedPointer,
    Runner,
    ceil_div,
    real_name,
)
from .tile_loop import TiledArguments, TiledKernel, tiled_types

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


@functools.lru_cache(MOST_SETTINGS)
def _settings(
    runner: Runner, layout: Layout, aligned: tuple[bool, ...], reduce: bool
) -> tuple[TiledKernel, int, tuple[Any, ...]]:
    """Return the kernel, the number of elements, and each operand's dimensions."""
    assert layout[0] is not None
    count, walks = layout[0][1].numel(), walks_of(layout)
    described = [_describe(walk, count, x) for walk, x in zip(walks, aligned, strict=True)]
    specs, dimensions = zip(*described, strict=True)
    operands = dict(zip(Operands._fields, specs, strict=True))
    element = operands["logits"].element
    real = real_name(element)
    if not (operands["losses"].element or reduce):
        operands["losses"] = OperandSpec(real)
    if not operands["grad"].element:
        operands["grad"] = OperandSpec(element)
    spans = (sum(size * step for size, step in walk.dimensions) for walk in walks if walk)
    index = "i32" if max(count + _TILE, *spans) < _INT32_END else "i64"
    spec = BinarySpec(**operands, index=index, warps=_THREADS // runner.limits.warp_size)
    tiles = ceil_div(count, _TILE)
    programs = min(tiles, _PROGRAMS_PER_PROCESSOR * runner.limits.processors)
    return TiledKernel(runner, "binary", spec, real, tiles, programs), count, dimensions


def launch_binary(runner: Runner, launch: Launch[Binary]) -> None:
    operands, weighting = operands_of(launch), launch.problem.weighting
    addresses = [address_of(operand) for operand in operands]
    aligned = tuple([address % VECTOR_BYTES == 0 for address in addresses])
    kernel, count, dimensions = _settings(runner, layout_of(operands), aligned, weighting.reduce)
    if operands.grad_outputs is not None:  # it has strides, and so is one of the operands
        weighting = dataclasses.replace(weighting, grad_output=1.0)
    own = BinaryArguments(count, *map(Operand, addresses, dimensions))
    kernel.launch(
        own, scaling_of(weighting, count), launch.result.loss if weighting.reduce else None
    )
