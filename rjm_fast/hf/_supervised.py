"""The methods that ``patch_trainer`` gives a trainer whose loss is a plain cross entropy."""

import contextlib
import copy
import inspect
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.options import COUNTED_STATS
from . import _ranks, _sample_weight
from ._attributes import assigned
from ._guard import Base, Step, guarded_step, inner_model, own_loss
from ._head import head_of
from ._logs import sums_of, take_means
from ._loss import (
    DEFAULTS,
    IS_RECENT,
    CausalLoss,
    Interceptor,
    check_multi_label,
    language_model_defaults,
)
from ._patch import patch_of
from ._sample_weight import LENGTHS, PACKED, UNNAMED, WeightedCollator
from ._targets import UNMATCHED, Labels, labels_of


def install(
    trainer: Any, stock: Any, given: Any, keep_logits: bool, column: str | None
) -> tuple[type, type]:
    """Put our loss in. Return the classes that must go in front of the trainer's and behind it."""
    code = getattr(stock.compute_loss, "__code__", None)
    if code is None or code.co_filename != inspect.getfile(stock):
        raise own_loss(f"another library has replaced {stock.__name__}.compute_loss")
    model = inner_model(trainer, trainer.model)
    chooses_q = head_of(model) is not None and patch_of(model) is None
    defaults = language_model_defaults(given) if chooses_q else DEFAULTS
    state = State(defaults, given, keep_logits, column, of_trl=stock.__name__ == "SFTTrainer")
    state.options(trainer, model)
    _sample_weight.check_datasets(trainer, column)
    trainer._rjm_fast, trainer.label_smoother = state, None
    _adjust_arguments(trainer)
    return PatchedTrainer, StockLoss


