"""The interceptor: it runs a model's own forward, with our loss in place of its cross entropy."""

import dataclasses
import inspect
import logging
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from .._base.checks import describe
from .._base.layout import widest_dtype
from .._functional import binary_rjm_loss_with_logits, linear_rjm_loss, rjm_loss
from .._losses import counting
from .._ops import options as table
from ._attributes import assigned
from ._head import head_of
from ._hooked import replace_in
from ._lazy import LazyLogits, deferred_head
from ._product import Shard
from ._targets import ADVICE, IGNORED, Labels, Targets, masked, next_tokens
from ._watch import INTERCEPTED, Watch

DEFAULTS = table.defaults("trainer")
# From this version on, Trainer is known to count only targets, and has loss_is_scaled_for_ga.
IS_RECENT = Version(transformers.__version__).release >= (5, 19)
_OF_LOGITS = frozenset([*table.defaults("logits"), "target"])
_OF_MULTI_LABEL = ("weight", "label_smoothing", "backend", "grad_samples")
_OF_BATCH = ("target", "sample_weight", "normalizer", "weight")  # these follow the logits
_PARAMETERS = tuple(inspect.signature(ForCausalLMLoss).parameters)
_CROSS_ENTROPY = F.cross_entropy  # Liger can put its own under that name
_UNSEEN = "computed no cross entropy, or torch.compile has hidden its nn.CrossEntropyLoss"


def given_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Check the loss options among a function's arguments, and return those that were given."""
    given = {name: arguments[name] for name in DEFAULTS if arguments[name] is not None}
    if getattr(given.get("logit_scale"), "requires_grad", False):
        raise TypeError(
            "logit_scale must not require a gradient: it is no parameter of the model, so no "
            "trainer would update or save it. Multiply the hidden states by it in the model"
        )
    table.check_values(given)
    if not isinstance(given.get("weight", torch.empty(0)), Tensor):
        raise TypeError(f"weight must be a tensor, got {describe(given['weight'])}")
    if not isinstance(arguments["keep_logits"], (bool, type(None))):
        raise TypeError(f"keep_logits must be True or False, got {arguments['keep_logits']!r}")
    return given  # not the checked values, so that a tensor can be scheduled


def language_model_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    if "q" in given or "ce_weight" in given:
        return DEFAULTS
    logging.getLogger("rjm_fast").warning(
        "rjm_fast trains this language model with q=0.1, since neither q nor ce_weight was given."
    )
    return {**DEFAULTS, "q": 0.1}


def check_multi_label(options: Mapping[str, Any]) -> None:
    for name, default in DEFAULTS.items():
        value = options[name]
        if name not in _OF_MULTI_LABEL and (isinstance(value, Tensor) or value != default):
            raise TypeError(f"a multi-label classifier trains BinaryRJMLoss, which has no {name}")


def check_count(count: Any, fault: str) -> None:
    """Raise for a count that may be Trainer's, which is a tensor and needs Accelerate."""
    state = sys.modules.get("accelerate.state") if isinstance(count, Tensor) else None
    if state is not None and state.is_initialized():
        raise RuntimeError(
            f"Trainer's num_items_in_batch is not this loss's denominator, because {fault}. Call "
            "rjm_fast.hf.patch_trainer(trainer) before training. In a loop of your own, pass the "
            "right count as a Python number"
        )


def _on(device: torch.device, options: dict[str, Any]) -> dict[str, Any]:
    tensors = [name for name in _OF_BATCH if isinstance(options[name], Tensor)]
    return {**options, **{name: options[name].to(device) for name in tensors}}


def _loss_of(logits: Any, options: dict[str, Any]) -> tuple[Tensor, Any]:
    """Return the loss and statistics of ``(..., C)`` logits, real or put off."""

    def with_stats(result: Any) -> tuple[Tensor, Any]:
        return (result, None) if isinstance(result, Tensor) else tuple(result)

    def fused(input: Tensor, shard: Shard, scale: float, cap: float | None) -> tuple[Tensor, Any]:
        given = {**_on(input.device, options), "logit_scale": scale, "softcap": cap, **shard.ranks}
        if shard.ranks and given["weight"] is not None:
            given["weight"] = given["weight"][shard.classes]
        return with_stats(linear_rjm_loss(input, shard.weight, linear_bias=shard.bias, **given))

    if options["target"].numel() != math.prod(logits.shape[:-1]):
        raise ValueError(
            "labels must have one entry for each position of the logits, "
            f"{tuple(logits.shape[:-1])}, got {options['target'].numel()}"
        )
    if isinstance(logits, LazyLogits):
        result = logits.fuse(fused, float(options["logit_scale"]), options["softcap"])
        if result is not None:
            return result[0].to(logits.device), result[1]
        logits = logits.tensor("")
    given = {name: x for name, x in _on(logits.device, options).items() if name in _OF_LOGITS}
    return with_stats(rjm_loss(logits.flatten(0, -2), **given))


