"""Reaches a linear layer's parameters when and where they are whole."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._base import compat

Compute = Callable[[Tensor, Tensor, "Tensor | None"], Any]  # of the input, weight and bias


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module's forward is ``F.linear`` of its ``weight`` and ``bias``, and no more."""
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def _gathers_own_parameters(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _has_own_hooks(module: nn.Module, kind: str) -> bool:
    """Whether there are hooks other than those with which torch shares a layer out."""
    homes = (getattr(hook, "__module__", "") or "" for hook in compat.module_hooks(module, (kind,)))
    return any(not home.startswith("torch.distributed") for home in homes)


def skipped_work(module: nn.Module) -> str | None:
    """Return what `with_parameters` would leave out of this module's call, if anything."""
    if not is_plain_linear(module):
        return f"{type(module).__module__}.{type(module).__name__}"
    if "forward" in module.__dict__:
        return "one whose forward was replaced"
    return "one with a forward hook" if _has_own_hooks(module, "forward") else None


def with_parameters(linear: Any, input: Tensor, compute: Compute) -> Any:
    """Return ``compute(input, weight, bias)``, in place of the layer's own forward."""
    if not (_gathers_own_parameters(linear) or _has_own_hooks(linear, "forward_pre")):
        return compute(input, linear.weight, linear.bias)
    # FSDP, pruning and weight norms make the weight in a hook before forward, and FSDP hangs its
    # backward work on what forward returns.
    linear.forward = lambda hidden: compute(hidden, linear.weight, linear.bias)
    try:
        return linear(input)
    finally:
        del linear.forward
