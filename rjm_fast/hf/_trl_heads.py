"""Gives our heads to TRL's trainers for preferences, policies and distillation.

These keep their own loss, and reach their head through one global name in one function. Each
trainer gets a copy of that function in which the name means ours, and all else stays TRL's.
TRL reads the head's weight without calling the layer. Ours calls it, as the supervised trainers do.
"""

import contextlib
import functools
import inspect
import sys
from types import FunctionType, MethodType
from typing import Any

from ._attributes import assigned
from ._guard import Base, guarded_step, inner_model
from ._head import head_of
from ._patch import patch_of
from ._trl_losses import OF_HEADS, Divergence, LogProbs

SERVED = ("DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer", "DistillationTrainer")
_LOG_PROBS, _DIVERGENCE = "_ChunkedLogProbFunction", "_chunked_divergence_loss"
_OURS = "rjm_fast"  # marks the reference's log-probabilities that our head has computed


def install(trainer: Any, stock: Any, given: dict[str, Any]) -> tuple[type, type] | None:
    """Put our head in. Return the classes that must go in front of the trainer's and behind it."""
    distils = stock.__name__ == "DistillationTrainer"
    accepted = ["q"] * distils + ["backend", *OF_HEADS]
    if refused := [name for name in given if name not in accepted]:
        raise TypeError(
            f"{stock.__name__} keeps its own loss, so patch_trainer takes only "
            f"{', '.join(accepted)} for it, got {', '.join(refused)}"
        )
    held = (trainer.model, getattr(trainer, "ref_model", None))
    models = [inner_model(trainer, model) for model in held if model is not None]
    if any(patch_of(model) is not None for model in models):
        raise TypeError(
            f"{stock.__name__} keeps its own loss, and would go round the model's patch; call "
            "rjm_fast.hf.unpatch(model) first"
        )
    if distils:
        divergence = trainer._rjm_fast_divergence = Divergence(given)
        _seam(stock._compute_loss, _DIVERGENCE, divergence)
        trainer._rjm_fast_loss = _with_globals(stock._compute_loss, **{_DIVERGENCE: divergence})
        return CheckedDistillation, StockDistillation
    forwards = [_forward_of(model, trainer.accelerator, given) for model in models]
    for model, attributes in zip(models, forwards, strict=True):
        vars(model).update(attributes)
    if getattr(trainer, "precompute_ref_logps", False):
        _score_reference_again(trainer)
    return None


class StockDistillation(Base):  # type: ignore[misc]
    _rjm_fast_step: Any = None

    def _compute_loss(self, student: Any, *args: Any, **kwargs: Any) -> Any:
        teachers = [head_of(inner_model(self, each)) for each in self.teacher_models.values()]
        heads = {"student": head_of(student), "teachers": teachers}
        with assigned((self._rjm_fast_divergence, heads)):
            loss, *rest = self._rjm_fast_loss(self, student, *args, **kwargs)
        if self._rjm_fast_step is not None:
            self._rjm_fast_step.add(loss)
        return loss, *rest


class CheckedDistillation(Base):  # type: ignore[misc]
    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        refusal = TypeError(
            f"{type(self).__name__} has a loss of its own, in place of TRL's. Make it call "
            "super()._compute_loss, or train it without patch_trainer"
        )
        with guarded_step(self, model, refusal) as step, assigned((self, {"_rjm_fast_step": step})):
            return super().training_step(model, *args, **kwargs)


def _score_reference_again(trainer: Any) -> None:
    """TRL's head has scored it, and rounds otherwise: an unchanged policy would have a margin."""
    from trl.trainer.utils import hash_module

    args, fingerprint = trainer.args, trainer._precompute_model_hash
    if fingerprint.endswith(_OURS):
        return
    if trainer.ref_model is None:  # the policy was the reference, and may have changed since
        is_cast = trainer._precompute_engine is not None  # by DeepSpeed, which changes the hash
        if trainer.state.global_step or not (is_cast or hash_module(trainer.model) == fingerprint):
            return
    trainer._precompute_model_hash += _OURS  # TRL caches the scores under it

    def scored(dataset: Any, name: str, batch_size: int) -> Any:
        if isinstance(dataset, dict):
            return {key: scored(each, key, batch_size) for key, each in dataset.items()}
        stale = [x for x in dataset.column_names if x.startswith("ref_") and x.endswith("_logps")]
        batch_size = args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(dataset.remove_columns(stale), name, batch_size)

    trainer.train_dataset = scored(trainer.train_dataset, "train", args.per_device_train_batch_size)
    if trainer.eval_dataset is not None:
        trainer.eval_dataset = scored(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)


def _seam(function: Any, name: str, ours: Any) -> Any:
    """Return what the function calls by this name, if it is TRL's and ours takes its arguments."""
    if name in getattr(getattr(function, "__code__", None), "co_names", ()):
        theirs = function.__globals__[name]
        callees = (getattr(theirs, "forward", theirs), ours)
        wanted, taken = (
            [
                name
                for name in inspect.signature(x, follow_wrapped=False).parameters
                if name != "ctx"
            ]
            for x in callees
        )
        if theirs.__module__.startswith("trl.") and wanted == taken[: len(wanted)]:
            return theirs
    raise TypeError(
        f"patch_trainer cannot reach the head of TRL {sys.modules['trl'].__version__}: it expects "
        f"{getattr(function, '__qualname__', function)} to call {name} as in TRL 1.20 and 1.21. "
        "Use one of those, and let nothing replace or wrap either before patch_trainer"
    )


def _with_globals(function: Any, **names: Any) -> Any:
    scope = {**function.__globals__, **names}
    scope.pop("__name__", None)  # torch.compile would look the names up in that module
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def _with_our_head(function: Any, options: dict[str, Any]) -> Any:
    log_probs = LogProbs(options)
    log_probs.theirs = _seam(function, _LOG_PROBS, log_probs.apply)
    drops_masked = options.get("skip_ignored") is not False
    copy = _with_globals(
        function,
        **{_LOG_PROBS: log_probs},
        _use_triton=lambda device: drops_masked or device.type == "cpu",  # it then drops them
        # With these two, TRL leaves a sharded weight as it is.
        DTensor=(),
        maybe_gather_lm_head_ctx=lambda *_: contextlib.nullcontext(),
    )

    @functools.wraps(function)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        with assigned((log_probs, {"head": head_of(model)})):
            return copy(model, *args, **kwargs)

    return forward


def _forward_of(model: Any, accelerator: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the model's attributes that make ``fused_lm_head=True`` take our head."""
    from accelerate.utils import get_mixed_precision_context_manager, operations

    # Accelerate's wrapper for mixed precision is the only one that can be made again.
    mixed = isinstance(getattr(model.forward, "__wrapped__", None), operations.ConvertOutputsToFp32)
    method = model._original_forward if mixed else model.forward
    function = getattr(method, "__func__", method)
    if getattr(function, "__globals__", None) is globals():  # from an earlier patch_trainer
        function = function.__wrapped__
    forward = _with_our_head(function, options)
    if not mixed:
        return {"forward": MethodType(forward, model)}
    autocast = get_mixed_precision_context_manager(True, accelerator.autocast_handler)
    wrapped = operations.convert_outputs_to_fp32(autocast(forward))
    return {"forward": MethodType(wrapped, model), "_original_forward": MethodType(forward, model)}