def _multi_label_loss(logits: Tensor, options: dict[str, Any]) -> tuple[Tensor, None]:
    check_multi_label(options)
    options = _on(logits.device, options)
    target, smoothing = options["target"], options["label_smoothing"]
    weight = counted = counting.counted(target, IGNORED)
    if options["sample_weight"] is not None:
        weight = weight * options["sample_weight"]
    weight = weight.view(logits.shape) * (1.0 if options["weight"] is None else options["weight"])
    target = (target * counted * (1 - smoothing) + smoothing / 2).view(logits.shape)
    settings = {"reduction": "sum", "backend": options["backend"]}
    total = binary_rjm_loss_with_logits(logits, target, weight, **settings)
    return total / options["normalizer"].to(total), None


def _bypassed(cause: str) -> Exception:
    return RuntimeError(
        f"{cause}. If a trainer has replaced its forward, as TRL's do, call "
        f"rjm_fast.hf.patch_trainer(trainer) before training; otherwise {ADVICE}"
    )


def _is_foreign(model: Any, forward: Any) -> bool:
    """Whether other code than that of Transformers gets the logits. A wrapper does not."""
    innermost = getattr(forward, "__wrapped__", getattr(forward, "func", forward))
    while hasattr(innermost, "__wrapped__"):
        innermost = innermost.__wrapped__
    homes = (type(model).forward.__module__, innermost.__module__)
    return not all(home.startswith(("transformers.", "rjm_fast.")) for home in homes)


