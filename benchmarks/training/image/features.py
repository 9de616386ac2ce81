"""Runs a frozen backbone once over each view of each image, and keeps the features on disk."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..files import kept_features
from . import pictures
from .backbones import Backbone
from .pictures import Picture

_IMAGES_PER_FILE = 256  # the most that an interruption loses
_BATCH = 16


def extract(
    backbone: Backbone,
    images: list[Picture],
    view: int,
    cache: Path,
    advance: Callable[[int], object],
) -> Tensor:
    """Return ``(len(images), backbone.width)`` features, on the CPU.

    They are cached by the weights, the preparation, the view and the images' bytes. So a change
    to any of those computes afresh, and moving or renaming a file does not.
    """
    order, parts = torch.tensor(sorted(range(len(images)), key=lambda n: images[n].digest)), []
    for indices in order.split(_IMAGES_PER_FILE):
        some = [images[index] for index in indices]
        origin = {
            "backbone": backbone.origin,
            "pictures": pictures.VERSION,
            "view": view,
            "images": [picture.digest for picture in some],
        }
        parts.append(kept_features(cache, origin, partial(_compute, backbone, some, view)))
        advance(len(some))
    return torch.cat(parts)[order.argsort()]


def _compute(backbone: Backbone, images: list[Picture], view: int) -> Tensor:
    device = next(backbone.network.parameters()).device
    batches = (images[start : start + _BATCH] for start in range(0, len(images), _BATCH))
    return torch.cat(
        [backbone.network(backbone.preparation.batch(some, view, device)).cpu() for some in batches]
    )
