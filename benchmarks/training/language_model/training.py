"""Trains and scores a language model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from .text import Batch

B = TypeVar("B")


def train(
    model: Any, batches: Sequence[B], rate: float, loss: Callable[[B, float], Tensor]
) -> None:
    """``loss`` also takes the share of the training that is done.

    The rate warms up for a tenth of the steps, and decays linearly to 0. There is no clipping: the
    losses' gradients differ in size, so one threshold would treat them unequally.
    """
    steps, warm_up = len(batches), max(len(batches) // 10, 1)
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, weight_decay=0.0, fused=True)
    schedule = LambdaLR(optimizer, lambda step: min((step + 1) / warm_up, 1) * (1 - step / steps))
    for step, batch in enumerate(batches):
        loss(batch, step / max(steps - 1, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def score_tokens(model: Any, windows: Batch) -> tuple[Tensor, Tensor]:
    """Return each target's NLL, and whether it was hit. By torch, so our kernels do not judge."""
    nll, hits = [], []
    for inputs, targets in zip(*(part.split(8) for part in windows), strict=True):
        logits = model.eval()(inputs, use_cache=False).logits.flatten(0, 1)
        nll.append(F.cross_entropy(logits, targets.flatten(), reduction="none"))
        hits.append(logits.argmax(1) == targets.flatten())
    return torch.cat(nll), torch.cat(hits)


def score(model: Any, windows: Batch) -> tuple[float, float]:
    """Return the mean NLL and the share of hits."""
    nll, hits = score_tokens(model, windows)
    return nll.mean().item(), int(hits.sum()) / len(hits)