@dataclasses.dataclass(eq=False)
class Interceptor(TorchFunctionMode):
    """Serves one call of a model. The targets are whatever the model gives its cross entropy."""

    options: dict[str, Any]
    watch: Watch | None
    count: Any  # the denominator of the whole step, or None
    labels: Labels | None = None  # if the targets must be found among them
    # What a model adds to its cross entropy, such as a router's loss, counts once in a step. This
    # is the batch's share of that, which by default is its share of the targets.
    share: Any = None
    # TRL always predicts the next token, and drops what the model adds.
    of_trl: bool = False
    refusal: Callable[[str], Exception] = _bypassed

    def __post_init__(self) -> None:
        self.multi_label = self.labels is not None and self.labels.labels.is_floating_point()
        self.replaced: Any = None  # torch's function, during the call
        self.listening = self.shifted = False
        self.loss: Any = None  # without what the model adds
        self.stats: Any = None
        self.matched: Any = True

    def run(self, model: Any, forward: Any, keep_logits: bool, /, *args: Any, **named: Any) -> Any:
        """Return the output of the model's forward for these arguments."""
        self.replaced = F.binary_cross_entropy_with_logits if self.multi_label else _CROSS_ENTROPY
        # The property loss_function would log a warning for models that never use it.
        causal = LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss)
        ours = self.causal_loss if causal is ForCausalLMLoss else None
        intercepted = assigned((model, {"_loss_function": ours, INTERCEPTED: True}))
        # A mode slows every operation down, so it starts at the head where there is one.
        headless = head_of(model) is None
        head = deferred_head(model, keep_logits, _is_foreign(model, forward), self._listen)
        try:
            self._listen(headless)
            with intercepted, nullcontext() if headless else head:
                output = forward(*args, **named)
                if self.loss is None:
                    raise self.refusal(f"{type(model).__name__} {_UNSEEN}")
        finally:
            self._listen(False)
            self.replaced = None
        return self._finished(output)

    def _listen(self, wanted: bool = True) -> None:
        if self.replaced is not None and wanted != self.listening:
            self.__enter__() if wanted else self.__exit__(None, None, None)
            self.listening = wanted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replace if func is self.replaced else func)(*args, **(kwargs or {}))

    def _finished(self, output: Any) -> Any:
        def finish(value: Any, is_loss: bool) -> Any:
            value = replace_in(value, LazyLogits, LazyLogits.if_built)
            if not is_loss:
                return value
            # Under device_map, the model's own hook has moved its outputs to the inputs' device.
            if self.of_trl:
                return self.loss.to(value.device, copy=True)
            share = self.share.to(value.device) if isinstance(self.share, Tensor) else self.share
            return value if self.count is None else value * share

        if isinstance(output, dict):
            # An entry stays even if it becomes None, so that the others keep their positions.
            for name, value in list(output.items()):
                output[name] = finish(value, name == "loss")
            return output
        if type(output) is tuple:
            return (finish(output[0], True), *finish(output[1:], False))
        return finish(output, True)

    def causal_loss(self, *args: Any, **named: Any) -> Tensor:
        """Take the place of Transformers' ``loss_function``, which would copy the logits."""
        named = {**dict(zip(_PARAMETERS, args, strict=False)), **named}
        target, ignore_index = named.get("shift_labels"), named.get("ignore_index", IGNORED)
        if target is None:
            target, self.shifted = next_tokens(named["labels"].long(), ignore_index), True
        self._listen(False)
        loss = self._replace(named["logits"], target, ignore_index)
        self._listen()
        return loss

    def _replace(self, input: Any, target: Tensor, ignore_index: int = IGNORED, **rest: Any) -> Any:
        plain = rest.pop("reduction", "mean") == "mean" and not rest.pop("label_smoothing", 0)
        # Torch's cross entropy has its classes in the second dimension, and ours in the last.
        fits = target.is_floating_point() == self.multi_label
        fits = fits and (input.dim() == 2 or self.multi_label or not self.listening)
        if self.loss is not None:
            raise RuntimeError(
                "the model computes several cross entropies, as multi-token prediction does. Turn "
                f"the others off in its config, or {ADVICE}"
            )
        if not (plain and fits and all(x is None for x in rest.values())):
            raise RuntimeError(f"the model's loss is not one plain mean cross entropy; {ADVICE}")
        target = masked(masked(target, ignore_index), self.options["ignore_index"]).flatten()
        self.targets = Targets(target, None, self.count)
        if self.labels is not None:
            self.targets, self.matched = self.labels.align(target, self.count, self.of_trl)
        target, sample_weight, count = self.targets
        if isinstance(count, Tensor):  # a step without targets has a loss of 0
            count = torch.where(count == 0, 1, count).reshape(())
        elif count == 0:
            count = 1
        options = {**self.options, "ignore_index": IGNORED, "target": target, "normalizer": count}
        options["sample_weight"] = sample_weight
        self.loss, self.stats = (_multi_label_loss if self.multi_label else _loss_of)(
            input, options
        )
        if self.watch is not None:
            self.watch.add_loss(self.loss)
        if self.share is None and count is not None:
            moved, real = _on(self.loss.device, options), widest_dtype(self.loss.device)
            weight = None if self.multi_label else moved["weight"]
            own = counting.shares(moved["target"], weight, IGNORED, real).sum()
            self.share = (own / moved["normalizer"]).clamp(min=2.0**-40).to(self.loss)
        self.share = 1 if self.share is None else self.share
        return self.loss / self.share  # the model's whole loss gets multiplied by it


class CausalLoss:
    """A patched model's ``loss_function``, for code that goes round its forward."""

    def __init__(self, options: dict[str, Any], watch: Watch) -> None:
        self.options, self.watch = options, watch

    def interceptor(self, count: Any, **settings: Any) -> Interceptor:
        if self.options["weight"] is not None or self.options["ignore_index"] != IGNORED:
            check_count(count, "it knows nothing of weight or ignore_index")
        if not IS_RECENT:
            check_count(count, "before Transformers 5.19 it may count labels that are no targets")
        return Interceptor(self.options, self.watch, count, **settings)

    def __call__(self, *args: Any, **named: Any) -> Tensor:
        named = {**dict(zip(_PARAMETERS, args, strict=False)), **named}
        return self.interceptor(named.get("num_items_in_batch"), share=1).causal_loss(**named)
