"""Turns a call on DTensors into one on each rank's own tensors, and its result back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._backends import counting, row_math
from .._backends.interface import real_dtype
from .._core import checks
from .._core.compat import wait_for_collective
from .._core.options import check_values, for_kernels, to_real_on_device_of
from .._stats import RJMFullStats, RJMStats
from . import sharded

# The loss of named local tensors, given the options and their shard of the classes, if any.
LocalLoss = Callable[[dict[str, Any], dict[str, Any], sharded.Shard | None], Any]


def _shard_dim(placement: Placement, dims: int, name: str) -> int | None:
    if type(placement) is Shard:
        return placement.dim % dims
    if placement.is_replicate() or placement.is_partial():
        return None
    raise ValueError(f"{name} must be placed by Shard, Replicate or Partial, got {placement!r}")


class _Layout:
    """For each dimension of the mesh: does it shard the classes, some rows, or nothing?"""

    def __init__(
        self, mesh: Any, class_axes: list[int], row_dims: list[int | None], classes: int
    ) -> None:
        if len(class_axes) > 1:
            raise ValueError(
                f"the classes must be sharded over one mesh dimension, got dimensions {class_axes}"
            )
        self.mesh, self.classes = mesh, classes
        self.class_axis = class_axes[0] if class_axes else None
        # Which dimension of a tensor with one value a row.
        self.row_dims = [None if axis in class_axes else dim for axis, dim in enumerate(row_dims)]

    def placements(
        self, class_dim: int | None, with_rows: bool, otherwise: Placement | None = None
    ) -> list[Placement]:
        """Place a tensor. Without rows, it gets `otherwise` where rows are sharded."""
        result: list[Placement] = []
        for axis, dim in enumerate(self.row_dims):
            if axis == self.class_axis and class_dim is not None:
                result.append(Shard(class_dim))
            elif dim is not None and with_rows:
                result.append(Shard(dim + (class_dim is not None and dim >= class_dim)))
            else:
                result.append(otherwise if dim is not None and otherwise else Replicate())
        return result

    def local(self, tensor: Tensor, class_dim: int | None, with_rows: bool) -> Tensor:
        """Return this rank's part. A plain tensor is taken as whole, and the same on all ranks."""
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        placed = tensor.redistribute(self.mesh, self.placements(class_dim, with_rows))
        local = placed.to_local(grad_placements=self.placements(class_dim, with_rows, Partial()))
        return wait_for_collective(local)

    def shard(self) -> sharded.Shard | None:
        if self.class_axis is None:
            return None
        size = -(-self.classes // self.mesh.size(self.class_axis))
        start = min(size * self.mesh.get_local_rank(self.class_axis), self.classes)
        return sharded.Shard(self.mesh.get_group(self.class_axis), start, self.classes, size)

    def rows(self, local: Tensor, positions: Sequence[int]) -> DTensor:
        strides = torch.empty(positions, device="meta").stride()
        placements = self.placements(None, True)
        return DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(positions), stride=strides
        )

    def scalar(self, value: Tensor) -> DTensor:
        return DTensor.from_local(value, self.mesh, self.placements(None, False))

    def total(self, local: Tensor, positions: Sequence[int]) -> Tensor:
        partial: Any = self.rows(local, positions).sum()
        whole = partial.redistribute(self.mesh, self.placements(None, False))
        return wait_for_collective(whole.to_local())


def _whole(value: Any) -> Any:
    return wait_for_collective(value.full_tensor()) if isinstance(value, DTensor) else value


def _whole_stats(layout: _Layout, stats: Any, positions: tuple[int, ...]) -> Any:
    by_row = [layout.rows(values, positions) for values in stats[:4]]
    if isinstance(stats, RJMStats):
        return RJMStats(*by_row)
    count = layout.total(stats.counted.to(stats.nll.dtype), positions)
    right = layout.total(torch.where(stats.counted, stats.accuracy, 0.0), positions)
    perplexity = (layout.total(stats.nll, positions) / count).exp()
    return RJMFullStats._make([*by_row, layout.scalar(perplexity), layout.scalar(right / count)])


