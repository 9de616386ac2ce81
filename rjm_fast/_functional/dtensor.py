"""Turns a call on DTensors into one on each rank's own tensors, and its result back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._base import checks
from .._base.compat import wait_for_collective
from .._base.layout import Layout, in_dtype
from .._linear import offsets
from .._losses import counting
from .._losses.rjm import check_target
from .._losses.weighting import divide
from .._ops.options import check_magnitudes, read_tensors
from .._vocab_parallel import shard as sharded
from .stats import RJMFullStats, RJMStats

# The loss of named local tensors, given the options and their shard of the classes, if any.
LocalLoss = Callable[[dict[str, Any], dict[str, Any], sharded.Shard | None], Any]


def _shard_dim(placement: Placement, dims: int, name: str) -> int | None:
    if type(placement) is Shard:
        return placement.dim % dims
    if placement.is_replicate() or placement.is_partial():
        return None
    raise ValueError(f"{name} must be placed by Shard, Replicate or Partial, got {placement!r}")


class _Placements:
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
        moved = tensor.redistribute(self.mesh, self.placements(class_dim, with_rows))
        local = moved.to_local(grad_placements=self.placements(class_dim, with_rows, Partial()))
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


def _whole_stats(placed: _Placements, stats: Any, positions: tuple[int, ...]) -> Any:
    by_row = [placed.rows(values, positions) for values in stats[:4]]
    if isinstance(stats, RJMStats):
        return RJMStats(*by_row)
    count = placed.total(stats.counted.to(stats.nll.dtype), positions)
    right = placed.total(torch.where(stats.counted, stats.accuracy, 0.0), positions)
    perplexity = (placed.total(stats.nll, positions) / count).exp()
    return RJMFullStats._make([*by_row, placed.scalar(perplexity), placed.scalar(right / count)])


def _run(
    placed: _Placements,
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
    options = read_tensors(options, like.device)
    check_magnitudes(options, like.dtype)
    shape = (*positions[:class_dim], placed.classes, *positions[class_dim:])
    whole = Layout(like.new_empty(()).expand(shape), -1 if class_dim == len(positions) else 1)
    ignore_index, normalizer = options["ignore_index"], options["normalizer"]
    checks.check_tensor("target", target)
    check_target(whole, target, ignore_index)
    rows_are_sharded = any(dim is not None for dim in placed.row_dims)
    if rows_are_sharded and like.is_cpu and not target.is_floating_point():
        # Otherwise only the ranks with that row would raise, and the rest would wait for them.
        counting.check_target_range(_whole(target).long(), placed.classes, ignore_index)
    local["target"] = placed.local(target, class_dim if target.is_floating_point() else None, True)
    if weight is not None:
        checks.check_tensor("weight", weight)
        checks.check_class_weight(weight, placed.classes, like.device)
        local["weight"] = placed.local(weight, 0, False)
    if (sample_weight := tensors.get("sample_weight")) is not None:
        checks.check_tensor("sample_weight", sample_weight)
        whole.check_by_row("sample_weight", sample_weight)
        local["sample_weight"] = placed.local(sample_weight, None, True)

    # Where rows are sharded too, they are added up here and not by the kernel.
    add_up_here = options["reduce"] and rows_are_sharded
    by_row = {"reduce": False, "normalizer": 1.0} if add_up_here else {}
    result = local_loss(local, options | by_row, placed.shard())
    loss, stats = result if isinstance(result, tuple) else (result, None)

    if add_up_here:
        if normalizer is None:
            shares = torch.ones_like(loss)
            if not target.is_floating_point():
                shares = counting.shares(local["target"].long(), weight, ignore_index, loss.dtype)
            normalizer = placed.total(shares, positions)
        loss = divide(placed.total(loss, positions), in_dtype(normalizer, loss.dtype))
    loss = placed.scalar(loss) if options["reduce"] else placed.rows(loss, positions)
    return loss if stats is None else (loss, _whole_stats(placed, stats, positions))


def loss_of_logits(local_loss: LocalLoss, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    input = tensors["input"]
    dims = input.dim()
    class_dim = Layout.find_classes(input, 1)
    shard_dims = [_shard_dim(placement, dims, "input") for placement in input.placements]
    placed = _Placements(
        input.device_mesh,
        [axis for axis, dim in enumerate(shard_dims) if dim == class_dim],
        [None if dim is None else dim - (dim > class_dim) for dim in shard_dims],
        input.shape[class_dim],
    )
    local = {"input": placed.local(input, class_dim, True)}
    positions = (*input.shape[:class_dim], *input.shape[class_dim + 1 :])
    return _run(placed, local_loss, local, tensors, options, class_dim, positions)


def loss_of_head(local_loss: LocalLoss, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    input, matrix = tensors["input"], tensors["linear_weight"]
    mesh = (matrix if isinstance(matrix, DTensor) else input).device_mesh

    def shard_dims(tensor: Tensor, name: str) -> list[int | None]:
        placements = getattr(tensor, "placements", [Replicate()] * mesh.ndim)
        return [_shard_dim(placement, tensor.dim(), name) for placement in placements]

    last = input.dim() - 1
    placed = _Placements(
        mesh,
        [axis for axis, dim in enumerate(shard_dims(matrix, "linear_weight")) if dim == 0],
        [None if dim == last else dim for dim in shard_dims(input, "input")],
        matrix.shape[0],
    )
    local = {
        "input": placed.local(input, None, True),
        "linear_weight": placed.local(matrix, 0, False),
    }
    if "linear_bias" in tensors:
        local["linear_bias"] = placed.local(tensors["linear_bias"], 0, False)
    for name in (offsets.IDS, offsets.VALUES):
        if name in tensors:
            checks.check_tensor(name, tensors[name])
            local[name] = placed.local(tensors[name], None, True)
    return _run(placed, local_loss, local, tensors, options, last, tuple(input.shape[:-1]))
