"""The sampled gradient's two pieces of work, and both in plain PyTorch.

A sampled gradient is `ids` and `values`, each a contiguous ``(rows, slots)``. The ids are int32
classes, and the values are real. A slot of value 0 is unused: it adds nothing to a product, even
where the factor is not finite, and its id is still in range.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .interface import Backend

# In one temporary. On a CPU they should fit the cache; elsewhere launches cost more.
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 1 << 20, 1 << 24
_TRIAL_ROWS, _TRIAL_CLASSES, _TRIAL_SLOTS, _TRIAL_FEATURES = 5, 3000, 40, 24


@dataclass(slots=True)
class Sampling:
    """Lays as many points as a row has slots, `step` apart, on the running sum of its magnitudes.

    The first is at ``draw * step``. A class that a point hits fills one slot, with its entry or
    with a step of the same sign, whichever is larger. A row that is not finite gives one NaN.
    """

    kernel: ClassVar[str] = "sample"

    grad: Tensor  # (rows, C), with adjacent classes
    draws: Tensor  # contiguous float64 (rows), in [0, 1)
    ids: Tensor  # written
    values: Tensor  # written

    @property
    def device(self) -> torch.device:
        return self.ids.device

    def trial(self, backend: Backend) -> list[Tensor]:
        grad = _waves(self.device, _TRIAL_ROWS, _TRIAL_CLASSES) ** 31
        draws = torch.linspace(0.1, 0.9, _TRIAL_ROWS, dtype=torch.float64, device=grad.device)
        values = grad.new_full((_TRIAL_ROWS, _TRIAL_SLOTS), torch.nan)
        ids = torch.full_like(values, -1, dtype=torch.int32)
        backend.run(Sampling(grad, draws, ids, values))
        return [ids * values, values]


@dataclass(slots=True)
class SparseProduct:
    """``out = grad @ factor``, or ``grad.T @ factor``, for a sampled gradient.

    Sums are real, and their order is fixed. The factor and `out` have adjacent features, and are
    float64 only if the values are. No size is 0.
    """

    kernel: ClassVar[str] = "sparse_product"

    ids: Tensor
    values: Tensor
    factor: Tensor  # (C, H), or (rows, H) if transposed
    out: Tensor  # (rows, H), or (C, H) if transposed
    transposed: bool
    accumulates: bool  # whether the product is added to `out`, which is otherwise not read

    @property
    def device(self) -> torch.device:
        return self.ids.device

    def trial(self, backend: Backend) -> list[Tensor]:
        values = _waves(self.device, _TRIAL_ROWS, _TRIAL_SLOTS).relu()
        ids = (values * (_TRIAL_ROWS - 1)).int()
        factor = _waves(self.device, _TRIAL_ROWS, _TRIAL_FEATURES)
        by_row, by_class = torch.full_like(factor, torch.nan), factor.clone()
        backend.run(SparseProduct(ids, values, factor, by_row, False, False))
        backend.run(SparseProduct(ids, values, factor, by_class, True, True))
        return [by_row, by_class]


def _waves(device: torch.device, rows: int, columns: int) -> Tensor:
    """Return irregular numbers, without drawing any."""
    return torch.arange(rows * columns, dtype=torch.float32, device=device).sin().view(rows, -1)


def blocks(tensor: Tensor, dim: int, other_size: int) -> Iterator[slice]:
    """Cut a dimension so that a block of it by `other_size` is a small temporary."""
    size = (_CPU_ELEMENTS if tensor.is_cpu else _DEVICE_ELEMENTS) // max(other_size, 1) or 1
    return (slice(start, start + size) for start in range(0, tensor.shape[dim], size))


def sample_in_torch(sampling: Sampling) -> None:
    """Give each point a slot, which it leaves unused if the point before it hit the same class."""
    classes, slots = sampling.grad.shape[1], sampling.ids.shape[1]
    numbers = torch.arange(slots, device=sampling.grad.device)
    for rows in blocks(sampling.grad, 0, max(classes, slots)):
        grad = sampling.grad[rows]
        ends = grad.to(torch.float64, copy=True).abs_().cumsum_(1)
        step = ends[:, -1:] / slots
        points = (sampling.draws[rows, None] + numbers) * step
        ids = torch.searchsorted(ends, points, right=True).clamp_(max=classes - 1)
        entries = grad.gather(1, ids).double()
        values = entries.sign() * entries.abs().maximum(step)
        values[:, 1:].masked_fill_(ids[:, 1:] == ids[:, :-1], 0)
        values.masked_fill_(~step.isfinite(), 0)
        values[:, :1].masked_fill_(~step.isfinite(), torch.nan)
        sampling.ids[rows], sampling.values[rows] = ids, values


def sort_into_bags(
    bags: Tensor, sources: Tensor, values: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the flat sources and values by bag, and where each of `count` bags starts."""
    bags, order = bags.flatten().sort(stable=True)
    numbers = torch.arange(count, dtype=bags.dtype, device=bags.device)
    return sources.take(order), values.take(order), torch.searchsorted(bags, numbers)


def multiply_in_torch(product: SparseProduct) -> None:
    ids, values, factor, out = product.ids, product.values, product.factor, product.out
    rows = torch.arange(len(ids), dtype=ids.dtype, device=ids.device)[:, None].expand_as(ids)
    bags, sources = (ids, rows) if product.transposed else (rows, ids)
    used, count = values != 0, len(out)
    if values.is_cpu:
        kept = used.nonzero(as_tuple=True)
        bags, sources, values = bags[kept], sources[kept], values[kept]
    else:  # to leave them out would wait for the device, so each row's unused slots get a spare bag
        bags, count = torch.where(used, bags, rows + count), count + len(ids)
    sources, values, starts = sort_into_bags(bags, sources, values, count)
    starts = starts.to(sources.dtype)
    for features in blocks(factor, 1, max(count, len(factor))):
        table = factor[:, features].to(values.dtype).contiguous()
        sums = F.embedding_bag(sources, table, starts, mode="sum", per_sample_weights=values)
        part = out[:, features]
        (part.add_ if product.accumulates else part.copy_)(sums[: len(out)])
