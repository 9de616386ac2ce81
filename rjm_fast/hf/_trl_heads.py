"""Gives our heads to TRL's trainers for preferences, policies and distillation.

These keep their own loss, and reach their head through one global name in one function. Each
trainer gets a copy of that function in which the name means ours, and all else stays TRL's.
"""

import functools
import inspect
import sys
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._core import compat
from .._linear.distillation import distill
from .._linear.log_prob import score_targets
from ._patch import patch_of
from ._supervised import Base, inner_model

SERVED = ("DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer", "DistillationTrainer")
_LOG_PROBS, _DIVERGENCE = "_ChunkedLogProbFunction", "_chunked_divergence_loss"
_FUSED_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}
_MEAN_LOGITS_CHUNK = 1 << 23  # logits


def install(trainer: Any, stock: Any, given: dict[str, Any]) -> tuple[type, type] | None:
    """Put our head in. Return the classes that must go in front of the trainer's and behind it."""
    distils = stock.__name__ == "DistillationTrainer"
    accepted = ["q"] * distils + ["backend", "max_scratch_bytes", "skip_ignored"]
    if refused := [name for name in given if name not in accepted]:
        raise TypeError(
            f"{stock.__name__} keeps its own loss, so patch_trainer takes only "
            f"{', '.join(accepted)} for it, got {', '.join(refused)}"
        )
    if getattr(getattr(trainer.args, "deepspeed_plugin", None), "zero_stage", 0) == 3:
        raise TypeError("patch_trainer cannot gather a head that DeepSpeed's ZeRO-3 has sharded")
    held = (trainer.model, getattr(trainer, "ref_model", None))
    models = [inner_model(trainer, model) for model in held if model is not None]
    if any(patch_of(model) is not None for model in models):
        raise TypeError(
            f"{stock.__name__} keeps its own loss, and would go round the model's patch; call "
            "rjm_fast.hf.unpatch(model) first"
        )
    if distils:
        _seam(stock._compute_loss, _DIVERGENCE, _divergence)
        ours = {_DIVERGENCE: functools.partial(_divergence, options=given)}
        trainer._rjm_fast_loss = _with_globals(stock._compute_loss, **ours)
        return CheckedDistillation, StockDistillation
    forwards = [_forward_of(model, trainer.accelerator, given) for model in models]
    for model, attributes in zip(models, forwards, strict=True):
        vars(model).update(attributes)
    return None


class StockDistillation(Base):  # type: ignore[misc]
    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss, *rest = self._rjm_fast_loss(self, *args, **kwargs)
        if loss.requires_grad:
            loss.register_hook(lambda _: setattr(self, "_rjm_fast_trained", True))
        return loss, *rest


class CheckedDistillation(Base):  # type: ignore[misc]
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._rjm_fast_trained = False
        loss = super().training_step(*args, **kwargs)
        if not self._rjm_fast_trained:
            raise TypeError(f"{type(self).__name__} has a loss of its own, in place of TRL's")
        return loss


def _seam(function: Any, name: str, ours: Any) -> Any:
    """Return what the function calls by this name, if it is TRL's and ours takes its arguments."""
    if name in getattr(getattr(function, "__code__", None), "co_names", ()):
        theirs = function.__globals__.get("_rjm_fast_stock", function.__globals__)[name]
        callees = (getattr(theirs, "forward", theirs), ours)
        wanted, taken = (
            list(inspect.signature(x, follow_wrapped=False).parameters) for x in callees
        )
        if theirs.__module__.startswith("trl.") and wanted == taken[: len(wanted)]:
            return theirs
    raise TypeError(
        f"patch_trainer cannot reach the head of TRL {sys.modules['trl'].__version__}: it expects "
        f"{getattr(function, '__qualname__', function)} to call {name} as in TRL 1.20 and 1.21. "
        "Use one of those, and let nothing replace or wrap either before patch_trainer"
    )


