"""Turns a call on DTensors into one on each rank's own tensors, and its result back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .. import _checks
from .._backends import row_math
from .._backends.interface import check_target_range, real_dtype
from .._context import arrived
from .._stats import RJMStats
from .sharded import Slice

# A public function on local tensors, given their slice of the classes if they have one.
LocalLoss = Callable[..., Any]


def _shard_dim(placement: Placement, dims: int, name: str) -> int | None:
    if type(placement) is Shard:
        return placement.dim % dims
    if placement.is_replicate() or placement.is_partial():
        return None
    raise ValueError(f"{name} must be placed by Shard, Replicate or Partial, got {placement!r}")


class _Layout:
    """For each dimension of the mesh: does it share out the classes, some rows, or nothing?"""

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
        """Place a tensor. Without rows, it gets `otherwise` where rows are shared out."""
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
        return arrived(local)

    def slice(self) -> Slice | None:
        if self.class_axis is None:
            return None
        size = -(-self.classes // self.mesh.size(self.class_axis))
        start = min(size * self.mesh.get_local_rank(self.class_axis), self.classes)
        return Slice(self.mesh.get_group(self.class_axis), start, self.classes, size)

    def rows(self, local: Tensor, positions: Sequence[int]) -> DTensor:
        strides = torch.empty(positions, device="meta").stride()
        placements = self.placements(None, True)
        return DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(positions), stride=strides
        )

    def total(self, local: Tensor, positions: Sequence[int]) -> Tensor:
        partial: Any = self.rows(local, positions).sum()
        whole = partial.redistribute(self.mesh, self.placements(None, False))
        return arrived(whole.to_local())


def _whole(value: Any) -> Any:
    return arrived(value.full_tensor()) if isinstance(value, DTensor) else value


def _run(
    layout: _Layout,
    compute: Callable[..., Any],
    like: Tensor,
    target: Tensor,
    class_dim: int,
    positions: tuple[int, ...],
    options: dict[str, Any],
) -> Any:
    options = {name: _whole(value) for name, value in options.items()}
    weight, reduction = options["weight"], options["reduction"]
    _checks.check_tensor("target", target)
    shape = (*positions[:class_dim], layout.classes, *positions[class_dim:])
    _checks.check_target_form(target, shape, positions, options["ignore_index"])
    rows_are_shared = any(dim is not None for dim in layout.row_dims)
    if rows_are_shared and like.is_cpu and not target.is_floating_point():
        # Otherwise only the ranks with that row would raise, and the rest would wait for them.
        check_target_range(_whole(target).long(), layout.classes, options["ignore_index"])
    local_target = layout.local(target, class_dim if target.is_floating_point() else None, True)
    if weight is not None:
        weight = _checks.check_weight(weight, layout.classes, like)
        options["weight"] = layout.local(weight, 0, False)

    # Where rows are shared out too, they are added up here and not by the kernel.
    add_up_here = reduction in ("mean", "sum") and rows_are_shared
    divisor = None
    if add_up_here:
        divisor = _checks.check_divisor(options["normalizer"], reduction)
        options |= {"reduction": "none", "normalizer": None}
    result = compute(local_target, layout.slice(), options)
    loss, stats = result if options["return_stats"] else (result, None)

    if add_up_here:
        if divisor is None:
            counted = torch.ones_like(loss, dtype=real_dtype(loss.dtype))
            if not target.is_floating_point():
                index = local_target.long()
                counted = counted if weight is None else weight[index.clamp(0, len(weight) - 1)]
                counted = counted.masked_fill(index == options["ignore_index"], 0.0)
            divisor = layout.total(counted, positions)
        divisor = loss.new_zeros(()) + _checks.beside(divisor, loss)
        loss = layout.total(loss, positions) * row_math.inverse_of(divisor)
        loss = loss.masked_fill(divisor == 0, torch.nan)
    if reduction == "none":
        loss = layout.rows(loss, positions)
    else:
        loss = DTensor.from_local(loss, layout.mesh, layout.placements(None, False))
    if stats is None:
        return loss
    return loss, RJMStats(*(layout.rows(values, positions) for values in stats))


def loss_of_logits(
    local_loss: LocalLoss, input: Any, target: Tensor, options: dict[str, Any]
) -> Any:
    dims = input.dim()
    _checks.check_logits_shape(tuple(input.shape))
    class_dim = min(1, dims - 1)
    shard_dims = [_shard_dim(placement, dims, "input") for placement in input.placements]
    layout = _Layout(
        input.device_mesh,
        [axis for axis, dim in enumerate(shard_dims) if dim == class_dim],
        [None if dim is None else dim - (dim > class_dim) for dim in shard_dims],
        input.shape[class_dim],
    )
    logits = layout.local(input, class_dim, True)
    positions = (*input.shape[:class_dim], *input.shape[class_dim + 1 :])

    def compute(local_target: Tensor, part: Slice | None, local_options: dict[str, Any]) -> Any:
        return local_loss(logits, local_target, part, **local_options)

    return _run(layout, compute, logits, target, class_dim, positions, options)


def loss_of_head(
    local_loss: LocalLoss,
    input: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: dict[str, Any],
) -> Any:
    mesh = (matrix if isinstance(matrix, DTensor) else input).device_mesh  # type: ignore[attr-defined]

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
    hidden, local_matrix = layout.local(input, None, True), layout.local(matrix, 0, False)
    local_bias = None if bias is None else layout.local(bias, 0, False)

    def compute(local_target: Tensor, part: Slice | None, local_options: dict[str, Any]) -> Any:
        return local_loss(hidden, local_matrix, local_bias, local_target, part, **local_options)

    return _run(layout, compute, hidden, target, last, tuple(input.shape[:-1]), options)
