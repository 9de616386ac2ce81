"""Launches the kernels of the sampled gradient."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sampling import Sampling, SparseProduct, sort_into_bags
from .scaling import MAX_PROGRAMS
from .signature import TYPE_NAMES, VECTOR_BYTES, AlignedPointer, Runner, real_name

_THREADS = 128
_VECTOR = 8  # elements, which fill whole vectors of any dtype
_CLASSES_A_TILE = _THREADS * _VECTOR
_SUMS_A_PROGRAM = 32 * _THREADS


def _unit(*matrices: Tensor, length: int = 0) -> int:
    """Return a number of elements on which each row starts, and which divides `length`.

    Kernels get pitches in this unit. That shows Triton that it may load whole vectors.
    """
    aligned = all(x.data_ptr() % VECTOR_BYTES == 0 == x.stride(0) % _VECTOR for x in matrices)
    return _VECTOR if aligned and length % _VECTOR == 0 else 1


def _pointer(element: str, unit: int) -> str:
    return f"*{element}" if unit == 1 else AlignedPointer(f"*{element}")


class SamplingArguments(NamedTuple):
    grad: Any
    draws: Any
    ids: Any
    sampled: Any  # the values, which is a name that Triton's tuples use themselves
    rows: Any
    pitch: Any  # in units
    classes: Any
    slots: Any


@dataclasses.dataclass(frozen=True)
class SamplingSpec:
    element: str
    unit: int
    warps: int
    tile: int = _CLASSES_A_TILE
    registers: int = 0

    def argument_types(self) -> SamplingArguments:
        grad, values = _pointer(self.element, self.unit), f"*{real_name(self.element)}"
        return SamplingArguments(grad, "*fp64", "*i32", values, "i64", "i64", "i32", "i32")


def launch_sampling(runner: Runner, sampling: Sampling) -> None:
    grad, ids = sampling.grad, sampling.ids
    (rows, classes), unit = grad.shape, _unit(grad)
    spec = SamplingSpec(TYPE_NAMES[grad.dtype], unit, _THREADS // runner.limits.warp_size)
    arguments = SamplingArguments(
        grad=grad.data_ptr(),
        draws=sampling.draws.data_ptr(),
        ids=ids.data_ptr(),
        sampled=sampling.values.data_ptr(),
        rows=rows,
        pitch=grad.stride(0) // unit,
        classes=classes,
        slots=ids.shape[1],
    )
    runner.kernel("sample", spec)(min(rows, MAX_PROGRAMS), arguments)


class Bags(NamedTuple):
    """For each row of a product, the run of samples that it adds up."""

    sources: Any  # int32 rows of the factor
    scales: Any  # real
    begins: Any  # int64
    ends: Any  # int64


class BagArguments(NamedTuple):
    bags: Bags
    factor: Any
    out: Any
    tiles: Any  # of the whole product
    tiles_a_row: Any
    # These three are in units.
    features: Any
    factor_pitch: Any
    out_pitch: Any


@dataclasses.dataclass(frozen=True)
class BagSpec:
    factor: str
    out: str
    accumulates: bool
    unit: int
    tile: int  # features
    terms: int  # samples in one turn of the loop
    warps: int
    registers: int = 0

    def argument_types(self) -> BagArguments:
        bags = Bags("*i32", f"*{real_name(self.factor)}", "*i64", "*i64")
        matrices = _pointer(self.factor, self.unit), _pointer(self.out, self.unit)
        return BagArguments(bags, *matrices, "i64", "i64", "i64", "i64", "i64")


def bags_of(product: SparseProduct) -> Bags:
    ids, values, count = product.ids, product.values, len(product.out)
    (rows, slots), device, used = ids.shape, ids.device, values != 0
    if product.transposed:
        sources = torch.arange(rows, dtype=ids.dtype, device=device)[:, None].expand_as(ids)
        sources, values, starts = sort_into_bags(ids.where(used, count), sources, values, count + 1)
        return Bags(sources, values, starts[:-1], starts[1:])
    begins = torch.arange(0, rows * slots, slots, device=device)
    lengths = used * torch.arange(1, slots + 1, dtype=ids.dtype, device=device)
    return Bags(ids, values, begins, begins + lengths.amax(1))


def launch_sparse_product(runner: Runner, product: SparseProduct) -> None:
    factor, out, bags = product.factor, product.out, bags_of(product)
    rows, features = out.shape
    unit = _unit(factor, out, length=features)
    tile = min(max(1 << (features - 1).bit_length(), 32), _THREADS * _VECTOR)
    spec = BagSpec(
        TYPE_NAMES[factor.dtype],
        TYPE_NAMES[out.dtype],
        product.accumulates,
        unit,
        tile,
        terms=_SUMS_A_PROGRAM // tile,
        warps=_THREADS // runner.limits.warp_size,
    )
    tiles_a_row = -(-features // tile)
    arguments = BagArguments(
        Bags(*(x.data_ptr() for x in bags)),
        factor.data_ptr(),
        out.data_ptr(),
        tiles=rows * tiles_a_row,
        tiles_a_row=tiles_a_row,
        features=features // unit,
        factor_pitch=factor.stride(0) // unit,
        out_pitch=out.stride(0) // unit,
    )
    runner.kernel("sum_bags", spec)(min(arguments.tiles, MAX_PROGRAMS), arguments)