def _with_globals(function: Any, **names: Any) -> Any:
    scope = {"_rjm_fast_stock": function.__globals__, **function.__globals__, **names}
    scope.pop("__name__", None)  # torch.compile would look the names up in that module
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def _forward_of(model: Any, accelerator: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the model's attributes that make ``fused_lm_head=True`` take our head."""
    from accelerate.utils import get_mixed_precision_context_manager, operations

    # Accelerate's wrapper for mixed precision is the only one that can be made again.
    mixed = isinstance(getattr(model.forward, "__wrapped__", None), operations.ConvertOutputsToFp32)
    method = model._original_forward if mixed else model.forward
    function = getattr(method, "__func__", method)
    ours = functools.partial(_log_probs, (_seam(function, _LOG_PROBS, _log_probs), options))
    drops_masked = options.get("skip_ignored") is not False
    forward = _with_globals(
        function,
        **{_LOG_PROBS: SimpleNamespace(apply=ours)},
        _use_triton=lambda device: drops_masked or device.type == "cpu",  # it then drops them
    )
    if not mixed:
        return {"forward": MethodType(forward, model)}
    autocast = get_mixed_precision_context_manager(True, accelerator.autocast_handler)
    wrapped = operations.convert_outputs_to_fp32(autocast(forward))
    return {"forward": MethodType(wrapped, model), "_original_forward": MethodType(forward, model)}


def _used(tensor: Any, hidden: Tensor, classes: int | None) -> Any:
    """Return a head's weight or bias as TRL would use it."""
    if tensor is None:
        return None
    tensor = tensor.full_tensor() if compat.is_dtensor(tensor) else tensor
    tensor = tensor if classes is None else tensor[:classes]
    return tensor if torch.is_autocast_enabled(hidden.device.type) else tensor.to(hidden.dtype)


def _log_probs(
    ctx: tuple[Any, dict[str, Any]],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    (theirs, options), cap = ctx, final_logit_softcapping
    if support_ids is not None or score_ids is not None or not _FUSED_OUTPUTS.issuperset(outputs):
        head = hidden, weight, bias, targets, temperature, chunk_size, cap, logit_scale
        padding = () if vocab_size is None else (vocab_size,)
        return theirs.apply(*head, outputs, support_ids, score_ids, *padding)
    weight, bias = _used(weight, hidden, vocab_size), _used(bias, hidden, vocab_size)
    # TRL's temperature comes after the softcap, which is the same as dividing both by it.
    scale, cap = logit_scale / temperature, None if cap is None else cap / temperature
    given: dict[str, Any] = {"linear_bias": bias, "logit_scale": scale, "softcap": cap}
    given |= options | {"skip_ignored": False}  # no target that comes here is ignored
    log_probs, entropy, best = score_targets(hidden, weight, targets, "is_top1" in outputs, **given)
    return (
        log_probs,
        entropy if "entropy" in outputs else None,
        None,
        _mean_logits(hidden, weight, bias, scale, cap) if "mean_logits" in outputs else None,
        best == targets if "is_top1" in outputs else None,
        None,
    )


@torch.no_grad()
def _mean_logits(hidden: Tensor, weight: Tensor, bias: Any, scale: float, cap: Any) -> Tensor:
    if cap is None:  # the mean of the products is the product with the mean
        mean = (hidden.float() * weight.mean(0).float()).sum(-1)
        return (mean if bias is None else mean + bias.float().mean()) * scale
    total = hidden.new_zeros(len(hidden), dtype=torch.float32)
    size = max(_MEAN_LOGITS_CHUNK // max(len(hidden), 1), 1)
    for start in range(0, len(weight), size):
        part = slice(start, start + size)
        logits = linear(hidden, weight[part], None if bias is None else bias[part]).float()
        total += logits.mul_(scale / cap).tanh_().sum(-1)
    return total * (cap / len(weight))


def _divergence(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    *,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    student, teacher, mask = student_hidden_states, teacher_hidden_states, completion_mask != 0
    if "q" not in options:
        options = options | {"q" if beta in (0, 1) else "jsd_beta": beta}
    count = mask.sum()
    loss, entropy = distill(
        student,
        _used(student_lm_head_weight, student, vocab_size),
        teacher,
        _used(teacher_lm_head_weight, teacher, vocab_size),
        with_entropy=True,
        linear_bias=_used(student_lm_head_bias, student, vocab_size),
        teacher_bias=_used(teacher_lm_head_bias, teacher, vocab_size),
        logit_scale=student_logit_scale,
        teacher_logit_scale=teacher_logit_scale,
        softcap=student_final_logit_softcapping,
        teacher_softcap=teacher_final_logit_softcapping,
        temperature=temperature,
        mask=mask,
        normalizer=count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch,
        **options,
    )
    return loss, entropy.sum(), count
