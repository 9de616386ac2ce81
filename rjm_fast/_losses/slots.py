"""Several classes a row: the one way in which heads and losses read and change chosen logits."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base import checks
from .._base.checks import describe
from .._base.layout import Layout, Part


def _check_by_slot(name: str, values: Tensor, layout: Layout) -> None:
    checks.check_device(name, values, layout.device)
    if values.dim() != len(layout.positions) + 1 or values.shape[:-1] != layout.positions:
        expected = ", ".join([*map(str, layout.positions), "K"])
        raise ValueError(f"{name} must have shape ({expected}), got {describe(values)}")


class Slots(NamedTuple):
    """`K` slots for each row, of which those in use name a class. They are the last dimension.

    Logits here have their classes in dimension 1, and may be a shard.
    """

    name: str  # of the user's argument, for messages
    ids: Tensor  # int64, among all ranks' classes
    used: Tensor
    class_start: int
    class_total: int

    @staticmethod
    def of(name: str, ids: Tensor, layout: Layout, unused: int | Tensor | None = None) -> Slots:
        """Check the user's ids. A slot is unused if it holds `unused`, or else a negative id."""
        if ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool:
            raise TypeError(f"{name} must hold class indices, got {ids.dtype}")
        _check_by_slot(name, ids, layout)
        ids = layout.by_row(ids.long(), (ids.shape[-1],))
        used = ids >= 0 if unused is None else ids != unused
        return Slots(name, ids, used, layout.class_start, layout.class_total)

    def values_of(self, name: str, values: Tensor, layout: Layout) -> Tensor:
        """Check a tensor that has a real number for each slot, and give it the slots' shape."""
        checks.check_float(name, values)
        _check_by_slot(name, values, layout)
        if values.shape[-1] != self.ids.shape[-1]:
            raise ValueError(
                f"{name} must have one value for each of the {self.ids.shape[-1]} ids of a row, "
                f"got {describe(values)}"
            )
        return layout.by_row(values, (values.shape[-1],))

    def take(self, part: Part) -> Slots:
        return self._replace(ids=part.by_row(self.ids), used=part.by_row(self.used))

    def only_in(self, rows: Tensor | None) -> Slots:
        """Leave the slots of all other rows unused, whatever they hold."""
        return self if rows is None else self._replace(used=self.used & rows.unsqueeze(-1))

    def out_of_range(self) -> Tensor:
        return self.used & ((self.ids < 0) | (self.ids >= self.class_total))

    def check_range(self) -> None:
        # No id out of range is 0. Under vmap, this looks at every example's.
        bad = torch.func.debug_unwrap(torch.where(self.out_of_range(), self.ids, 0))
        if bad.any():
            raise IndexError(
                f"{self.name} has the id {int(bad[bad != 0][0])}, which is out of bounds for "
                f"{self.class_total} classes"
            )

    def first_with_same_id(self) -> Tensor:
        """Return, for each slot, the first in its row that names the same class."""
        ids = self.ids.masked_fill(~self.used, -1).contiguous()
        ordered, order = ids.sort(dim=-1, stable=True)
        return order.gather(-1, torch.searchsorted(ordered, ids))

    def are_distinct(self) -> Tensor:
        """Return the slots in use whose class no earlier slot names."""
        places = torch.arange(self.ids.shape[-1], device=self.ids.device)
        return self.used & (self.first_with_same_id() == places)

    def _local(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return indices that are all within these logits, and the slots that they are true for."""
        local = self.ids - self.class_start
        inside = local.clamp(0, logits.shape[1] - 1)
        return inside, self.used & (inside == local)

    def gather(self, logits: Tensor) -> Tensor:
        """Return each slot's logit, or 0 if it is unused or its class is not among these."""
        if logits.shape[1] == 0:
            return logits.new_zeros(self.ids.shape)
        indices, is_own = self._local(logits)
        return torch.where(is_own, logits.movedim(1, -1).gather(-1, indices), 0.0)

    def add(self, logits: Tensor, values: Tensor, in_place: bool) -> Tensor:
        """Add each slot's value to its logit. An id out of range makes its row NaN."""
        if logits.shape[1] == 0:
            return logits
        indices, is_own = self._local(logits)
        values = torch.where(is_own, values, 0.0).masked_fill(self.out_of_range(), torch.nan)
        scatter_add = Tensor.scatter_add_ if in_place else Tensor.scatter_add
        return scatter_add(logits.movedim(1, -1), -1, indices, values.to(logits.dtype)).movedim(
            -1, 1
        )

    def mask(self, logits: Tensor, in_place: bool) -> Tensor:
        return self.add(logits, logits.new_full((), -torch.inf), in_place)
