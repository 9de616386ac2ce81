"""Puts the RJM loss into a causal language model, and takes it out again."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .._base import compat
from .._losses import counting
from . import _loss
from ._attributes import assign
from ._targets import IGNORED, UNMATCHED, Labels, masked
from ._watch import INTERCEPTED, Watch

Model = TypeVar("Model", bound=nn.Module)

_KEY = "_rjm_fast_forward"  # `forward` itself may get wrapped by others
_REPLICATE = compat.REPLICATE_METHOD
_UNWRAPPED = "_original_forward"  # what Accelerate puts back when it removes its autocast

# The causal models that take their labels as they come, so that Trainer must count them all.
UNSHIFTED = re.compile(
    "(M?Bart|PLBart|(BigBird)?Pegasus|Blenderbot(Small)?|CpmAnt|Marian|Musicgen(Melody)?|Mvp|TrOCR"
    "|Whisper)ForCausalLM|XLNetLMHeadModel"
)


class Settings(NamedTuple):
    options: dict[str, Any]
    keep_logits: bool | None


class PatchedForward:
    """An attribute of the model, because PEFT calls ``forward`` directly, which skips hooks.

    It is an object, not a closure, so that copies and pickles of the model get their own. It refers
    to the model weakly, so that the weights are freed as soon as the user drops it.
    """

    def __init__(self, model: Any) -> None:
        self.reference = weakref.ref(model)
        self.displaced: dict[str, Any] = {}  # the attributes that the model had before
        self.settings: Settings | None = None  # None while it is not in effect
        self.watch: Any = None
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.labels_position = names.index("labels") if "labels" in names else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "model": self.model, "reference": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "displaced" not in state:  # from the first release
            earlier = {"forward": state.pop("earlier"), "_loss_function": state.pop("earlier_loss")}
            state |= {"displaced": {**earlier, _KEY: None, _REPLICATE: None}, "watch": None}
        model = state.pop("model")
        vars(self).update(state, reference=weakref.ref(model))

        def finish(models_state: dict[str, Any]) -> None:
            del vars(model)["__setstate__"]
            model.__setstate__(models_state)
            self.attach()

        if vars(model):
            self.attach()
        else:  # as usual, the model is restored after its attributes
            vars(model)["__setstate__"] = finish

    @property
    def model(self) -> Any:
        model = self.reference()
        if model is None:
            raise ReferenceError("the model was deleted: a patched forward does not keep it alive")
        return model

    @property
    def own_forward(self) -> Any:
        # No bound method: torch.compile would look it up again by its name, and find the patch.
        return self.displaced["forward"] or functools.partial(type(self.model).forward, self.model)

    def attach(self) -> None:
        """Add the rest of a patch to the model. An earlier release's pickle lacks some of it."""
        if self.settings is None:
            return
        # These two make Trainer pass the count of a whole step's targets.
        unshifted = any(UNSHIFTED.fullmatch(kind.__name__) for kind in type(self.model).__mro__)
        kind = "ForMaskedLM" if unshifted else "ForCausalLM"
        self.watch = self.watch or Watch(self.model)
        self.watch.model = self.watch.model or self.reference
        ours: dict[str, Any] = {"accepts_loss_kwargs": True, "loss_type": kind}
        ours["_loss_function"] = _loss.CausalLoss(self.settings.options, self.watch)
        ours[_REPLICATE] = functools.partial(_replica_of, self)
        self.displaced = assign(self.model, ours) | self.displaced

    @property
    def __signature__(self) -> inspect.Signature:
        # Trainer keeps the columns that it names, and generate chooses the model's inputs by it.
        own = inspect.signature(self.own_forward)
        if self.settings is None:
            return own
        added = inspect.Parameter("sample_weight", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = {added.name: added, **own.parameters}.values()
        return own.replace(parameters=sorted(parameters, key=lambda each: each.kind))

    @property
    def __func__(self) -> Unbound:
        # Accelerate wraps this and binds it again, so that a deep copy runs its own weights.
        return Unbound(self.__signature__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, settings, position = self.model, self.settings, self.labels_position
        if args and args[0] is model:
            args = args[1:]  # Accelerate may bind it as a method when it removes its wrapper
        forward = self.own_forward
        if settings is None or hasattr(model, INTERCEPTED):  # by patch_trainer
            return forward(*args, **kwargs)
        count, weights = kwargs.pop("num_items_in_batch", None), kwargs.pop("sample_weight", None)
        positional = position is not None and position < len(args)
        labels = args[position] if position is not None and positional else kwargs.get("labels")
        if labels is None:
            if count is not None:
                self.watch.proven = None  # a trainer has withheld them
            return forward(*args, **kwargs)

        options, keep = settings
        batch = {**kwargs, "labels": labels}
        weighted = None if weights is None else Labels(batch, options, weights)
        call = _loss.CausalLoss(options, self.watch).interceptor(count, labels=weighted)
        evaluating = not (model.training or torch.is_grad_enabled())
        output = call.run(model, forward, evaluating if keep is None else keep, *args, **kwargs)
        if not call.matched:
            raise RuntimeError(UNMATCHED)
        usual = call.shifted or model.loss_type != "ForCausalLM" or "shift_labels" in kwargs
        if count is not None and not usual:
            ways = (masked(labels[..., 1:], IGNORED), call.targets.target)
            if len({int(counting.counted(way, IGNORED).sum()) for way in ways}) > 1:
                _loss.check_count(count, "the model's targets are not the labels after the first")
        return output


class Unbound:
    """The patched forward as a function of the model, like the ``__func__`` of a method."""

    def __init__(self, bound: inspect.Signature) -> None:
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        self.__signature__ = bound.replace(parameters=[first, *bound.parameters.values()])

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return model.__dict__[_KEY](*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        # When Accelerate unwraps, it restores the forward that it replaced only if they are equal.
        return isinstance(other, (Unbound, PatchedForward))

    def __hash__(self) -> int:
        return 0


def patch_of(model: nn.Module) -> Any:
    """Return the patch that is in effect on an unwrapped model, or None."""
    forward = model.__dict__.get(_KEY)
    return None if forward is None or forward.settings is None else forward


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
    if isinstance(inner, PreTrainedModel) and not getattr(inner.config, "is_encoder_decoder", None):
        names = {kind.__name__ for kind in type(inner).__mro__}
        listed = not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        if listed or patch_of(inner) or LOSS_MAPPING.get(inner.loss_type) is ForCausalLMLoss:
            return inner
    raise TypeError(
        "model must be a causal language model, such as AutoModelForCausalLM loads, got a "
        f"{type(inner).__name__}; for other models use rjm_fast.hf.patch_trainer, or "
        "call rjm_loss on the logits"
    )


def _install(model: Any, settings: Settings, watch: Watch | None = None) -> None:
    # One that is no longer in effect has stayed if somebody had wrapped it.
    forward = model.__dict__.get(_KEY) or PatchedForward(model)
    if _KEY not in model.__dict__:
        names = (_KEY, "forward", *([_UNWRAPPED] if _UNWRAPPED in model.__dict__ else []))
        forward.displaced = assign(model, dict.fromkeys(names, forward))
    forward.settings, forward.watch = settings, forward.watch or watch
    forward.attach()


def _replica_of(forward: Any) -> Any:
    """Copy the model for nn.DataParallel, whose own copy would call the original's forward."""
    replica = getattr(type(forward.model), _REPLICATE)(forward.model)
    assign(replica, {**forward.displaced, "forward": None, _KEY: None})
    _install(replica, forward.settings, forward.watch)
    return replica


_replica = _replica_of  # the first release's pickles name it


def patch(
    model: Model,
    *,
    keep_logits: bool | None = None,
    q: float | Tensor | None = None,
    ce_weight: float | Tensor | None = None,
    label_smoothing: float | None = None,
    z_loss: float | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    logit_scale: float | None = None,
    softcap: float | None = None,
    backend: str | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    grad_samples: int | None = None,
) -> Model:
    """Make a causal language model return the RJM loss when it is given labels.

    The head and the loss are fused, so the logits are never built and ``output.logits`` is
    ``None``. The forward also takes a ``sample_weight``, aligned like ``labels``. Calls without
    labels are unchanged, and patching again replaces the options. If the first backward pass in
    training goes round this loss, it raises. With a trainer, use `patch_trainer`.

    The options are those of `linear_rjm_loss`, and ``None`` means its default.

    Args:
        model: A Transformers model, changed in place. It may be wrapped, before or afterwards, by
            PEFT, DDP, FSDP2 or ``torch.compile``.
        keep_logits: Whether a call with labels builds and returns the logits. By default it does
            so only in evaluation (``model.eval()`` under ``no_grad``), for ``compute_metrics``.
        q: The power of the target's probability. It is 0.1 if ``ce_weight`` is not given either.
        ce_weight: The weight of an added cross entropy.
        label_smoothing: The share of each target that is spread over all classes.
        z_loss: The weight of the squared log-sum-exp.
        weight: A weight for each class.
        ignore_index: A label that is ignored, as -100 always is.
        logit_scale: A factor on the logits, after the model's own scale and softcap.
        softcap: A soft limit on the logits, after ``logit_scale``.
        backend: The kernels to use.
        max_scratch_bytes: The size of a chunk of logits.
        skip_ignored: Whether ignored positions are left out of the head's products.
        grad_samples: Allows a random, unbiased estimate of the gradient; see `linear_rjm_loss`.

    Returns:
        ``model``.

    Raises:
        TypeError: It is not a causal language model, or an option has the wrong type.
        ValueError: An option is out of its range.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = patch(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)), q=0.1)
        >>> tokens = torch.tensor([[5, 6, 7]])
        >>> model(tokens, labels=tokens).loss.backward()
    """
    given = _loss.given_options(locals())
    inner = _language_model(model)
    _install(inner, Settings(_loss.language_model_defaults(given) | given, keep_logits))
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`. A model that is not patched stays as it is.

    Args:
        model: A causal language model, changed in place. It may be wrapped.

    Returns:
        ``model``.

    Raises:
        TypeError: It is not a causal language model.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = unpatch(patch(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)), q=0.1))
    """
    inner = _language_model(model)
    if (forward := patch_of(inner)) is None:
        return model
    for handle in forward.watch.handles:
        handle.remove()
    forward.settings = forward.watch = None
    # Whoever wrapped the forward still calls it.
    wrapped = inner.__dict__.get("forward") is not forward
    staying = ["forward", _KEY] if wrapped else []
    staying += [_UNWRAPPED] if inner.__dict__.get(_UNWRAPPED) is not forward else []
    assign(inner, {name: x for name, x in forward.displaced.items() if name not in staying})
    forward.displaced = {name: forward.displaced[name] for name in ("forward", _KEY)}
    return model
