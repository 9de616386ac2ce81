"""patch_trainer in Transformers' own trainers, against float64."""

import copy
import inspect
import logging
import math
import re
import sys

import peft
import pytest
import torch
import transformers
import trl
from torch.distributed.tensor import DTensor
from transformers import Seq2SeqTrainer, Trainer
from transformers.distributed import DistributedConfig

from rjm_fast import rjm_loss
from rjm_fast.hf import patch, patch_trainer

from ..reference import assert_close, expect, relative_error
from .models import CLASSES, OTHERS, make_model
from .test_peft import lora
from .trainers import (
    WEIGHTED,
    Reference,
    join,
    make_case,
    make_sft_trainer,
    make_trainer,
    samples,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def watch_head(model):
    """Return a list that grows when the logits are built."""
    built = []
    model.register_forward_hook(lambda _, __, out: None if out.logits is None else built.append(1))
    return built


@pytest.mark.parametrize("name", ["llama", "gpt2", "cohere", "phi", "bart", "trocr", *OTHERS])
def test_a_step_is_the_mean_over_all_accumulated_targets(name, tmp_path):
    model, reference, batch = make_case(name)
    built = watch_head(model)
    kind = Seq2SeqTrainer if model.config.is_encoder_decoder else Trainer
    trainer = make_trainer(model, batch, tmp_path, kind)
    assert patch_trainer(trainer, q=0.3) is trainer and isinstance(trainer, kind)
    reference.assert_step(trainer, batch, q=0.3)
    assert bool(built) == (name in ("tokens", "sequences"))


def test_cross_entropy_equals_the_stock_trainers(tmp_path):
    model, _, batch = make_case(dtype=torch.float32)
    stock, start = copy.deepcopy(model), weights(model)
    settings = {"max_steps": 2, "label_smoothing_factor": 0.0}
    theirs = make_trainer(stock, batch, tmp_path, settings=settings).train()
    ours = make_trainer(model, batch, tmp_path, settings=settings)
    loss = patch_trainer(ours, q=0, ce_weight=0.5).train().training_loss
    assert loss == pytest.approx(theirs.training_loss, rel=1e-6)
    assert_close((weights(model) - start).float(), weights(stock) - start)


@pytest.mark.parametrize("name", ["llama", "t5", "sequences"])
def test_smoothing_class_weights_sample_weights_and_ignore_index(name, tmp_path):
    model, reference, batch = make_case(name)
    batch["sample_weight"] = torch.randn(batch["labels"].shape, dtype=torch.float64)
    batch["labels"] = batch["labels"].masked_fill(batch["labels"] == -100, 0)
    options = {"q": 0.1, "weight": torch.rand(CLASSES, dtype=torch.float64), "ignore_index": 0}
    trainer = make_trainer(model, batch, tmp_path, settings={"label_smoothing_factor": 0.2})
    patch_trainer(trainer, **WEIGHTED, **options)
    reference.assert_step(trainer, batch, label_smoothing=0.2, **options)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_over_a_patched_model_whose_options_stay_unless_others_are_given(
    checkpointing, tmp_path
):
    model, _, batch = make_case()
    model = peft.get_peft_model(model, lora()).double()
    reference = Reference(copy.deepcopy(model), shifts=True)
    settings = {"gradient_checkpointing": checkpointing}
    trainer = make_trainer(patch(model, q=0.9, z_loss=0.1), batch, tmp_path, settings=settings)
    given = {"q": 0.3} if checkpointing else {}
    patch_trainer(patch_trainer(trainer, q=1, ce_weight=2), **given)
    reference.assert_step(trainer, batch, **{"q": 0.9, "z_loss": 0.1, **given})


def test_prefix_tuning_of_a_classifier_whose_loss_peft_computes(tmp_path):
    sizes = make_model("bert", num_labels=CLASSES, is_decoder=False).config.to_diff_dict()
    del sizes["model_type"]
    model = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**sizes))
    prefix = peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    model, batch = peft.get_peft_model(model, prefix).double(), make_case("sequences")[2]
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    trainer = patch_trainer(make_trainer(model, batch, tmp_path), q=0.3)
    Reference(copy.deepcopy(model), shifts=False).assert_step(trainer, batch, q=0.3)


