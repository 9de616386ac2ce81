"""The metrics of a supervised trainer, as sums that stay on the device until they are logged."""

import math
from typing import Any

import torch

from .._base.layout import widest_dtype

_OF_TARGETS = ("nll", "mean_token_accuracy", "entropy")
# What each metric's sum is divided by.
_DIVISORS = dict.fromkeys(_OF_TARGETS, "targets") | {"loss": "denominator", "aux_loss": "batches"}


def sums_of(stats: Any, target: torch.Tensor) -> dict[str, Any]:
    if stats is None:
        return {}
    correct = stats.counted & (stats.prediction == target.to(stats.prediction.device))
    columns = dict(zip(_OF_TARGETS, (stats.nll, correct, stats.entropy), strict=True))
    columns["targets"] = stats.counted
    return {name: x.detach().sum(dtype=widest_dtype(x.device)) for name, x in columns.items()}


def take_means(trainer: Any, totals: dict[str, Any], of_trl: bool) -> dict[str, float]:
    """Return the means over all ranks, and start again. Every rank must call it."""
    if not totals:
        return {}
    device = trainer.args.device
    values = [torch.as_tensor(x).to(device, widest_dtype(device)) for x in totals.values()]
    reduced = trainer.accelerator.reduce(torch.stack(values), "sum").tolist()
    sums = dict(zip(totals, reduced, strict=True))
    totals.clear()
    means = {x: sums[x] / (sums[by] or math.nan) for x, by in _DIVISORS.items() if x in sums}
    if of_trl:
        trainer._total_train_tokens += int(sums.get("tokens", 0)) // trainer.get_tp_size()
        means["num_tokens"] = float(trainer._total_train_tokens)
    return means
