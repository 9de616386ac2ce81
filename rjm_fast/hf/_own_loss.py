"""Serves models that call cross entropy themselves, and not through their ``loss_function``."""

from __future__ import annotations

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._loss import loss_of_logits, warn_unfused

_SIGNATURE = inspect.signature(F.cross_entropy)


def uses_loss_function(model: nn.Module) -> bool:
    """Guess from the code of the model's classes. Each call checks that RJM was computed."""
    for kind in type(model).__mro__:
        if kind.__module__ == "transformers.modeling_utils":
            continue  # it defines the property
        for member in vars(kind).values():
            if inspect.isfunction(member):
                code = getattr(inspect.unwrap(member), "__code__", None)
                if code is not None and "loss_function" in code.co_names:
                    return True
    return False


class CrossEntropyAsRJM(TorchFunctionMode):
    """Computes RJM wherever the model asks for a mean cross entropy over its vocabulary."""

    def __init__(self, options: dict[str, Any], warn: bool) -> None:
        super().__init__()
        self.options, self.warn, self.used = options, warn, False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not F.cross_entropy:
            return func(*args, **(kwargs or {}))
        call = _SIGNATURE.bind(*args, **(kwargs or {}))
        call.apply_defaults()
        return self._loss(**call.arguments)

    def _loss(self, input: Tensor, target: Tensor, ignore_index: int, **rest: Any) -> Tensor:
        plain = rest["weight"] is None and rest["reduction"] == "mean"
        if self.used or input.dim() != 2 or not plain or rest["label_smoothing"]:
            raise RuntimeError(
                "the model's loss is more than one plain mean cross entropy, so rjm_fast cannot "
                "replace it; call the model without labels, and rjm_loss on its logits"
            )
        self.used = True
        if self.warn:
            warn_unfused("the model computes its loss itself")
        own = {} if ignore_index == -100 else {"ignore_index": ignore_index}
        return loss_of_logits(input, target, {**self.options, **own})
