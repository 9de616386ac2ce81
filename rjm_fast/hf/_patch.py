"""Puts the RJM loss into a causal language model, and takes it out again."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ._forward import PatchedForward, Settings
from ._loss import CausalLoss, complete_options

Model = TypeVar("Model", bound=nn.Module)

_KEY = "_rjm_fast_forward"  # `forward` itself may get wrapped by others
_REPLICATE = "_replicate_for_data_parallel"


def _is_causal(model: Any) -> bool:
    if getattr(model.config, "is_encoder_decoder", False):
        return False
    names = {kind.__name__ for kind in type(model).__mro__}
    if not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()):
        return True
    return LOSS_MAPPING.get(model.loss_type) is ForCausalLMLoss


def _outermost(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost(child)]


def _language_model(model: nn.Module) -> Any:
    """Find the model itself inside PEFT's, DDP's or torch.compile's wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Transformers model, got a {type(model).__name__}")
    inner, *others = _outermost(model) or [model]
    if any(other is not inner for other in others):
        raise TypeError(f"a {type(model).__name__} holds several models; pass one of them")
    if not isinstance(inner, PreTrainedModel) or not _is_causal(inner):
        raise TypeError(
            "model must be a causal language model, such as AutoModelForCausalLM loads, got a "
            f"{type(inner).__name__}; for other models give Trainer "
            "rjm_fast.hf.compute_loss_func, or call rjm_loss on the logits"
        )
    return inner


def _install(model: Any, settings: Settings) -> None:
    if _KEY not in model.__dict__:
        model.__dict__[_KEY] = model.forward = PatchedForward(model)
        model.__dict__[_REPLICATE] = functools.partial(_replica, model)
    model.__dict__[_KEY].settings = settings
    # Code that goes round the patched forward still gets RJM.
    cause = "" if settings.keep_logits else "the patched forward was bypassed"
    model.__dict__["_loss_function"] = CausalLoss(settings.options, cause)


def _replica(model: Any) -> Any:
    """Copy the model for nn.DataParallel, whose own copy would call the original's forward."""
    replica = getattr(type(model), _REPLICATE)(model)
    forward = replica.__dict__.pop(_KEY)
    del replica.forward
    _install(replica, forward.settings)
    return replica


def patch(model: Model, *, keep_logits: bool | None = None, **loss_options: Any) -> Model:
    """Make a causal language model return the RJM loss when it is given labels.

    The head and the loss are fused, so the logits are never built and ``output.logits`` is
    ``None``. If the head or what follows it cannot be fused, the loss comes from the model's own
    logits, with a warning. Calls without labels are unchanged. Patching again replaces the options.

    Args:
        model: A Transformers model, changed in place. It may be wrapped, before or afterwards, by
            PEFT, DDP, FSDP2 or ``torch.compile``.
        keep_logits: Whether a call with labels builds and returns the logits. By default it does
            so only in evaluation (``model.eval()`` under ``no_grad``), for ``compute_metrics``.
        **loss_options: ``q``, ``ce_weight``, ``label_smoothing``, ``z_loss``, ``weight``,
            ``ignore_index``, ``logit_scale``, ``softcap``, ``backend``, ``max_scratch_bytes`` and
            ``skip_ignored``, as in :func:`rjm_fast.linear_rjm_loss`. The model's own scaling and
            softcap apply by themselves, before these.

    Returns:
        ``model``.

    Raises:
        TypeError: It is not a causal language model, or an option is unknown.
    """
    if keep_logits is not None and not isinstance(keep_logits, bool):
        raise TypeError(f"keep_logits must be True, False or None, got {keep_logits!r}")
    options = complete_options(loss_options, with_head=True)
    _install(_language_model(model), Settings(options, keep_logits))
    return model


def unpatch(model: Model) -> Model:
    """Undo :func:`patch`, and return the model. A model that is not patched stays as it is."""
    attributes = _language_model(model).__dict__
    forward = attributes.pop(_KEY, None)
    if forward is None:
        return model
    forward.settings = None  # whoever wrapped it still calls it
    restored = {_REPLICATE: None, "_loss_function": forward.earlier_loss}
    if attributes.get("forward") is forward:
        restored["forward"] = forward.earlier
    for name, earlier in restored.items():
        if earlier is None:
            del attributes[name]
        else:
            attributes[name] = earlier
    return model
