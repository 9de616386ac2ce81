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

from .._core import compat
from .._core.options import COUNTED_STATS
from ._head import head_of
from ._lazy import assigned
from ._loss import (
    DEFAULTS,
    IS_RECENT,
    CausalLoss,
    Interceptor,
    check_multi_label,
    language_model_defaults,
)
from ._patch import patch_of
from ._sample_weight import COLUMN, LENGTHS, PACKED, WeightedCollator, check_kept, check_unpacked
from ._targets import IGNORED, UNMATCHED, Labels, exact_dtype, masked

Base: Any = object  # the real base is chosen for each trainer
_MEANS = ("nll", "mean_token_accuracy", "entropy")


def own_loss(cause: str) -> TypeError:
    return TypeError(
        f"patch_trainer replaces a plain cross entropy, but {cause}. For a loss of your own, "
        "rjm_fast.linear_cross_entropy(..., reduction='none') gives each token's -log p without "
        "building the logits"
    )


def inner_model(trainer: Any, model: nn.Module) -> Any:
    """Return the model without the wrappers of DDP, FSDP, DeepSpeed, torch.compile and PEFT."""
    from transformers.trainer_utils import unwrap_peft_model  # it imports PEFT, which is slow

    return unwrap_peft_model(trainer.accelerator.unwrap_model(model, keep_torch_compile=False))


def install(trainer: Any, stock: Any, given: Any, keep_logits: bool) -> tuple[type, type]:
    """Put our loss in. Return the classes that must go in front of the trainer's and behind it."""
    code = getattr(stock.compute_loss, "__code__", None)
    if code is None or code.co_filename != inspect.getfile(stock):
        raise own_loss(f"another library has replaced {stock.__name__}.compute_loss")
    model = inner_model(trainer, trainer.model)
    chooses_q = head_of(model) is not None and patch_of(model) is None
    defaults = language_model_defaults(given) if chooses_q else DEFAULTS
    state = State(defaults, given, keep_logits, of_trl=stock.__name__ == "SFTTrainer")
    state.options(trainer, model)
    if state.of_trl:
        check_unpacked(trainer)
    trainer._rjm_fast, trainer.label_smoother = state, None
    _adjust_arguments(trainer)
    return PatchedTrainer, StockLoss


class State:
    def __init__(self, defaults: Any, given: Any, keep_logits: bool, of_trl: bool) -> None:
        self.defaults, self.given = defaults, given
        self.keep_logits, self.of_trl = keep_logits, of_trl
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
        self.divided: bool | None = None  # whether the stock training_step will divide the loss
        self.wants_logits: bool | None = None  # None while training

    def is_of_step(self, batch: Any) -> bool:
        """Whether the stock training_step is running, on a batch that has been counted."""
        labels = batch.get("labels")
        if self.divided is None or self.counts is None or not isinstance(labels, Tensor):
            return False
        same = any(labels is x for x in self.labels)  # which spares a wait for the device
        return same or any(torch.equal(labels, x.to(labels)) for x in self.labels)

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
        parallelism = trainer.accelerator.parallelism_config
        if parallelism is not None and (parallelism.sp_enabled or parallelism.cp_enabled):
            raise TypeError("patch_trainer does not support sequence or context parallelism")
        if args.n_gpu > 1:
            raise TypeError(
                "patch_trainer does not support nn.DataParallel, which Trainer uses when one "
                "process sees several GPUs. Launch with torchrun, or set CUDA_VISIBLE_DEVICES"
            )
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


def _sums(call: Any) -> dict[str, Any]:
    if (stats := call.stats) is None:
        return {}
    correct = stats.counted & (stats.prediction == call.targets.target.to(call.loss.device))
    columns = dict(zip(_MEANS, (stats.nll, correct, stats.entropy), strict=True))
    columns["targets"] = stats.counted
    return {name: x.detach().sum(dtype=exact_dtype(x.device)) for name, x in columns.items()}