class State:
    def __init__(
        self, defaults: Any, given: Any, keep_logits: bool, column: Any, of_trl: bool
    ) -> None:
        self.defaults, self.given, self.column = defaults, given, column
        self.keep_logits, self.of_trl = keep_logits, of_trl
        self.shifts_weights = False  # whether our collator does, for sequence parallelism
        # Sums that stay on the device until they are logged.
        self.training: Counter[str] = Counter()
        self.evaluation: Counter[str] = Counter()
        self.added_metrics: set[str] = set()
        # Of this optimiser step: its labels, the trainer's count of them, and ours.
        self.labels: list[Any] = []
        self.items: Any = None
        self.counts: Any = None
        # Of this training_step or prediction_step.
        self.calls: list[tuple[Interceptor, dict[str, Any]]] | None = None  # with their sums
        self.step: Step | None = None
        self.divided: bool | None = None  # whether the stock training_step will divide the loss
        self.wants_logits: bool | None = None  # None while training

    def is_of_step(self, batch: Any) -> bool:
        """Whether the stock training_step is running, on a batch that has been counted."""
        labels = labels_of(batch)
        if self.divided is None or self.counts is None or not isinstance(labels, Tensor):
            return False
        same = any(labels is x for x in self.labels)  # which spares a wait for the device
        return same or any(torch.equal(labels, x.to(labels)) for x in self.labels)

    def counts_for(self, trainer: Any, batch: Any, items: Any) -> Any:
        """Return the denominator of the batch's step, or None if the batch stands alone."""
        if items is None:  # a subclass may leave it out, and Trainer has none for some models
            return self.counts if self.is_of_step(batch) else None
        if items is self.items:
            return self.counts
        ranks = trainer.accelerator.num_processes // trainer.get_tp_size()
        return items / (ranks if trainer.args.average_tokens_across_devices else 1)

    def for_model(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        ours = (self.column, LENGTHS, "skip_logits")  # the last is meant for Liger's loss
        return {name: x for name, x in batch.items() if name not in ours}

    def options(self, trainer: Any, model: Any) -> dict[str, Any]:
        """Check what may change between the patch and any step, and return the loss options."""
        args, config = trainer.args, getattr(model, "config", None)
        if "compute_loss" in vars(trainer) or trainer.compute_loss_func is not None:
            raise own_loss("the trainer has been given a compute_loss or a compute_loss_func")
        if not isinstance(vars(model).get("_loss_function"), (CausalLoss, type(None))):
            raise own_loss("the model has been given a loss_function")
        if self.of_trl and args.loss_type != "nll":
            dft = "; remove it and pass q=1, which gives half of its gradient"
            raise own_loss(f"it has loss_type={args.loss_type!r}{dft * (args.loss_type == 'dft')}")
        if trainer.label_names and "labels" not in trainer.label_names:
            raise own_loss(f"the model's loss comes from {' and '.join(trainer.label_names)}")
        if getattr(config, "problem_type", None) == "regression":
            raise own_loss("the model is set up for regression")
        _ranks.check_parallelism(trainer)
        patch = patch_of(model)
        options = self.defaults | (patch.settings.options if patch else {}) | self.given
        ours, theirs = options["label_smoothing"], args.label_smoothing_factor
        if ours and theirs and ours != theirs:
            raise ValueError(
                f"label_smoothing={ours} and the trainer's label_smoothing_factor={theirs} differ; "
                "give only one"
            )
        options["label_smoothing"] = ours or theirs
        if getattr(config, "problem_type", None) == "multi_label_classification":
            check_multi_label(options)
        return options


def _check_matched(call: Interceptor) -> None:
    if not call.matched:
        raise RuntimeError(UNMATCHED)


class StockLoss(Base):  # type: ignore[misc]
    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        self._rjm_fast.divided = _divides(self, num_items_in_batch)
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        state, inner, items = self._rjm_fast, inner_model(self, model), num_items_in_batch
        training = state.wants_logits is None
        _sample_weight.check_reaches_loss(state.column, inputs, required=training)
        counts = state.counts_for(self, inputs, items) if training else None
        steps = 1 if counts is None else getattr(self, "current_gradient_accumulation_steps", 1)
        # DeepSpeed adds up the gradients of the ranks that share a sequence.
        parts = _ranks.sequence_ranks(self) if training else 1
        share = 1 / (steps * parts)
        if parts > 1 and state.column is not None and not state.shifts_weights:
            raise ValueError(
                "under sequence parallelism the weights must be shifted as the labels are, which "
                "only the trainer's own data loader does. Give it a data_collator instead"
            )

        options = state.options(self, inner) | {"return_stats": COUNTED_STATS}
        patch, of_trl = patch_of(inner), state.of_trl
        labels = Labels(inputs, options, inputs.get(state.column))
        call = Interceptor(options, patch and patch.watch, counts, labels, share, of_trl, own_loss)
        arguments = state.for_model(inputs) | {"labels": labels_of(inputs)}
        routes = of_trl and self.aux_loss_enabled
        if of_trl:
            arguments |= {"use_cache": False, **({"output_router_logits": True} if routes else {})}
        # The stock prediction_step always asks for the outputs, but a subclass may read them.
        unread = state.wants_logits is False and type(self).compute_loss is StockLoss.compute_loss
        keep = state.keep_logits or (patch and patch.settings.keep_logits)
        keep = keep or (return_outputs and not unread)
        # PEFT's wrapper of a classifier may compute the loss itself.
        owner = inner
        if head_of(inner) is None:
            owner = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        # This is inside DDP's and FSDP's wrappers, which look for gradients from the output.
        with assigned((owner, {"forward": partial(call.run, inner, owner.forward, keep)})):
            outputs = model(**arguments)
        if call.loss is None:
            raise own_loss(f"{type(model).__name__} did not call its model")

        loss = outputs["loss"] if isinstance(outputs, dict) else outputs[0]
        sums = sums_of(call.stats, call.targets.target)
        if routes:
            if not hasattr(outputs, "aux_loss"):
                raise own_loss("the model returns no aux_loss; set router_aux_loss_coef=0")
            router = outputs.aux_loss.to(loss) if isinstance(outputs.aux_loss, Tensor) else 0
            loss = loss + self.router_aux_loss_coef * share * router
            sums |= {"aux_loss": torch.as_tensor(router).detach(), "batches": 1}
        if of_trl and training:
            mask = inputs.get("attention_mask")
            sums["tokens"] = labels.labels.numel() if mask is None else mask.sum()
        # The trainer's own scaling stays, so that what a subclass adds keeps its weight.
        if _divides(self, items) if state.divided is None else state.divided:
            loss = loss * steps
        if parts > 1:  # Trainer logs the ranks' mean, which should be their sum
            loss = loss + (parts - 1) * loss.detach()
        if state.calls is not None:
            state.calls.append((call, sums))
        if state.step is not None:
            state.step.add(loss)
            state.step.checks.append(partial(_check_matched, call))
        if isinstance(outputs, dict):
            outputs["loss"] = loss
        return (loss, outputs) if return_outputs else loss


class PatchedTrainer(Base):  # type: ignore[misc]
    def _prepare_dataset(self, data: Any, coder: Any, args: Any, packing: bool, *rest: Any) -> Any:
        if packing:
            column, columns = self._rjm_fast.column, next(iter(data), ())
            _sample_weight.check_named(column, columns)
            if column in columns:
                raise ValueError(PACKED.format(column))
        return super()._prepare_dataset(data, coder, args, packing, *rest)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        column, training = self._rjm_fast.column, kwargs.get("is_training", False)
        shifts = training and _ranks.sequence_ranks(self) > 1
        self._rjm_fast.shifts_weights |= shifts
        collator = WeightedCollator(
            self.data_collator,
            self.args,
            column,
            with_lengths=self.accelerator.num_processes > 1 and not training,
            shifts=shifts,
        )
        self._set_signature_columns_if_needed()
        kept = [*self._signature_columns, UNNAMED, *([column] if column else [])]
        with assigned((self, {"data_collator": collator, "_signature_columns": kept})):
            return super()._get_dataloader(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        state = self._rjm_fast
        batches, state.items = super().get_batch_samples(*args, **kwargs)
        state.labels, state.counts = [labels_of(batch) for batch in batches], None
        if batches and all(isinstance(labels, Tensor) for labels in state.labels):
            options = state.options(self, inner_model(self, self.model))
            counts = sum(Labels(x, options, None).count().to(self.args.device) for x in batches)
            state.counts = _ranks.count_of_rank(self, counts)
        return batches, state.items

    @contextlib.contextmanager
    def _recording(self, wants_logits: bool | None, step: Step | None) -> Iterator[list[Any]]:
        state, calls = self._rjm_fast, list[Any]()
        state.calls, state.wants_logits, state.step = calls, wants_logits, step
        try:
            yield calls
        finally:
            state.calls = state.wants_logits = state.divided = state.step = None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        columns = getattr(self.train_dataset, "column_names", None) or ()
        _sample_weight.check_named(self._rjm_fast.column, columns)  # for a loader of the user's
        _ranks.check_ranks_share_gradients(self, model)
        refusal = own_loss(f"{type(self).__name__} trains on one that no super().compute_loss gave")
        with guarded_step(self, model, refusal) as step, self._recording(None, step) as calls:
            loss = super().training_step(model, inputs, num_items_in_batch)
        for _, sums in calls:
            self._rjm_fast.training.update(sums)
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        def stock(batch: Any, loss_only: bool = prediction_loss_only) -> Any:
            step = super(PatchedTrainer, self).prediction_step
            return step(model, batch, loss_only, *args, **kwargs)

        inputs = _ranks.without_repeats(self, self._prepare_inputs(inputs))
        if self.label_names and inputs.get("labels") is None:
            return stock(self._rjm_fast.for_model(inputs))
        # While it generates, Seq2SeqTrainer takes the model's own loss, and not compute_loss's.
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        with self._recording(not (prediction_loss_only or generates), None) as calls:
            loss, *rest = stock(inputs, prediction_loss_only or generates)
        if generates:
            rest = stock(self._rjm_fast.for_model(inputs))[1:]
        if loss is not None and not calls:
            raise own_loss(f"{type(self).__name__} evaluates one that no super().compute_loss gave")
        for call, sums in calls if loss is not None else ():
            _check_matched(call)
            size = call.targets.denominator
            total = torch.where(size > 0, loss.to(size) * size, 0)
            self._rjm_fast.evaluation.update(sums, loss=total.detach(), denominator=size.detach())
        return loss, *rest

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        state = self._rjm_fast
        state.evaluation.clear()
        output = super().evaluation_loop(
            dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        means = take_means(self, state.evaluation, state.of_trl)
        if "nll" in means:
            means["perplexity"] = math.inf if means["nll"] > 709 else math.exp(means["nll"])
        for name, value in means.items():
            key = f"{metric_key_prefix}_{name}"
            if key not in output.metrics:
                state.added_metrics.add(key)
            if name == "loss" or key not in output.metrics:
                output.metrics[key] = value
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # Every rank comes here with these two kinds of entry. A user's own may come on one alone.
        if {"loss", "learning_rate"} <= logs.keys() or "train_runtime" in logs:
            logs.update(take_means(self, self._rjm_fast.training, self._rjm_fast.of_trl))
        super().log(logs, *args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        _adjust_arguments(self)
        return super().train(*args, **kwargs)

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        from transformers.trainer_utils import default_compute_objective

        def objective(metrics: dict[str, float]) -> float:
            """Transformers' default adds up all metrics but the loss, which ours must not join."""
            added = self._rjm_fast.added_metrics
            return default_compute_objective({k: v for k, v in metrics.items() if k not in added})

        search = super().hyperparameter_search
        return search(hp_space, compute_objective or objective, *args, **kwargs)


def _adjust_arguments(trainer: Any) -> None:
    """Change the arguments that would act against our loss. Other trainers may share them."""
    args, changes = trainer.args, dict[str, Any]()
    sets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else ()
    prefixes = ["", *(f"{name}_" for name in sets)]
    lower_is_better = {prefix + name for prefix in prefixes for name in ("nll", "perplexity")}
    if (args.metric_for_best_model or "").removeprefix("eval_") in lower_is_better:
        changes["greater_is_better"] = False
    if args.use_liger_kernel:  # its layers stay
        losses = {"fused_linear_cross_entropy": False, "cross_entropy": False}
        changes["liger_kernel_config"] = (args.liger_kernel_config or {}) | losses
    if any(getattr(args, name) != value for name, value in changes.items()):
        trainer.args = copy.copy(args)
        vars(trainer.args).update(changes)


def _divides(trainer: Any, items: Any) -> bool:
    """Whether Trainer divides a loss by the number of accumulated batches."""
    if IS_RECENT and trainer.loss_is_scaled_for_ga is not None:
        return not trainer.loss_is_scaled_for_ga
    return items is None or not trainer.model_accepts_loss_kwargs
