"""Numbers that a head adds to a few logits of each row: masks, or margins."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .._base import storage
from .._base.checks import Tensors
from .._base.layout import Layout, Part
from .._losses.slots import Slots

# The two halves of `logit_offsets` among a call's tensors.
IDS, VALUES = "logit_offsets_ids", "logit_offsets_values"


class Offsets(NamedTuple):
    slots: Slots
    values: Tensor

    @staticmethod
    def of(tensors: Tensors, layout: Layout) -> Offsets | None:
        if IDS not in tensors:
            return None
        slots = Slots.of(IDS, tensors[IDS], layout)
        return Offsets(slots, slots.values_of(VALUES, tensors[VALUES], layout))

    def take(self, part: Part) -> Offsets:
        return Offsets(self.slots.take(part), part.by_row(self.values))

    def check_range(self, counted: Tensor | None) -> None:
        """Raise for an id that does not exist, where that costs no sync and breaks no trace."""
        if storage.may_check_values(IDS, self.slots.ids):
            self.slots.only_in(counted).check_range()

    def add_to(self, logits: Tensor, in_place: bool) -> Tensor:
        return self.slots.add(logits, self.values, in_place)