class StockLoss(Base):  # type: ignore[misc]
    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        self._rjm_fast.divided = _divides(self, num_items_in_batch)
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        state, inner, items = self._rjm_fast, inner_model(self, model), num_items_in_batch
        # A subclass may leave the step's count out, and Trainer has none for some models.
        if state.wants_logits is not None or (items is None and not state.is_of_step(inputs)):
            counts = None
        elif items is None or items is state.items:
            counts = state.counts
        else:
            ranks = self.accelerator.num_processes // self.get_tp_size()
            counts = items / (ranks if self.args.average_tokens_across_devices else 1)
        steps = 1 if counts is None else getattr(self, "current_gradient_accumulation_steps", 1)

        options = state.options(self, inner) | {"return_stats": COUNTED_STATS}
        patch, of_trl, labels = patch_of(inner), state.of_trl, Labels(inputs, options)
        watch = patch and patch.watch
        call = Interceptor(options, watch, counts, labels, 1 / steps, of_trl, own_loss)
        arguments, routes = _for_model(inputs), of_trl and self.aux_loss_enabled
        if of_trl:
            arguments |= {"use_cache": False, **({"output_router_logits": True} if routes else {})}
        # The stock prediction_step always asks for the outputs, but a subclass may read them.
        unread = state.wants_logits is False and type(self).compute_loss is StockLoss.compute_loss
        keep = state.keep_logits or (patch and patch.settings.keep_logits)
        keep = keep or (return_outputs and not unread)
        # This is inside DDP's and FSDP's wrappers, which look for gradients from the output.
        with assigned((inner, {"forward": partial(call.run, inner, inner.forward, keep)})):
            outputs = model(**arguments)
        if call.loss is None:
            raise own_loss(f"{type(model).__name__} did not call its model")

        loss, sums = outputs["loss"] if isinstance(outputs, dict) else outputs[0], _sums(call)
        if routes:
            if not hasattr(outputs, "aux_loss"):
                raise own_loss("the model returns no aux_loss; set router_aux_loss_coef=0")
            router = outputs.aux_loss.to(loss) if isinstance(outputs.aux_loss, Tensor) else 0
            loss = loss + self.router_aux_loss_coef / steps * router
            sums |= {"aux_loss": torch.as_tensor(router).detach(), "batches": 1}
        if of_trl and state.wants_logits is None:
            mask = inputs.get("attention_mask")
            sums["tokens"] = labels.labels.numel() if mask is None else mask.sum()
        # The trainer's own scaling stays, so that what a subclass adds keeps its weight.
        if _divides(self, items) if state.divided is None else state.divided:
            loss = loss * steps
        if state.calls is not None:
            state.calls.append((call, sums))
        if loss.requires_grad:
            loss.retain_grad()  # which shows that the step trained on it
        call.loss = loss
        if isinstance(outputs, dict):
            outputs["loss"] = loss
        return (loss, outputs) if return_outputs else loss


