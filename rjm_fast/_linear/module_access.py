"""Reaches a linear layer's parameters when and where they are whole."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

Compute = Callable[[Tensor, Tensor, "Tensor | None"], Any]  # of the input, weight and bias


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module's forward is ``F.linear`` of its ``weight`` and ``bias``, and no more."""
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def _gathers_own_parameters(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def with_parameters(linear: Any, input: Tensor, compute: Compute) -> Any:
    """Return ``compute(input, weight, bias)``, in place of the layer's own forward."""
    if not _gathers_own_parameters(linear):
        return compute(input, linear.weight, linear.bias)
    # FSDP gathers in a hook before forward, and hangs its backward work on what forward returns.
    linear.forward = lambda hidden: compute(hidden, linear.weight, linear.bias)
    try:
        return linear(input)
    finally:
        del linear.forward