def audio_case():
    """Qwen2-Audio drops its padding from the logits and the labels before its loss."""
    audio = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    config = transformers.Qwen2AudioConfig(
        audio_config=audio, text_config=make_model("qwen3").config, audio_token_index=1
    )
    model, batch = transformers.Qwen2AudioForConditionalGeneration(config).double(), make_case()[2]
    batch["attention_mask"] = torch.ones_like(batch["labels"])
    batch["attention_mask"][0, 5:] = 0
    return model, Reference(copy.deepcopy(model), shifts=True), batch


def test_a_model_that_drops_its_padding_before_the_loss(tmp_path):
    model, reference, batch = audio_case()
    batch["sample_weight"], batch["labels"][0, -1] = torch.rand(4, 12, dtype=torch.float64), 5
    built, settings = watch_head(model), {"per_device_train_batch_size": 2}
    trainer = make_trainer(model, batch, tmp_path, settings=settings)
    with pytest.raises(RuntimeError, match="drops its padding, give that the label -100"):
        patch_trainer(trainer, **WEIGHTED, q=0.3).train()
    batch["labels"][0, -1] = -100
    reference.assert_step(trainer, batch, q=0.3)
    assert not built


def test_the_routers_loss_counts_once(tmp_path):
    sizes = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model, reference, batch = make_case("mixtral", **sizes)
    router = sum(reference.model(x["input_ids"][None]).aux_loss for x in samples(batch)) / 4
    reference.step(reference.loss(batch, q=0.3) + 0.5 * router)
    patch_trainer(make_trainer(model, batch, tmp_path), q=0.3).train()
    reference.assert_same_update(model, torch.float32)  # which the router computes in


def test_bfloat16_autocast_is_as_good_as_the_stock_trainers(tmp_path):
    model, reference, batch = make_case(dtype=torch.float32)
    stock, built, settings = copy.deepcopy(model), watch_head(model), {"bf16": True}
    make_trainer(stock, batch, tmp_path, settings=settings).train()
    patch_trainer(
        make_trainer(model, batch, tmp_path, settings=settings), q=0, ce_weight=0.5
    ).train()
    reference.step(reference.loss(batch, q=0, ce_weight=0.5))
    exact = weights(reference.model) - reference.start
    ours, theirs = (
        relative_error(weights(each) - reference.start, exact) for each in (model, stock)
    )
    assert not built and 1e-4 < ours <= 2 * theirs


@pytest.mark.slow
def test_a_compiled_model(tmp_path):
    torch.compiler.reset()
    model, reference, batch = make_case(num_hidden_layers=0)
    settings = {"torch_compile_backend": "aot_eager"}
    trainer = patch_trainer(make_trainer(model, batch, tmp_path, settings=settings), q=0.3)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        reference.assert_step(trainer, batch, q=0.3)
    assert type(trainer.model_wrapped).__name__ == "OptimizedModule"


@pytest.mark.slow
def test_a_cross_entropy_that_the_compiler_hides_is_never_trained(tmp_path):
    torch.compiler.reset()
    model, reference, batch = make_case("sequences")
    settings = {"torch_compile_backend": "aot_eager"}
    trainer = patch_trainer(make_trainer(model, batch, tmp_path, settings=settings), q=0.3)
    try:
        reference.assert_step(trainer, batch, q=0.3)  # with a torch that does not hide it
    except TypeError as error:
        assert "torch.compile has hidden" in str(error)  # noqa: PT017
        assert torch.equal(weights(model), reference.start)


def test_resuming_and_model_init(tmp_path):
    model, reference, batch = make_case()

    def trainer(steps):
        settings = {"max_steps": steps, "save_strategy": "steps", "save_steps": 1}
        made = make_trainer(
            None, batch, tmp_path, settings=settings, model_init=lambda: copy.deepcopy(model)
        )
        return patch_trainer(made, q=0.3)

    trainer(1).train()
    resumed = trainer(2)
    resumed.train(resume_from_checkpoint=True)
    for _ in range(2):
        reference.step(reference.loss(batch, q=0.3))
    reference.assert_same_update(resumed.model)


