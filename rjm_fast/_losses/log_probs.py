"""The log-probabilities of several classes a row, and the entropy."""

from __future__ import annotations

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.checks import Tensors
from .._base.layout import Layout, Shape
from .loss import Options, Result
from .slots import Slots
from .softmax import Softmax
from .split import Split


class LogProbs(Split):
    """Its "loss" has a value for each slot."""

    name = "log_probs"
    tensors = "Tensor target"
    options = ("ignore_index", "logit_scale", "softcap")
    entropy_has_gradient = True

    @classmethod
    def of(cls, layout: Layout, tensors: Tensors, options: Options) -> Self:
        slots = Slots.of("target", tensors["target"], layout, unused=options["ignore_index"])
        return cls(slots, options["logit_scale"], options["softcap"])

    def values_of_a_row(self) -> Shape:
        return (self.slots.ids.shape[-1],)

    def of_coarse(self, coarse: Tensor, rest_entropy: Tensor | None) -> Result:
        softmax = Softmax.of(coarse, 1.0, None)
        # A masked class is -inf, and still has the gradient that torch gives it.
        log_p = torch.where(softmax.masked, coarse - softmax.logsumexp.unsqueeze(1), softmax.log_p)
        first, used = self.slots.first_with_same_id(), self.slots.used
        log_probs = log_p.gather(1, first.flatten(0, -2)).masked_fill(~used.flatten(0, -2), 0.0)
        if rest_entropy is None:
            return Result(log_probs)
        rest_share = softmax.log_p[:, -1].exp().masked_fill(softmax.masked[:, -1], 0.0)
        return Result(log_probs, entropy=softmax.entropy(True) + rest_share * rest_entropy)