class PatchedTrainer(Base):  # type: ignore[misc]
    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        if COLUMN not in self._signature_columns:
            self._signature_columns.append(COLUMN)

    def _prepare_dataset(self, data: Any, coder: Any, args: Any, packing: bool, *rest: Any) -> Any:
        if packing and COLUMN in next(iter(data), ()):
            raise ValueError(PACKED)
        return super()._prepare_dataset(data, coder, args, packing, *rest)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        repeats = self.accelerator.num_processes > 1 and not kwargs.get("is_training")
        collator = WeightedCollator(self.data_collator, self.args, repeats)
        with assigned((self, {"data_collator": collator})):
            return super()._get_dataloader(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        state = self._rjm_fast
        batches, state.items = super().get_batch_samples(*args, **kwargs)
        state.labels, state.counts = [batch.get("labels") for batch in batches], None
        if batches and all(isinstance(labels, Tensor) for labels in state.labels):
            options = state.options(self, inner_model(self, self.model))
            state.counts = sum(Labels(x, options).count().to(self.args.device) for x in batches)
            if self.args.average_tokens_across_devices:
                # Gradients are averaged over the ranks, so each divides by the ranks' mean count.
                total = self.accelerator.reduce(state.counts, "sum")
                state.counts = total / self.accelerator.num_processes
        return batches, state.items

    @contextlib.contextmanager
    def _recording(self, wants_logits: bool | None) -> Iterator[list[Any]]:
        state, calls = self._rjm_fast, list[Any]()
        state.calls, state.wants_logits = calls, wants_logits
        try:
            yield calls
        finally:
            state.calls = state.wants_logits = state.divided = None
        if not all(call.matched for call, _ in calls):  # here Trainer waits for the device anyway
            raise RuntimeError(UNMATCHED)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        check_kept(getattr(self.train_dataset, "column_names", None), inputs)
        _check_ranks_share_gradients(self, model)
        with self._recording(None) as calls:
            loss = super().training_step(model, inputs, num_items_in_batch)
        if all(call.loss.grad is None for call, _ in calls):
            raise own_loss(f"{type(self).__name__} trains on one that no super().compute_loss gave")
        for _, sums in calls:
            self._rjm_fast.training.update(sums)
        return loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        def stock(batch: Any, loss_only: bool = prediction_loss_only) -> Any:
            step = super(PatchedTrainer, self).prediction_step
            return step(model, batch, loss_only, *args, **kwargs)

        inputs = _without_repeats(self, self._prepare_inputs(inputs))
        if self.label_names and inputs.get("labels") is None:
            return stock(_for_model(inputs))
        # While it generates, Seq2SeqTrainer takes the model's own loss, and not compute_loss's.
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        with self._recording(not (prediction_loss_only or generates)) as calls:
            loss, *rest = stock(inputs, prediction_loss_only or generates)
        if generates:
            rest = stock(_for_model(inputs))[1:]
        if loss is not None and not calls:
            raise own_loss(f"{type(self).__name__} evaluates one that no super().compute_loss gave")
        for call, sums in calls if loss is not None else ():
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
        means = _take_means(self, state.evaluation)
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
            logs.update(_take_means(self, self._rjm_fast.training))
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


def _for_model(batch: Mapping[str, Any]) -> dict[str, Any]:
    # The last is meant for Liger's loss.
    return {name: x for name, x in batch.items() if name not in (COLUMN, LENGTHS, "skip_logits")}


def _divides(trainer: Any, items: Any) -> bool:
    """Whether Trainer divides a loss by the number of accumulated batches."""
    if IS_RECENT and trainer.loss_is_scaled_for_ga is not None:
        return not trainer.loss_is_scaled_for_ga
    return items is None or not trainer.model_accepts_loss_kwargs


def _check_ranks_share_gradients(trainer: Any, model: Any) -> None:
    """Accelerate wraps no model that it has already prepared for an evaluation."""
    accelerator = trainer.accelerator
    if accelerator.num_processes == 1 or not accelerator.distributed_type.name.startswith("MULTI_"):
        return
    wrapped = any(isinstance(x, nn.parallel.DistributedDataParallel) for x in model.modules())
    if not wrapped and not any(compat.is_wrapper(x) for x in model.parameters()):
        raise RuntimeError(
            "the trainer has not wrapped the model in DistributedDataParallel, so each rank would "
            "train its own copy. That happens when evaluate() or predict() is called before "
            "train(); set eval_on_start=True instead"
        )


def _without_repeats(trainer: Any, batch: Any) -> Any:
    """Mask the samples that Accelerate repeats to give every rank a whole last batch."""
    accelerator, loader = trainer.accelerator, trainer.accelerator.gradient_state
    lengths, labels = batch.pop(LENGTHS, None), batch.get("labels")
    last = accelerator.num_processes > 1 and loader.end_of_dataloader and loader.remainder > 0
    if not (last and isinstance(labels, Tensor)):
        return batch
    size = len(labels if lengths is None else lengths)
    real = max(loader.remainder - accelerator.process_index // trainer.get_tp_size() * size, 0)
    repeats = slice(real, None) if lengths is None else (0, slice(int(lengths[:real].sum()), None))
    for name in {"labels", "shift_labels"} & batch.keys():
        batch[name] = masked(batch[name], IGNORED)
        batch[name][repeats] = IGNORED
    return batch


def _take_means(trainer: Any, totals: dict[str, Any]) -> dict[str, float]:
    """Return the means over all ranks, and start again. Every rank must call it."""
    if not totals:
        return {}
    device = trainer.args.device
    values = [torch.as_tensor(x).to(device, exact_dtype(device)) for x in totals.values()]
    reduced = trainer.accelerator.reduce(torch.stack(values), "sum").tolist()
    sums = dict(zip(totals, reduced, strict=True))
    totals.clear()
    over = dict.fromkeys(_MEANS, "targets") | {"loss": "denominator", "aux_loss": "batches"}
    means = {name: sums[name] / (sums[by] or math.nan) for name, by in over.items() if name in sums}
    if trainer._rjm_fast.of_trl:
        trainer._total_train_tokens += int(sums.get("tokens", 0)) // trainer._tp_size
        means["num_tokens"] = float(trainer._total_train_tokens)
    return means
