"""Each row's likeliest classes, and their log-probabilities among all classes."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.checks import Tensors
from .._base.layout import Layout, Part, Shape
from .log_probs import LogProbs
from .loss import Extras, Loss, Options, Result
from .slots import Slots


@dataclasses.dataclass
class TopK(Loss):
    """Its "loss" is the log-probabilities, and its prediction their ids. It has no gradient."""

    name = kernel = "top_k"
    tensors = ""
    options = ("k", "logit_scale", "softcap")
    needs_float32_logits = True  # 16 bits would make ties, and blur a teacher's rest

    k: int
    logit_scale: float
    softcap: float | None
    class_start: int
    class_total: int

    @classmethod
    def of(cls, layout: Layout, tensors: Tensors, options: Options) -> Self:
        k, total = options["k"], layout.class_total
        if k > total:
            raise ValueError(f"k must be at most the number of classes, {total}, got {k}")
        return cls(k, options["logit_scale"], options["softcap"], layout.class_start, total)

    def take(self, part: Part) -> Self:
        return self

    def values_of_a_row(self) -> Shape:
        return (self.k,)

    def at(self, ids: Tensor) -> LogProbs:
        used = torch.ones_like(ids, dtype=torch.bool)
        slots = Slots("ids", ids, used, self.class_start, self.class_total)
        return LogProbs(slots, self.logit_scale, self.softcap)

    def formula(self, logits: Tensor, silent: Tensor | None) -> Tensor:
        return self.at(logits.topk(self.k, 1).indices).formula(logits.detach(), None)

    def statistics(self, logits: Tensor, extras: Extras) -> Result:
        return Result(prediction=logits.topk(self.k, 1).indices)
