"""Kernels that are made of a backend's own, and so run on every backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import split, top_k
from .interface import Backend, Launch

KERNELS: dict[str, Callable[[Backend, Any], None]] = {"split": split.run, "top_k": top_k.run}


def run(backend: Backend, launch: Launch) -> None:
    """Run any loss's launch."""
    if kernel := KERNELS.get(launch.kernel):
        kernel(backend, launch)
    else:
        backend.run(launch)