def test_the_logs(tmp_path):
    model, reference, batch = make_case()
    logits, target, _ = reference.rows(batch)
    expected, counted = expect(logits, target), target != -100
    means = {
        "nll": expected.nll[counted].mean().item(),
        "entropy": expected.entropy[counted].mean().item(),
        "mean_token_accuracy": (expected.prediction == target)[counted].double().mean().item(),
    }
    built = watch_head(model)
    trainer = patch_trainer(make_trainer(model, batch, tmp_path), q=0.5)
    metrics = trainer.evaluate()
    trainer.train()
    (logged,) = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert {name: logged[name] for name in means} == pytest.approx(means, rel=1e-9)
    means |= {"perplexity": math.exp(means["nll"]), "loss": expected.loss.item()}
    assert {name: metrics[f"eval_{name}"] for name in means} == pytest.approx(means, rel=1e-9)
    assert not built and {"grad_norm", "learning_rate", "epoch"} <= logged.keys()


def test_compute_metrics_gets_the_logits(tmp_path):
    (model, reference, batch), seen = make_case("cohere"), []
    trainer = make_trainer(model, batch, tmp_path, compute_metrics=lambda x: seen.append(x) or {})
    loss = patch_trainer(trainer, q=0.3).evaluate()["eval_loss"]
    assert loss == pytest.approx(reference.loss(batch, q=0.3).item(), rel=1e-12)
    assert_close(torch.from_numpy(seen[0].predictions), reference.model(batch["input_ids"]).logits)


def test_predict_with_generate(tmp_path):
    model, reference, batch = make_case("t5")
    settings = {"predict_with_generate": True, "generation_max_length": 5}
    trainer = make_trainer(model, batch, tmp_path, Seq2SeqTrainer, settings)
    theirs = trainer.predict(trainer.eval_dataset)
    ours = patch_trainer(trainer, q=0.3).predict(trainer.eval_dataset)
    assert (ours.predictions == theirs.predictions).all()
    assert ours.metrics["test_loss"] == pytest.approx(reference.loss(batch, q=0.3).item(), rel=1e-9)


@pytest.mark.parametrize(("name", "q"), [("llama", 0.1), ("masked", 0.1), ("sequences", 0.5)])
def test_the_default_q(name, q, tmp_path, monkeypatch):
    (model, reference, batch), lines = make_case(name), []
    monkeypatch.setattr(logging.getLogger("rjm_fast"), "handle", lines.append)
    reference.assert_step(patch_trainer(make_trainer(model, batch, tmp_path)), batch, q=q)
    assert ["q=0.1" in line.getMessage() for line in lines] == [True] * (q == 0.1)


def test_eval_loss_is_the_mean_over_all_targets_for_any_batch_size(tmp_path):
    model, reference, batch = make_case()
    batch["labels"][2], batch["sample_weight"] = -100, torch.rand(4, 12, dtype=torch.float64)
    options = {"q": 0.3, "weight": torch.rand(CLASSES, dtype=torch.float64)}
    trainer = patch_trainer(make_trainer(model, batch, tmp_path), **WEIGHTED, **options)
    for size in (1, 3, 8):
        trainer.args.per_device_eval_batch_size = size
        expected = reference.loss(batch, **options).item()
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-12)


def test_without_targets_the_metrics_are_nan_and_no_weight_moves(tmp_path):
    model, reference, batch = make_case()
    batch["labels"].fill_(-100)
    trainer = patch_trainer(make_trainer(model, batch, tmp_path), q=0.3)
    trainer.train()
    metrics = trainer.evaluate()
    for name in ("loss", "nll", "perplexity", "entropy", "mean_token_accuracy"):
        assert math.isnan(metrics[f"eval_{name}"]), name
    assert torch.equal(weights(model), reference.start)


