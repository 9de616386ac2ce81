"""Runs a frozen backbone once over each view of each image, and keeps the features on disk."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..files import digest, write_whole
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

    A cached file holds its origin, and is named after it: the weights, the preparation, the view
    and the images' bytes. So a change to any of them computes afresh, and a move does not.
    """
    parts = []
    for start in range(0, len(images), _IMAGES_PER_FILE):
        some = images[start : start + _IMAGES_PER_FILE]
        origin = {
            "backbone": backbone.origin,
            "pictures": pictures.VERSION,
            "view": view,
            "images": [picture.digest for picture in some],
        }
        path = cache / "features" / f"{digest(origin)}.pt"
        features = _recall(path, origin)
        if features is None:
            features = _compute(backbone, some, view)
            content = io.BytesIO()
            torch.save({"origin": origin, "features": features}, content)
            write_whole(path, content.getvalue())
        parts.append(features)
        advance(len(some))
    return torch.cat(parts)


def _recall(path: Path, origin: dict[str, object]) -> Tensor | None:
    try:
        kept = torch.load(path, weights_only=True)
        return kept["features"] if kept["origin"] == origin else None
    except Exception:  # absent or damaged, it is computed again
        return None


def _compute(backbone: Backbone, images: list[Picture], view: int) -> Tensor:
    device = next(backbone.network.parameters()).device
    batches = (images[start : start + _BATCH] for start in range(0, len(images), _BATCH))
    return torch.cat(
        [backbone.network(backbone.preparation.batch(some, view, device)).cpu() for some in batches]
    )
