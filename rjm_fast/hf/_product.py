"""The operands of the matrix product that makes a head's logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base import compat


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def logits_dtype(input: Tensor) -> torch.dtype:
    cast = autocast_dtype(input.device)
    return input.dtype if cast is None or input.dtype is torch.float64 else cast


def _whole(tensor: Any) -> Any:
    return compat.wait_for_collective(tensor.full_tensor()) if compat.is_dtensor(tensor) else tensor


class Shard(NamedTuple):
    """A rank's part of a head: all of it, unless there is tensor parallelism."""

    weight: Tensor
    bias: Tensor | None
    classes: slice  # which these are
    ranks: dict[str, Any]  # the losses' keywords for sharded classes, or none


class Product(NamedTuple):
    """``F.linear(input, weight, bias)``. A DTensor weight has its classes shared among ranks."""

    input: Tensor
    weight: Any
    bias: Any

    @classmethod
    def of(cls, input: Tensor, weight: Tensor, bias: Tensor | None) -> Product:
        """As in TRL, a head in another dtype than its model is cast to the model's."""
        if autocast_dtype(input.device) is not None:
            return cls(input, weight, bias)
        return cls(input, weight.to(input.dtype), None if bias is None else bias.to(input.dtype))

    def map(self, change: Callable[[Tensor], Tensor]) -> Product:
        bias = None if self.bias is None else change(self.bias)
        return Product(change(self.input), change(self.weight), bias)

    def gathered(self) -> Product:
        return self.map(_whole)

    def logits(self) -> Tensor:
        return F.linear(*self.gathered())

    def shard(self, classes: int | None = None) -> Shard:
        """Return this rank's part of the first classes. Those after them are padding."""
        _, weight, bias = self
        start, total, ranks = 0, min(classes or len(weight), len(weight)), {}
        if compat.is_dtensor(weight):
            mesh = weight.device_mesh
            start = min(-(-len(weight) // mesh.size()) * mesh.get_local_rank(), total)
            ranks = {"process_group": mesh.get_group(), "class_range": (start, total)}
            weight, bias = weight.to_local(), None if bias is None else bias.to_local()
        if start + len(weight) > total:  # even a slice of all rows would copy their gradient
            weight, bias = weight[: total - start], None if bias is None else bias[: total - start]
        return Shard(weight, bias, slice(start, start + len(weight)), ranks)


class Logits(NamedTuple):
    """What a head gave, where its product could not be fused."""

    values: Tensor
    cause: str


# Computes a loss, or anything else, in a product's place. Each result that has a gradient must be
# an entry of the tuple itself.
Compute = Callable[[Product], tuple[Any, ...]]