@pytest.mark.parametrize("metric", ["eval_perplexity", "held_out_nll"])
def test_the_best_checkpoint_has_the_least_perplexity(metric, tmp_path):
    model, _, batch = make_case()
    settings = {"max_steps": 3, "metric_for_best_model": metric, "load_best_model_at_end": True}
    settings |= {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    stopping = [transformers.EarlyStoppingCallback(1)]
    trainer = make_trainer(model, batch, tmp_path, settings=settings, callbacks=stopping)
    if metric == "held_out_nll":
        trainer.eval_dataset = {"held_out": trainer.eval_dataset}
    shared = trainer.args
    patch_trainer(trainer, q=0.1).train()
    key = f"eval_{metric.removeprefix('eval_')}"
    values = [entry[key] for entry in trainer.state.log_history if key in entry]
    assert values[0] > values[1] > values[2] == trainer.evaluate()[key]
    assert shared.greater_is_better


def test_a_search_still_minimises_the_loss(tmp_path, monkeypatch):
    def search(trainer, space, objective):
        metrics = trainer.evaluate()
        metrics.pop("eval_model_preparation_time")
        return objective(metrics), metrics["eval_loss"]

    monkeypatch.setattr(Trainer, "hyperparameter_search", search)
    trainer = patch_trainer(make_trainer(*make_case()[::2], tmp_path), q=0.3)
    objective, loss = trainer.hyperparameter_search()
    assert objective == loss


@pytest.mark.filterwarnings("ignore:Label smoothing is not compatible")
@pytest.mark.parametrize(("family", "smoothing"), [("bert", 0.0), ("bert", 0.2), ("llama", 0.2)])
def test_a_multi_label_classifier(family, smoothing, tmp_path):
    config = make_model(family, num_labels=5, is_decoder=False).config
    config.problem_type = "multi_label_classification" if family == "bert" else None
    model = transformers.AutoModelForSequenceClassification.from_config(config).double()
    reference, weight = Reference(copy.deepcopy(model), False), torch.rand(5, dtype=torch.float64)
    y, factors = (torch.rand(5, 5) < 0.5).double(), torch.rand(5, dtype=torch.float64)
    batch = {"input_ids": torch.randint(3, CLASSES, (5, 7)), "labels": y, "sample_weight": factors}
    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3}
    settings["label_smoothing_factor"] = smoothing
    trainer = make_trainer(model, batch, tmp_path, settings=settings)
    with pytest.raises(TypeError, match="BinaryRJMLoss, which has no q"):
        patch_trainer(trainer, **WEIGHTED, q=0.1).train()
    assert torch.equal(weights(model), reference.start)

    p = torch.cat([reference.model(x[None]).logits for x in batch["input_ids"]]).sigmoid()
    y = y * (1 - smoothing) + smoothing / 2
    loss = ((1 - y * p.sqrt() - (1 - y) * (1 - p).sqrt()) * weight * factors[:, None]).mean()
    metrics = patch_trainer(trainer, **WEIGHTED, weight=weight).evaluate()
    assert metrics["eval_loss"] == pytest.approx(loss.item(), rel=1e-9)
    reference.step(loss)
    trainer.train()
    reference.assert_same_update(model)


