"""The memory through which programs add up a loss, and count its denominator."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from ..gpu import address_of

COUNT_SLOTS = 32  # programs that share the counting of a mean's denominator


class Reduction(NamedTuple):
    loss: Any  # absent if the rows are not added up
    parts: Any  # of the loss, each from one program
    counters: Any  # programs that count the denominator; 0 if it is known
    # The workspace, which is absent if one program does everything.
    finished: Any  # how many parts are stored. An earlier kernel sets it to 0
    counts: Any  # COUNT_SLOTS shares of the denominator
    part_losses: Any


def reduction_types(real: str) -> Reduction:
    reals = f"*{real}"
    return Reduction(reals, "i64", "i32", "*i32", reals, reals)


@dataclasses.dataclass(frozen=True)
class ResetSpec:
    real: str
    warps: int = 1
    registers: int = 0

    def argument_types(self) -> Reduction:
        return reduction_types(self.real)


def new_workspace(loss: Tensor, parts: int) -> Tensor:
    """Torch's allocator reuses it in stream order, and knows about graph capture."""
    return loss.new_empty(1 + COUNT_SLOTS + parts)


def reduction_of(
    loss: Tensor | None, workspace: Tensor | None, parts: int, counters: int = 0
) -> Reduction:
    if workspace is None:
        return Reduction(address_of(loss), parts, counters, 0, 0, 0)
    finished, size = workspace.data_ptr(), workspace.element_size()
    counts = finished + size
    part_losses = counts + COUNT_SLOTS * size
    return Reduction(address_of(loss), parts, counters, finished, counts, part_losses)
