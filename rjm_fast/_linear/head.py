"""A head is a linear layer and any loss on its logits, which are never held whole."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.checks import Tensors
from .._base.layout import Layout, readable_beside, real_dtype
from .._losses.loss import Loss
from .._losses.problem import Problem
from .._ops.form import Call
from .._ops.options import check_magnitudes
from .._vocab_parallel.shard import Shard
from .layer import STUDENT, Layer, Names
from .offsets import Offsets


class _HeadLayout(Layout):
    """A head's rows are flat. What is as large as its logits waits for a chunk to take it."""

    classes_of = "linear_weight"

    def __init__(self, logits: Tensor, shard: Shard | None) -> None:
        super().__init__(logits, -1, shard)
        self.is_flat = True
        self.large: list[Tensor] = []  # the user's tensors of that size

    def by_class(self, values: Tensor) -> Tensor:
        self.large.append(values)
        return values

    probabilities = by_class


class Chunk(NamedTuple):
    """Some of a head's rows: adjacent ones, those of an index, or all."""

    rows: slice | Tensor | None
    size: int
    dtype: torch.dtype  # of their logits
    # For copies as large as the logits, which all chunks share: a CPU's heap would fragment.
    buffers: dict[tuple[int, torch.dtype], Tensor] | None = None

    def by_row(self, values: Tensor) -> Tensor:
        if isinstance(self.rows, Tensor):
            return values.index_select(0, self.rows)
        return values if self.rows is None else values[self.rows]

    def write(self, total: Tensor, values: Tensor, first: bool) -> None:
        """Put the rows' values in their places. Rows that no chunk has are zero."""
        if isinstance(self.rows, Tensor):
            (total.zero_() if first else total).index_copy_(0, self.rows, values.to(total.dtype))
        else:
            self.by_row(total).copy_(values)

    def by_class(self, values: Tensor) -> Tensor:
        """Take the rows from ``(..., C)``, and copy no others."""
        classes = values.shape[-1]
        if self.rows is None:
            return readable_beside(values.reshape(self.size, classes), self.dtype)
        if not any(values.stride()[:-1]):  # one row stands for all
            row = values.as_strided((classes,), values.stride()[-1:])
            return readable_beside(row, self.dtype).expand(self.size, classes)
        if isinstance(self.rows, slice) and (values.dim() == 2 or values.is_contiguous()):
            taken = values.flatten(0, -2)[self.rows]
        else:
            indices = _unravel(self.rows, values)
            taken = torch.ops.aten.index(values, indices, out=self._buffer(values, values.dtype))
        real = real_dtype(self.dtype)
        return (
            taken if taken.dtype in (self.dtype, real) else self._buffer(values, real).copy_(taken)
        )

    def _buffer(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        buffers = {} if self.buffers is None else self.buffers
        if (key := (id(values), dtype)) not in buffers:
            buffers[key] = values.new_empty((self.size, values.shape[-1]), dtype=dtype)
        return buffers[key][: self.size]


def _unravel(rows: slice | Tensor, values: Tensor) -> list[Tensor]:
    """Return the rows' positions. ``torch.unravel_index`` would send the sizes to the device."""
    if isinstance(rows, slice):
        rows = torch.arange(rows.start, rows.stop, device=values.device)
    indices: list[Tensor] = []
    for size in reversed(values.shape[1:-1]):
        indices.insert(0, rows % size)
        rows = rows // size
    return [rows, *indices]


@dataclasses.dataclass
class Head:
    layer: Layer
    others: dict[str, Layer]  # that make the loss's other logits, such as a teacher's
    problem: Problem  # of all N rows. Its logits, and the others, are stand-ins without memory
    large: list[Tensor]  # the user's tensors that are shaped like the logits
    offsets: Offsets | None
    call: Call
    draws: Tensor | None  # for each row, where its first point lies if its gradient is sampled

    @staticmethod
    def of(loss: type[Loss], call: Call, tensors: Tensors) -> Head:
        """Check the user's dense tensors. It is traceable, and runs again in backward."""
        dtypes = call.options["autocast_dtype"], loss.needs_float32_logits
        layer = Layer.of(tensors, STUDENT, *dtypes)
        check_magnitudes(call.options, layer.dtype)
        others = {}
        for name, names in loss.other_logits.items():
            others[name] = Layer.of(tensors, names, *dtypes)
            _check_like_student(tensors, names)

        positions, classes = tensors["input"].shape[:-1], layer.weight.shape[0]
        number = layer.hidden.new_empty((), dtype=layer.logits_dtype)
        logits = number.expand(layer.hidden.shape[0], classes)
        stand_in = logits if len(positions) == 1 else number.expand(*positions, classes)
        layout = _HeadLayout(stand_in, call.shard)
        given = {**tensors, **dict.fromkeys(others, stand_in)} if others else tensors
        problem = Problem.of(loss, layout, logits, given, call.options)
        return Head(
            layer,
            others,
            problem,
            [x for x in layout.large if x is not stand_in],
            Offsets.of(tensors, layout),
            call,
            tensors.get("draws"),
        )

    @property
    def rows(self) -> int:
        return self.layer.hidden.shape[0]

    @property
    def classes(self) -> int:
        """The layer's, or the most that a rank has: every rank must make the same choices."""
        return self.layer.weight.shape[0] if self.call.shard is None else self.call.shard.widest

    @property
    def samples(self) -> int:
        """The points on each row's gradient, or 0 if it is exact."""
        return self.call.options["grad_samples"] or 0

    @property
    def gradient_dtype(self) -> torch.dtype:
        """Of the logits' gradient. Float16 would flush small entries before they are sampled."""
        dtype = self.layer.logits_dtype
        return torch.float32 if dtype is torch.float16 and self.samples else dtype

    def problem_of(self, chunk: Chunk, logits: Tensor, others: dict[str, Tensor]) -> Problem:
        """Return the problem of a chunk, which has these logits."""
        problem = self.problem.take(chunk, logits)
        for name, values in others.items():
            setattr(problem.loss, name, values)
        return problem


def _check_like_student(tensors: Tensors, names: Names) -> None:
    input_name, weight_name, _ = names
    positions, classes = tensors["input"].shape[:-1], tensors["linear_weight"].shape[0]
    if tensors[input_name].shape[:-1] != positions:
        raise ValueError(
            f"{input_name} must have input's positions, {tuple(positions)}, before its features, "
            f"got shape {tuple(tensors[input_name].shape)}"
        )
    if (own := tensors[weight_name].shape[0]) != classes:
        raise ValueError(
            f"{weight_name} must have linear_weight's {classes} classes, got {own}; if the "
            "vocabularies differ only in padding, slice the larger"
        )
