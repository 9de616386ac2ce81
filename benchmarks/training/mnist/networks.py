"""The paper's network, and two that its theorems cover: they take no bias and no max pooling."""

from __future__ import annotations

import torch
from torch import nn

from rjm_fast import theory

from .digits import CLASSES

NAMES = ("paper", "convolutional", "dense")
BOUNDS = {
    "convolutional": theory.convolutional_rademacher_bound,
    "dense": theory.dense_rademacher_bound,
}
BATCH = 100


def build(name: str, seed: int, device: torch.device) -> nn.Sequential:
    torch.manual_seed(seed)
    bias = name == "paper"

    def block(channels: int) -> list[nn.Module]:
        # Max pooling commutes with ReLU, and first it leaves ReLU a quarter of the work.
        after = [nn.MaxPool2d(2), nn.ReLU()] if bias else [nn.ReLU(), nn.AvgPool2d(2)]
        return [nn.Conv2d(channels, 32, 5, bias=bias), *after]

    if name == "dense":
        body = [nn.Flatten(), nn.Linear(28 * 28, 512, bias=False), nn.ReLU()]
    else:
        body = [*block(1), *block(32), nn.Flatten()]
    network = nn.Sequential(
        *body, nn.Linear(512, 256, bias=bias), nn.ReLU(), nn.Linear(256, CLASSES, bias=bias)
    )
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
