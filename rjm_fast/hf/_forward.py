"""The forward of a patched model: its own, run with a stand-in for the head."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import _head
from ._lazy import LazyLogits, replace_lazy
from ._loss import CausalLoss, warn_unfused
from ._own_loss import CrossEntropyAsRJM, uses_loss_function


class Settings(NamedTuple):
    options: dict[str, Any]
    keep_logits: bool | None


class PatchedForward:
    """An attribute of the model, because PEFT calls ``forward`` directly, which skips hooks.

    It is an object, not a closure, so that copies and pickles of the model get their own.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.earlier: Callable[..., Any] | None = model.__dict__.get("forward")
        self.earlier_loss: Callable[..., Any] | None = model.__dict__.get("_loss_function")
        self.settings: Settings | None = None  # None once unpatched
        self.own_loss = not uses_loss_function(model)
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [name for name, p in self.__signature__.parameters.items() if p.kind in kinds]
        self.labels_position = names.index("labels") if "labels" in names else None

    @property
    def __signature__(self) -> inspect.Signature:
        # Trainer and generate choose the model's inputs by it.
        return inspect.signature(self.earlier or type(self.model).forward.__get__(self.model))

    def _original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.earlier is not None:
            return self.earlier(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and args[0] is self.model:
            args = args[1:]  # Accelerate binds it as a method when it removes its autocast wrapper
        settings, position = self.settings, self.labels_position
        positional = position is not None and position < len(args)
        labels = args[position] if position is not None and positional else kwargs.get("labels")
        if settings is None:
            return self._original(args, kwargs)
        if labels is None:
            if "num_items_in_batch" in kwargs and self.model.training:
                _warn_labels_withheld()
            return self._original(args, kwargs)

        keep = settings.keep_logits
        if keep is None:
            keep = not (self.model.training or torch.is_grad_enabled())
        loss: CausalLoss | CrossEntropyAsRJM
        if self.own_loss:
            with (loss := CrossEntropyAsRJM(settings.options, not keep)):
                output = self._original(args, kwargs)
        else:
            loss = CausalLoss(settings.options, "")
            output = self._with_loss(loss, keep, args, kwargs)
        if not loss.used:
            raise RuntimeError(
                f"{type(self.model).__name__} got labels but computed no loss that rjm_fast can "
                "replace; call it without labels, and rjm_loss on its logits"
            )
        return output

    def _with_loss(
        self, loss: CausalLoss, keep: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # The head is looked up at each call: resizing, adapters and FSDP may all come later.
        model, head = self.model, self.model.get_output_embeddings()
        loss.cause = "" if keep else _head.obstacle(head)
        places = [] if keep or loss.cause else _head.owners(model, head)
        deferred, standing = _head.DeferredHead(head), model.__dict__["_loss_function"]
        model.__dict__["_loss_function"] = loss
        for owner, name in places:
            # This hides the head from attribute access alone: the module tree stays as it is.
            owner.__dict__[name] = deferred
        try:
            output = self._original(args, kwargs)
        finally:
            deferred.expired = True
            model.__dict__["_loss_function"] = standing
            for owner, name in places:
                del owner.__dict__[name]
        if keep or loss.cause:
            return output
        for call in deferred.calls:
            if call.values:
                warn_unfused(call.cause)
        if not deferred.calls:
            warn_unfused("the model does not call its head in the usual way")
        return _without_stand_ins(output)


def _warn_labels_withheld() -> None:
    warnings.warn(
        "Trainer did not pass the labels to the patched model, so the patch has no effect. It "
        "computes the loss itself when it has label_smoothing_factor (pass label_smoothing to "
        "patch instead) or a compute_loss_func.",
        stacklevel=1,
    )


def _if_built(logits: LazyLogits) -> torch.Tensor | None:
    return logits.call.values[logits.index] if logits.call.values else None


def _without_stand_ins(output: Any) -> Any:
    if not isinstance(output, dict):
        return replace_lazy(output, _if_built)
    # An entry stays even if it becomes None, so that the others keep their positions.
    for name, value in list(output.items()):
        output[name] = replace_lazy(value, _if_built)
    return output
