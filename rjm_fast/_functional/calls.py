"""Each loss in each of its forms, and what all the public functions do on the way to one."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._base import checks, compat
from .._base.layout import Layout
from .._linear import offsets
from .._linear.form import OnHiddenStates
from .._linear.layer import STUDENT, check_shapes
from .._losses.binary import Binary
from .._losses.distillation import Distillation
from .._losses.log_prob import LogProb
from .._losses.log_probs import LogProbs
from .._losses.loss import Result
from .._losses.rjm import Rjm
from .._losses.top_k import TopK
from .._losses.top_k_distillation import TopKDistillation
from .._ops.autograd import Fused
from .._ops.form import Call
from .._ops.on_logits import OnLogits
from .._vocab_parallel.shard import Shard, locate
from . import learned_scale

# Exported programs store the operators' names, so those that have been released stay.
RJM = Fused(OnLogits(Rjm, ("loss_v2", "gradient_v2")))
LOG_PROB = Fused(OnLogits(LogProb, ("log_prob_and_entropy", "log_prob_and_entropy_gradient")))
BINARY = Fused(OnLogits(Binary))
DISTILLATION = Fused(OnLogits(Distillation))
LOG_PROBS = Fused(OnLogits(LogProbs))
TOP_K_DISTILLATION = Fused(OnLogits(TopKDistillation))
LINEAR_RJM = Fused(OnHiddenStates(Rjm))
LINEAR_LOG_PROB = Fused(OnHiddenStates(LogProb))
LINEAR_DISTILLATION = Fused(OnHiddenStates(Distillation))
LINEAR_LOG_PROBS = Fused(OnHiddenStates(LogProbs))
LINEAR_TOP_K = Fused(OnHiddenStates(TopK))
LINEAR_TOP_K_DISTILLATION = Fused(OnHiddenStates(TopKDistillation))


def layer_tensors(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, logit_offsets: Any = None
) -> dict[str, Tensor]:
    """Name the tensors that make a head's logits."""
    tensors = {"input": input, "linear_weight": linear_weight}
    tensors |= checks.given(linear_bias=linear_bias)
    if logit_offsets is None:
        return tensors
    if not (isinstance(logit_offsets, tuple | list) and len(logit_offsets) == 2):
        raise TypeError(
            f"logit_offsets must be a pair (ids, values), got {checks.describe(logit_offsets)}"
        )
    tensors[offsets.IDS], tensors[offsets.VALUES] = logit_offsets
    return tensors


def run(
    fused: Fused,
    call: Call,
    tensors: dict[str, Tensor],
    process_group: Any = None,
    class_range: Any = None,
) -> Result:
    """Compute a loss, whose classes may be sharded among ranks."""
    tensors["input"] = compat.wait_for_collective(tensors["input"])
    learned_scale.differentiate(call.options, tensors, process_group)
    if process_group is None and class_range is None:
        return fused(call, tensors)
    return compat.untraced(_run_on_shard, fused, call, tensors, process_group, class_range)


def _run_on_shard(
    fused: Fused, call: Call, tensors: dict[str, Tensor], process_group: Any, class_range: Any
) -> Result:
    call.shard = own_shard(fused, tensors, process_group, class_range)
    return fused(call, tensors)


def own_shard(fused: Fused, tensors: checks.Tensors, process_group: Any, class_range: Any) -> Shard:
    input = tensors["input"]
    if "linear_weight" in tensors:
        check_layer(tensors)
        classes = len(tensors["linear_weight"])
    else:
        checks.check_tensor("input", input)
        classes = input.shape[Layout.find_classes(input, fused.form.loss.class_dim or -1)]
    return locate(process_group, class_range, classes, input.device)


def check_layer(tensors: checks.Tensors) -> None:
    """Check a head's layer early, for code that reads its sizes before the head does."""
    for name in STUDENT:
        if name in tensors:
            checks.check_tensor(name, tensors[name])
    check_shapes(tensors, STUDENT)
