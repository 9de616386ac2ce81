"""Reuses the memory of large CPU tensors, since fresh pages cost more than the kernels do.

The pool itself is ``csrc/cpu/memory.h``. A tensor's memory goes back to it when torch destroys the
storage, so never while any view, array or graph refers to it.
"""

from __future__ import annotations

import sys
from types import ModuleType

import torch
from torch import Tensor

# Smaller blocks stay in malloc's heap, and may hold no whole huge page.
REUSED_FROM_BYTES = 4 << 20


def allocate(layout: Tensor, kernels: ModuleType) -> Tensor:
    """Return an unwritten tensor with the shape, strides and dtype of a dense meta tensor."""
    try:
        buffer = kernels.PooledBuffer(layout.nbytes)
    except MemoryError:  # torch finds the memory in its own heap, or raises its usual error
        return torch.empty_like(layout, device="cpu")
    # In place, since autograd would copy a view where it can otherwise add to it or keep it.
    return torch.frombuffer(buffer, dtype=layout.dtype).as_strided_(layout.shape, layout.stride())


def release() -> None:
    """Free the memory that is kept for reuse. Whoever measures memory calls this first."""
    if kernels := sys.modules.get("rjm_fast._cpu_kernels"):
        kernels.release_spares()