class Penalised(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = 2 * loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


class WithoutCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        return super().compute_loss(model, inputs, return_outputs)


@pytest.mark.parametrize("counted", [False, True])
def test_what_a_subclass_adds_keeps_the_weight_that_trainer_gives_it(counted, tmp_path):
    model, reference, batch = make_case("gpt2")
    model.accepts_loss_kwargs = counted
    penalty = sum(reference.model(x[None]).logits.square().mean() for x in batch["input_ids"])
    loss = reference.loss(batch, q=0.3)
    trainer = patch_trainer(make_trainer(model, batch, tmp_path, Penalised), q=0.3)
    assert trainer.evaluate()["eval_loss"] == pytest.approx((2 * loss + penalty / 4).item())
    reference.step(2 * loss + penalty / (1 if counted else 4))
    trainer.train()
    reference.assert_same_update(model)


def test_a_subclass_that_leaves_the_count_out(tmp_path):
    model, reference, batch = make_case()
    trainer = patch_trainer(make_trainer(model, batch, tmp_path, WithoutCount), q=0.3)
    reference.assert_step(trainer, batch, q=0.3)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return model(**inputs).loss


class DroppedLoss(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(model, inputs, True)[1].logits.square().mean()


class OwnStep(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss
        loss.backward()
        return loss.detach()


@pytest.mark.parametrize(
    "fault", [OwnLoss, DroppedLoss, OwnStep, "function", "regression", "forward"]
)
def test_another_loss_is_refused_before_the_weights_change(fault, tmp_path):
    model, reference, batch = make_case("sequences" if fault == "regression" else "llama")
    model.config.problem_type = "regression" if fault == "regression" else None
    kind = Trainer if isinstance(fault, str) else fault
    options = {"compute_loss_func": print} if fault == "function" else {}
    if fault == "forward":  # as Liger does
        model.forward = lambda input_ids, labels, **_: {"loss": model.model(input_ids)[0].sum()}
    with pytest.raises(TypeError, match="linear_cross_entropy"):
        patch_trainer(make_trainer(model, batch, tmp_path, kind, **options), q=0.1).train()
    assert torch.equal(weights(model), reference.start)


def test_an_optimizer_that_steps_in_backward_changes_no_weight_before_a_refusal(tmp_path):
    model, reference, batch = make_case()

    def step(parameter):  # as the layerwise optimizers do
        parameter.data -= parameter.grad

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    given = {"optimizers": (torch.optim.SGD(model.parameters()), None)}
    trainer = make_trainer(model, batch, tmp_path, OwnLoss, {"optim": "lomo"}, **given)
    with pytest.raises(TypeError, match="OwnLoss trains on one"):
        patch_trainer(trainer, q=0.1).train()
    assert torch.equal(weights(model), reference.start)


class TwoTokensAhead(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        output = super().forward(input_ids, labels=labels)
        if labels is not None and self.config.num_nextn_predict_layers:
            further = self.lm_head(self.model(input_ids)[0][:, :-1])
            output.loss = output.loss + self.loss_function(further, labels[:, 1:], CLASSES)
        return output


@pytest.mark.parametrize("advice", ["config", "compute_loss_func"])
def test_multi_token_prediction_is_refused_with_advice_that_works(advice, tmp_path):
    model, reference, batch = make_case(num_nextn_predict_layers=1)
    batch["labels"][:, 0] = -100  # which older stock trainers would count
    model.__class__ = TwoTokensAhead
    trainer = patch_trainer(make_trainer(model, batch, tmp_path), q=0.3)
    with pytest.raises(RuntimeError, match=rf"multi-token prediction.*{advice}"):
        trainer.train()

    def own(output, labels, num_items_in_batch):
        logits, target = output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return rjm_loss(logits, target, q=0.3, normalizer=num_items_in_batch)

    if advice == "config":
        model.config.num_nextn_predict_layers = 0
    else:
        trainer = make_trainer(model, batch, tmp_path, compute_loss_func=own)
    reference.assert_step(trainer, batch, q=0.3)


def test_targets_that_are_not_the_labels_are_refused_before_the_weights_change(tmp_path):
    model, reference, batch = make_case()
    stock = model.forward
    model.forward = lambda input_ids, labels, **_: stock(input_ids, labels=labels.flip(1))
    with pytest.raises(RuntimeError, match="targets are not the labels"):
        patch_trainer(make_trainer(model, batch, tmp_path), q=0.1).train()
    assert torch.equal(weights(model), reference.start)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Trainer, "model model_accepts_loss_kwargs n_gpu"),
        (
            trl.SFTTrainer,
            "model _metrics _total_train_tokens _tp_size aux_loss_enabled loss_type max_length "
            "current_gradient_accumulation_steps router_aux_loss_coef",
        ),
    ],
)
def test_the_stock_losses_read_no_setting_that_ours_does_not_know(kind, settings):
    """If this fails after an upgrade, see whether StockLoss.compute_loss must follow."""
    known = "accelerator average_tokens_across_devices compute_loss_func get_tp_size label_smoother"
    read = re.findall(r"\bself\.(?:args\.)?(\w+)", inspect.getsource(kind.compute_loss))
    assert set(read) <= {*known.split(), *settings.split()}


def test_unknown_versions_and_other_objects_are_refused(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="got the class Trainer"):
        patch_trainer(Trainer)
    trainer = make_trainer(*make_case()[::2], tmp_path)
    monkeypatch.setattr(sys.modules[transformers.__name__], "__version__", "6.0.0")
    with pytest.raises(TypeError, match=r"this is version 6\.0\.0"):
        patch_trainer(trainer, q=0.1)


def _train_on_ranks(rank, wrapping, sft, shared, folder):
    join(rank)
    model, reference, batch = make_case()
    batch["sample_weight"] = torch.rand(4, 12)
    settings = {
        "per_device_eval_batch_size": 2,
        **({"padding_free": True, "max_length": None} if sft else {}),
        "gradient_accumulation_steps": 2,
        "average_tokens_across_devices": shared,
        "train_sampling_strategy": "sequential",
    }
    if wrapping == "fsdp2":
        model.save_pretrained(folder)
        torch.distributed.barrier()
        sharding = DistributedConfig(fsdp_size=2)
        model = type(model).from_pretrained(folder, distributed_config=sharding, dtype="float64")
        assert isinstance(model.lm_head.weight, DTensor)
    trainer = (make_sft_trainer if sft else make_trainer)(model, batch, folder, settings=settings)
    patch_trainer(trainer, **WEIGHTED, q=0.3).train()
    parts = [slice(None)] if shared else [slice(0, None, 2), slice(1, None, 2)]
    batches = [{name: values[part] for name, values in batch.items()} for part in parts]
    reference.step(sum(reference.loss(each, q=0.3) for each in batches) / len(batches))
    reference.assert_same_update(model)
    first = {name: values[:3] for name, values in batch.items()}  # which the ranks cannot halve
    metrics = trainer.evaluate(trainer.eval_dataset.take(3) if sft else samples(first))
    assert metrics["eval_loss"] == pytest.approx(reference.loss(first, q=0.3).item(), rel=1e-9)
    del first["sample_weight"]
    nll = reference.loss(first, q=0, ce_weight=0.5).item()
    assert metrics["eval_nll"] == pytest.approx(nll, rel=1e-9)


@pytest.mark.parametrize(
    ("wrapping", "sft", "shared"),
    [("ddp", False, False), ("ddp", True, True), ("fsdp2", False, True), ("fsdp2", True, True)],
)
def test_two_ranks(ranks, wrapping, sft, shared, tmp_path):
    ranks.run(_train_on_ranks, wrapping, sft, shared, tmp_path)


def _route_on_ranks(rank, folder):
    join(rank)
    sizes = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model, _, batch = make_case("mixtral", **sizes)
    model = peft.get_peft_model(model, lora(target_modules=["q_proj", "lm_head"])).double()
    reference = Reference(copy.deepcopy(model), shifts=True)
    router = sum(reference.model(x["input_ids"][None]).aux_loss for x in samples(batch)) / 4
    reference.step(reference.loss(batch, q=0.3) + 0.5 * router)
    trainer = make_trainer(model, batch, folder, WithoutCount, {"gradient_accumulation_steps": 2})
    patch_trainer(trainer, q=0.3).train()
    reference.assert_same_update(model, torch.float32)


def test_a_subclass_a_router_and_an_adapter_on_the_head_on_two_ranks(ranks, tmp_path):
    ranks.run(_route_on_ranks, tmp_path)


def _evaluate_first(rank, folder):
    join(rank)
    model, reference, batch = make_case()
    trainer = patch_trainer(make_trainer(model, batch, folder), q=0.3)
    trainer.evaluate()
    with pytest.raises(RuntimeError, match="eval_on_start"):
        trainer.train()
    assert torch.equal(weights(model), reference.start)
    model, reference, batch = make_case()
    settings = {"eval_on_start": True, "eval_strategy": "epoch", "gradient_accumulation_steps": 2}
    trainer = patch_trainer(make_trainer(model, batch, folder, settings=settings), q=0.3)
    reference.assert_step(trainer, batch, q=0.3)


def test_ranks_that_would_not_share_their_gradients_are_refused(ranks, tmp_path):
    ranks.run(_evaluate_first, tmp_path)
