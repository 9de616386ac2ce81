"""Notes to the user, and the cache of features."""

from __future__ import annotations

import contextlib
import hashlib
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from ..harness.cache import digest
from ..harness.results import write_whole

Features = TypeVar("Features", Tensor, list[Tensor])


def note(text: str) -> None:
    """Tell the user what was decided for them, above any progress bar."""
    tqdm.write(f"note: {text}", sys.stderr)


def digest_tensors(*tensors: Tensor) -> str:
    sha = hashlib.sha256()
    for tensor in tensors:
        sha.update(tensor.cpu().contiguous().numpy().data)
    return sha.hexdigest()[:24]


def kept_features(cache: Path, origin: object, compute: Callable[[], Features]) -> Features:
    """Compute once. The file is named after its origin: all that the features depend on."""
    path = cache / "features" / f"{digest(origin)}.pt"
    with contextlib.suppress(Exception):  # absent or damaged, it is computed again
        return torch.load(path, weights_only=True)["features"]
    features, content = compute(), io.BytesIO()
    torch.save({"origin": origin, "features": features}, content)
    write_whole(path, content.getvalue())
    return features
