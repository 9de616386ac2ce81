"""What the RJM family's functions share, on logits and on hidden states."""

from __future__ import annotations

from typing import Any, TypedDict

from torch import Tensor

from .._base import compat
from .._ops.autograd import Fused
from .._ops.form import Call
from .._vocab_parallel.shard import Shard
from . import calls, learned_scale
from .stats import with_stats


class SharedKeywords(TypedDict, total=False):
    """For type checkers: the keywords that every loss of the family takes."""

    logit_scale: float | Tensor
    softcap: float | None
    z_loss: float
    sample_weight: Tensor | None
    normalizer: float | Tensor | None
    backend: str
    process_group: Any
    class_range: tuple[int, int] | None


class MixtureKeywords(TypedDict, total=False):
    """Those that choose a member of the family."""

    q: float | Tensor
    ce_weight: float | Tensor


class TorchKeywords(TypedDict, total=False):
    """Those that the losses on logits take by position."""

    weight: Tensor | None
    reduction: str
    label_smoothing: float


def compute(
    fused: Fused, call: Call, tensors: dict[str, Tensor], process_group: Any, class_range: Any
) -> Any:
    """Return the loss, or the loss with its statistics."""
    if compat.is_dtensor(tensors["input"]) or compat.is_dtensor(tensors.get("linear_weight")):
        if process_group is not None or class_range is not None:
            raise ValueError(
                "a DTensor knows its own ranks: leave out process_group and class_range"
            )
        return compat.untraced(_of_dtensors, fused, call, tensors)
    result = calls.run(fused, call, tensors, process_group, class_range)
    return with_stats(result, call, tensors) if call.extras.stats else result.loss


def _of_dtensors(fused: Fused, call: Call, tensors: dict[str, Tensor]) -> Any:
    from . import dtensor  # slow to import, and whoever has a DTensor has paid for it

    learned_scale.differentiate(call.options, tensors, None)

    def local_loss(local: dict[str, Tensor], options: dict[str, Any], shard: Shard | None) -> Any:
        own = Call(options, call.backend, call.extras, shard)
        return with_stats(fused(own, local), own, local)

    if "linear_weight" not in tensors:
        return dtensor.loss_of_logits(local_loss, tensors, call.options)
    calls.check_layer(tensors)
    return dtensor.loss_of_head(local_loss, tensors, call.options)
