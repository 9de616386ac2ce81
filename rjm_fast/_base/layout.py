"""How users' tensors become those that kernels take.

A *row* is the ``C`` logits at one position. Kernels take logits as a strided ``(outer, C)`` or
``(outer, C, inner)``, and values of which each row has one as a contiguous ``(outer[, inner])``.
"Real" is float64 for float64 logits, and float32 for all others.
"""

from __future__ import annotations

import math
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from . import checks

Shape = tuple[int, ...]
MaybeTensor = TypeVar("MaybeTensor")

_MOST_CLASSES = 2**31 - 2**24 - 1  # kernels number a row's classes in 32 bits, a block at a time


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def in_dtype(value: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    """Convert a tensor, and pass a number or None through."""
    if isinstance(value, Tensor) and value.dtype is not dtype:
        return value.to(dtype)  # type: ignore[return-value]
    return value


def readable_beside(probabilities: Tensor, dtype: torch.dtype) -> Tensor:
    """Kernels read probabilities in the dtype of the logits, or in the real one."""
    return probabilities if probabilities.dtype is dtype else probabilities.to(real_dtype(dtype))


class ClassShard(Protocol):
    """Where one rank's consecutive classes stand among all."""

    start: int
    total: int


class Layout:
    """Where the classes lie in some logits, and what follows for the tensors that go with them."""

    classes_of = "input"  # the argument that messages blame for the number of classes

    def __init__(self, logits: Tensor, class_dim: int, shard: ClassShard | None = None) -> None:
        self.shape = shape = logits.shape
        self.dtype, self.device = logits.dtype, logits.device
        self.real = real_dtype(self.dtype)
        dims, class_dim = len(shape), self.find_classes(logits, class_dim)
        self.class_dim = class_dim
        positions = list(shape)
        self.classes: int = positions.pop(class_dim)
        self.positions: Shape = tuple(positions)
        # A slice such as logits[:, :-1] would be copied if all its positions became one dimension.
        self.is_flat = dims <= 2 or (class_dim == dims - 1 and logits.is_contiguous())
        self.class_start = 0 if shard is None else shard.start
        self.class_total = total = self.classes if shard is None else shard.total
        if total > _MOST_CLASSES or (total == 0 and 0 not in positions):
            raise ValueError(
                f"{self.classes_of} must have 1 to {_MOST_CLASSES} classes, got {total}"
            )

    @staticmethod
    def find_classes(logits: Tensor, class_dim: int) -> int:
        """Return their dimension, given 1 or -1. One row alone has them in its only dimension."""
        dims = logits.dim()
        if dims == 0:
            expected = "shape (C), (N, C) or (N, C, d1, ...)"
            expected = expected if class_dim == 1 else "a last dimension of classes"
            raise ValueError(f"input must have {expected}, got a 0-d tensor")
        return dims - 1 if dims == 1 or class_dim == -1 else 1

    def rows(self) -> Shape:
        """Return the kernels' shape of one value a row."""
        if self.is_flat:
            return (math.prod(self.positions),)
        return self.positions[0], math.prod(self.positions[1:])

    def by_class(self, values: Tensor) -> Tensor:
        """Reshape what is shaped like the logits. It is copied only if strides cannot merge."""
        if len(self.shape) == 2:
            return values
        if self.is_flat:
            return values.reshape(*self.rows(), self.classes)
        return values.movedim(self.class_dim, 1).flatten(2)

    def as_given(self, values: Tensor) -> Tensor:
        """Undo `by_class`."""
        if len(self.shape) == 2:
            return values
        return (values if self.class_dim == 1 else values.movedim(1, -1)).reshape(self.shape)

    def probabilities(self, values: Tensor) -> Tensor:
        return self.by_class(readable_beside(values, self.dtype))

    def by_row(self, values: Tensor, of_a_row: Shape = ()) -> Tensor:
        """Reshape what has one value a position, or values of the shape `of_a_row`."""
        values = values.contiguous()
        return values if len(self.positions) == 1 else values.view(self.rows() + of_a_row)

    def check_by_row(self, name: str, values: Tensor) -> None:
        checks.check_device(name, values, self.device)
        if not self.has_one_a_row(values):
            raise ValueError(
                f"{name} must have one value a position, shape {self.positions}, got "
                f"{tuple(values.shape)}"
            )

    def has_one_a_row(self, values: Tensor) -> bool:
        # Like torch, take (1) for a single row.
        return values.shape == self.positions or (not self.positions and values.shape == (1,))


class ElementwiseLayout(Layout):
    """For a loss without classes. Each logit is a row, and every tensor keeps its strides."""

    def __init__(self, logits: Tensor) -> None:
        self.shape, self.positions = logits.shape, tuple(logits.shape)
        self.dtype, self.device = logits.dtype, logits.device
        self.real = real_dtype(self.dtype)

    def by_class(self, values: Tensor) -> Tensor:
        return values

    as_given = by_class

    def by_row(self, values: Tensor, of_a_row: Shape = ()) -> Tensor:
        return values


class Part(Protocol):
    """Some of the rows: a chunk of a head's, or a piece of the fallback's."""

    def by_row(self, values: Tensor) -> Tensor:
        """Take them from a tensor whose first dimensions are the rows'."""

    def by_class(self, values: Tensor) -> Tensor:
        """Take them from a tensor that `Layout.by_class` returned."""
