"""Distillation from a teacher's likeliest classes, with the rest of the vocabulary as one more."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.checks import Tensors
from .._base.layout import Layout, Part, in_dtype, widest_dtype
from .distillation import Distillation
from .loss import Options, Result
from .slots import Slots
from .split import Split

_LEAST_REST = 1e-7  # of the teacher's, about where float32 loses 1 - sum(p)
_MOST_TOTAL = 1.05  # of the teacher's probabilities. Rounding to 16 bits stays below it


@dataclasses.dataclass
class TopKDistillation(Split):
    name = "topk_distillation"
    tensors = "Tensor teacher_log_probs, Tensor teacher_ids, Tensor? mask, Tensor? sample_weight"
    options = ("q", "jsd_beta", "logit_scale", "softcap")
    needs_float32_logits = Distillation.needs_float32_logits

    teacher_log_probs: Tensor  # one for each slot
    q: float | Tensor
    jsd_beta: float | None

    @classmethod
    def of(cls, layout: Layout, tensors: Tensors, options: Options) -> Self:
        slots = Slots.of("teacher_ids", tensors["teacher_ids"], layout)
        log_probs = slots.values_of("teacher_log_probs", tensors["teacher_log_probs"], layout)
        if "mask" in tensors:
            slots = slots.only_in(layout.by_row(tensors["mask"]))
        q = in_dtype(options["q"], widest_dtype(layout.device))
        return cls(
            slots, options["logit_scale"], options["softcap"], log_probs, q, options["jsd_beta"]
        )

    def take(self, part: Part) -> Self:
        log_probs = part.by_row(self.teacher_log_probs)
        return dataclasses.replace(super().take(part), teacher_log_probs=log_probs)

    def _teacher(self) -> Tensor:
        """Return its log-probabilities in float64, with -inf in the unused slots."""
        log_probs = self.teacher_log_probs.detach().to(widest_dtype(self.slots.ids.device))
        return log_probs.masked_fill(~self.slots.used, -torch.inf)

    def _repeats(self) -> Tensor:
        return (self.slots.used & ~self.slots.are_distinct()).any(-1)

    def _is_too_likely(self) -> Tensor:
        return self._teacher().exp().sum(-1) > _MOST_TOTAL

    def invalid(self) -> Tensor:
        return super().invalid() | self._repeats() | self._is_too_likely()

    def check_values(self) -> None:
        super().check_values()
        if torch.func.debug_unwrap(self._repeats()).any():
            raise ValueError(
                "teacher_ids must not repeat an id in a row; mark unused slots with -1"
            )
        if torch.func.debug_unwrap(self._is_too_likely()).any():
            raise ValueError(
                f"teacher_log_probs must be log-probabilities, but a row's add up to more than "
                f"{_MOST_TOTAL}; take the log_softmax of the teacher's logits before their top k"
            )

    def of_coarse(self, coarse: Tensor, rest_entropy: Tensor | None) -> Result:
        chosen = self._teacher().flatten(0, -2)
        rest = (1 - chosen.exp().sum(1, keepdim=True)).clamp_min(_LEAST_REST).log()
        rest = rest.masked_fill(coarse[:, -1:] == -torch.inf, -torch.inf)
        divergence = Distillation(torch.cat([chosen, rest], 1), self.q, self.jsd_beta)
        return Result(divergence.formula(coarse, None))
