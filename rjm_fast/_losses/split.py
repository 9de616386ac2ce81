"""Losses that see `K` chosen classes of a row, and all the rest as one.

The `K + 1` scaled logits are the row's *coarse* logits: the last is the log-sum-exp of the rest.
That is summed and never found by subtraction, so it keeps its digits however sure the model is.
"""

from __future__ import annotations

import abc
import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.layout import Part, widest_dtype
from .elementary import tanh
from .loss import Extras, Loss, Result
from .slots import Slots
from .softmax import Softmax


class Rest(NamedTuple):
    """The classes that no slot names. Both are float64, with one value a row."""

    logsumexp: Tensor  # of their scaled logits; -inf if there are none
    entropy: Tensor  # of their own softmax; 0 if there are none


@dataclasses.dataclass
class Split(Loss):
    """Its kernel is made of the softmax kernels: see ``_backends/split.py``."""

    kernel = "split"

    slots: Slots
    logit_scale: float
    softcap: float | None

    @abc.abstractmethod
    def of_coarse(self, coarse: Tensor, rest_entropy: Tensor | None) -> Result:
        """Return the rows' losses, and their entropy if that of the rest is given.

        The coarse logits are ``(rows, K + 1)``, and -inf where a slot is unused or repeats a class.
        """

    def take(self, part: Part) -> Self:
        return dataclasses.replace(self, slots=self.slots.take(part))

    def counted(self) -> Tensor:
        return self.slots.used.any(-1)

    def class_ids(self) -> Tensor:
        return self.slots.ids.masked_fill(~self.slots.used, -1)

    def invalid(self) -> Tensor:
        return self.slots.out_of_range().any(-1)

    def check_values(self) -> None:
        self.slots.check_range()

    def of_parts(self, chosen: Tensor, rest: Rest, with_entropy: bool) -> Result:
        """Return the losses from the slots' own logits, which are float64, and from the rest."""
        absent, scaled = ~self.slots.are_distinct(), chosen * self.logit_scale
        if self.softcap is not None:
            absent = absent | (chosen == -torch.inf)
            scaled = self.softcap * tanh(scaled.masked_fill(absent, 0.0) / self.softcap)
        coarse = torch.cat([scaled.masked_fill(absent, -torch.inf), rest.logsumexp[..., None]], -1)
        coarse = coarse * torch.where(self.invalid(), torch.nan, 1.0).unsqueeze(-1)
        found = self.of_coarse(
            coarse.flatten(0, -2), rest.entropy.flatten() if with_entropy else None
        )
        assert found.loss is not None
        rows = chosen.shape[:-1]
        entropy = None if found.entropy is None else found.entropy.view(rows)
        return Result(found.loss.view((*rows, *self.values_of_a_row())), entropy=entropy)

    def formula(self, logits: Tensor, silent: Tensor | None) -> Tensor:
        losses = self._by_formula(logits, with_entropy=False).loss
        assert losses is not None
        return losses.to(logits.dtype)

    def statistics(self, logits: Tensor, extras: Extras) -> Result:
        entropy = self._by_formula(logits, with_entropy=True).entropy
        assert entropy is not None
        return Result(entropy=entropy.to(logits.dtype))

    def _by_formula(self, logits: Tensor, with_entropy: bool) -> Result:
        logits = logits.to(widest_dtype(logits.device))
        is_rest = self.slots.mask(torch.zeros_like(logits), in_place=False) == 0
        others = logits.masked_fill(~is_rest, -torch.inf)
        has_none = (others == -torch.inf).all(1)
        softmax = Softmax.of(
            others.masked_fill(has_none.unsqueeze(1), 0.0), self.logit_scale, self.softcap
        )
        entropy = softmax.entropy(differentiable=True) if with_entropy else softmax.logsumexp
        rest = Rest(
            softmax.logsumexp.masked_fill(has_none, -torch.inf), entropy.masked_fill(has_none, 0.0)
        )
        return self.of_parts(self.slots.gather(logits), rest, with_entropy)