def _run(
    layout: _Layout,
    local_loss: LocalLoss,
    local: dict[str, Any],
    tensors: dict[str, Any],
    options: dict[str, Any],
    class_dim: int,
    positions: tuple[int, ...],
) -> Any:
    """Add to `local` this rank's part of the other tensors, and compute the loss of them all."""
    like, target, weight = local["input"], tensors["target"], _whole(tensors.get("weight"))
    # Never in place: a DTensor's version counter does not see its local tensor change.
    options = {name: _whole(value) for name, value in options.items() if name != "inplace_backward"}
    checked, reduction = for_kernels(check_values(options)), options["reduction"]
    checks.check_tensor("target", target)
    shape = (*positions[:class_dim], layout.classes, *positions[class_dim:])
    checks.check_target_shape(target, shape, positions, checked.ignore_index)
    rows_are_sharded = any(dim is not None for dim in layout.row_dims)
    if rows_are_sharded and like.is_cpu and not target.is_floating_point():
        # Otherwise only the ranks with that row would raise, and the rest would wait for them.
        counting.check_target_range(_whole(target).long(), layout.classes, checked.ignore_index)
    local["target"] = layout.local(target, class_dim if target.is_floating_point() else None, True)
    if weight is not None:
        checks.check_tensor("weight", weight)
        weight = checks.check_weight(weight, layout.classes, like)
        local["weight"] = layout.local(weight, 0, False)
    if "sample_weight" in tensors:
        checks.check_tensor("sample_weight", tensors["sample_weight"])
        sample_weight = checks.check_sample_weight(tensors["sample_weight"], positions, like)
        local["sample_weight"] = layout.local(sample_weight, None, True)

    # Where rows are sharded too, they are added up here and not by the kernel.
    add_up_here = checked.reduce and rows_are_sharded
    if add_up_here:
        options |= {"reduction": "none", "normalizer": None}
    result = local_loss(local, options, layout.shard())
    loss, stats = result if options["return_stats"] else (result, None)

    if add_up_here:
        divisor = checked.divisor
        if divisor is None:
            counted = torch.ones_like(loss, dtype=real_dtype(loss.dtype))
            if not target.is_floating_point():
                index = local["target"].long()
                counted = counting.shares(index, weight, checked.ignore_index, counted.dtype)
            divisor = layout.total(counted, positions)
        divisor = loss.new_zeros(()) + to_real_on_device_of(divisor, loss)
        loss = layout.total(loss, positions) * row_math.inverse_of(divisor)
        loss = loss.masked_fill(divisor == 0, torch.nan)
    loss = layout.rows(loss, positions) if reduction == "none" else layout.scalar(loss)
    return loss if stats is None else (loss, _whole_stats(layout, stats, positions))


def loss_of_logits(local_loss: LocalLoss, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    input = tensors["input"]
    dims = input.dim()
    checks.check_logits_shape(tuple(input.shape))
    class_dim = min(1, dims - 1)
    shard_dims = [_shard_dim(placement, dims, "input") for placement in input.placements]
    layout = _Layout(
        input.device_mesh,
        [axis for axis, dim in enumerate(shard_dims) if dim == class_dim],
        [None if dim is None else dim - (dim > class_dim) for dim in shard_dims],
        input.shape[class_dim],
    )
    local = {"input": layout.local(input, class_dim, True)}
    positions = (*input.shape[:class_dim], *input.shape[class_dim + 1 :])
    return _run(layout, local_loss, local, tensors, options, class_dim, positions)


def loss_of_head(local_loss: LocalLoss, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    input, matrix = tensors["input"], tensors["linear_weight"]
    mesh = (matrix if isinstance(matrix, DTensor) else input).device_mesh

    def shard_dims(tensor: Tensor, name: str) -> list[int | None]:
        placements = getattr(tensor, "placements", [Replicate()] * mesh.ndim)
        return [_shard_dim(placement, tensor.dim(), name) for placement in placements]

    last = input.dim() - 1
    layout = _Layout(
        mesh,
        [axis for axis, dim in enumerate(shard_dims(matrix, "linear_weight")) if dim == 0],
        [None if dim == last else dim for dim in shard_dims(input, "input")],
        matrix.shape[0],
    )
    local = {
        "input": layout.local(input, None, True),
        "linear_weight": layout.local(matrix, 0, False),
    }
    if "linear_bias" in tensors:
        local["linear_bias"] = layout.local(tensors["linear_bias"], 0, False)
    return _run(layout, local_loss, local, tensors, options, last, tuple(input.shape[:-1]))
