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
from ._supervised import inner_model

_SCORERS = ("DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer")
_LOG_PROBS, _DIVERGENCE = "_ChunkedLogProbFunction", "_chunked_divergence_loss"
_HEAD_OPTIONS = ("backend", "max_scratch_bytes", "skip_ignored")
_FUSED_OUTPUTS = {"log_probs", "entropy", "mean_logits", "is_top1"}
_MEAN_LOGITS_CHUNK = 1 << 23  # logits


def stock_class(trainer: Any) -> Any:
    """Return the class of TRL's that the trainer is one of, if it is served here, or None."""
    served = (*_SCORERS, "DistillationTrainer")
    bases = (base for base in type(trainer).__mro__ if base.__module__.startswith("trl.trainer."))
    return next(
        (x for x in bases if x.__name__ in served and "_rjm_fast_unpatched" not in vars(x)), None
    )


def install(trainer: Any, kind: type, stock: Any, given: dict[str, Any]) -> tuple[type, ...]:
    """Put our head in. Return the bases that the trainer's class then needs, if any."""
    accepted = _HEAD_OPTIONS if stock.__name__ in _SCORERS else ("q", *_HEAD_OPTIONS)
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
    if stock.__name__ in _SCORERS:
        forwards = [_forward_of(model, trainer.accelerator, given) for model in models]
        for model, attributes in zip(models, forwards, strict=True):
            vars(model).update(attributes)
        return ()

    def divergence(*arguments: Any, **named: Any) -> tuple[Tensor, Tensor, Tensor]:
        calls.append(None)
        return _divergence(given, *arguments, **named)

    def training_step(self: Any, *arguments: Any, **named: Any) -> Any:
        calls.clear()
        loss = super(guard, self).training_step(*arguments, **named)  # type: ignore[arg-type]
        if not calls:
            raise TypeError(
                f"{kind.__name__} has a loss of its own, and never takes {stock.__name__}'s"
            )
        return loss

    calls: list[None] = []
    _check_seam(stock._compute_loss, _DIVERGENCE, _divergence, lambda theirs: theirs)
    fused = {"_compute_loss": _with_globals(stock._compute_loss, **{_DIVERGENCE: divergence})}
    guard = type(stock.__name__, (), {"training_step": training_step})
    return guard, *([kind] if kind is not stock else []), type(stock.__name__, (stock,), fused)


def _check_seam(function: Any, name: str, ours: Any, callee: Any) -> Any:
    """Return what the function calls by this name, once ours is known to take its arguments."""
    if name in getattr(getattr(function, "__code__", None), "co_names", ()):
        theirs = function.__globals__.get("_rjm_fast_stock", function.__globals__)[name]
        wanted, taken = (list(inspect.signature(x).parameters) for x in (callee(theirs), ours))
        if wanted == taken[1 : len(wanted) + 1]:
            return theirs
    raise TypeError(
        f"patch_trainer cannot reach the head of TRL {sys.modules['trl'].__version__}: it expects "
        f"{getattr(function, '__qualname__', function)} to call {name} as in TRL 1.20 and 1.21. "
        "Use one of those, and let nothing else replace the model's forward"
    )


def _with_globals(function: Any, **names: Any) -> Any:
    scope = {"_rjm_fast_stock": function.__globals__, **function.__globals__, **names}
    scope.pop("__name__", None)  # torch.compile would look the names up in that module
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def _forward_of(model: Any, accelerator: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the model's attributes that make ``fused_lm_head=True`` take our head."""
    from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager

    def calls_head(method: Any) -> bool:
        return _LOG_PROBS in getattr(getattr(method, "__code__", None), "co_names", ())

    # Accelerate may have wrapped TRL's forward for mixed precision.
    is_wrapped = not calls_head(model.forward) and "_original_forward" in vars(model)
    method = model._original_forward if is_wrapped else model.forward
    function = getattr(method, "__func__", method)
    theirs = _check_seam(function, _LOG_PROBS, _log_probs, lambda x: MethodType(x.forward, x))
    drops_masked = options.get("skip_ignored") is not False
    forward = _with_globals(
        function,
        **{_LOG_PROBS: SimpleNamespace(apply=functools.partial(_log_probs, (theirs, options)))},
        _use_triton=lambda device: drops_masked or device.type == "cpu",  # it then drops them
    )
    if not is_wrapped:
        return {"forward": MethodType(forward, model)}
    autocast = get_mixed_precision_context_manager(True, accelerator.autocast_handler)
    wrapped = convert_outputs_to_fp32(autocast(forward))
    return {"forward": MethodType(wrapped, model), "_original_forward": MethodType(forward, model)}


def _operands(hidden: Tensor, weight: Any, bias: Any, classes: int | None) -> tuple[Any, Any]:
    """Return a head's weight and bias as TRL would use them."""

    def used(tensor: Any) -> Tensor:
        tensor = tensor.full_tensor() if compat.is_dtensor(tensor) else tensor
        tensor = tensor if classes is None else tensor[:classes]
        return tensor if torch.is_autocast_enabled(hidden.device.type) else tensor.to(hidden.dtype)

    return used(weight), None if bias is None else used(bias)


def _log_probs(
    context: tuple[Any, dict[str, Any]],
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
    (theirs, options), cap = context, final_logit_softcapping
    if support_ids is not None or score_ids is not None or not _FUSED_OUTPUTS.issuperset(outputs):
        head = hidden, weight, bias, targets, temperature, chunk_size, cap, logit_scale
        padding = () if vocab_size is None else (vocab_size,)
        return theirs.apply(*head, outputs, support_ids, score_ids, *padding)
    weight, bias = _operands(hidden, weight, bias, vocab_size)
    # TRL's temperature comes after the softcap, which is the same as dividing both by it.
    scale, cap = logit_scale / temperature, None if cap is None else cap / temperature
    log_probs, entropy, prediction = score_targets(
        hidden,
        weight,
        targets,
        "is_top1" in outputs,
        linear_bias=bias,
        logit_scale=scale,
        softcap=cap,
        **options | {"skip_ignored": False},  # no target that comes here is ignored
    )
    return (
        log_probs,
        entropy if "entropy" in outputs else None,
        None,
        _mean_logits(hidden, weight, bias, scale, cap) if "mean_logits" in outputs else None,
        prediction == targets if "is_top1" in outputs else None,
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
    options: dict[str, Any],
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
) -> tuple[Tensor, Tensor, Tensor]:
    student, teacher, mask = student_hidden_states, teacher_hidden_states, completion_mask != 0
    weight, bias = _operands(student, student_lm_head_weight, student_lm_head_bias, vocab_size)
    of_teacher = _operands(teacher, teacher_lm_head_weight, teacher_lm_head_bias, vocab_size)
    if "q" not in options:
        options = options | {"q" if beta in (0, 1) else "jsd_beta": beta}
    count = mask.sum()
    loss, entropy = distill(
        student,
        weight,
        teacher,
        of_teacher[0],
        with_entropy=True,
        linear_bias=bias,
        teacher_bias=of_teacher[1],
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
