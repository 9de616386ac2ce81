"""What every experiment needs of the file system."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from torch import Tensor


class InputError(Exception):
    """A fault in what the user passed, whose message says what to do."""


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rjm_fast"


def digest(description: object) -> str:
    """Name anything that JSON can hold by its content."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:24]


def digest_tensors(*tensors: Tensor) -> str:
    sha = hashlib.sha256()
    for tensor in tensors:
        sha.update(tensor.cpu().contiguous().numpy())
    return sha.hexdigest()[:24]


def write_whole(path: Path, content: bytes) -> None:
    """Write so that an interruption leaves no half of a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
