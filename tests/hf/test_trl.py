"""TRL's real trainers: they train the loss that was asked for, or say that they do not."""

import copy
import importlib
import subprocess
import sys

import datasets
import pytest
import torch
import trl

from rjm_fast.hf import _lazy, patch, patch_trainer

from ..reference import assert_close, relative_error
from .test_patch_trainer import watch_head
from .test_peft import lora
from .trainers import SETTINGS, Reference, make_case, make_sft_trainer, tokenizer, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("name", ["llama", "gpt2", "granite"])
def test_a_step(name, tmp_path):
    model, reference, batch = make_case(name)
    built = watch_head(model)
    trainer = make_sft_trainer(model, batch, tmp_path, {"label_smoothing_factor": 0.1})
    reference.assert_step(patch_trainer(trainer, q=0.3), batch, q=0.3, label_smoothing=0.1)
    assert not built


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packing": True, "max_length": 14},
        {"padding_free": True, "max_length": None},
        {"per_device_train_batch_size": 2, "gradient_checkpointing": True},
    ],
    ids=str,
)
def test_only_completions_count_however_they_are_batched(settings, tmp_path):
    model, reference, _ = make_case()
    pairs = [("3 4 5", " 6 "), ("7", " 8 9 10 11 "), ("12 13", " 14 15 "), ("16", " 17 18 19 ")]
    texts = dict(zip(("prompt", "completion"), map(list, zip(*pairs, strict=True)), strict=True))
    batch = {"input_ids": [], "labels": []}
    for prompt, completion in pairs:
        head, tail = [*map(int, prompt.split())], [*map(int, completion.split()), 2]
        batch["input_ids"].append(head + tail)
        batch["labels"].append([-100] * len(head) + tail)
    trainer = make_sft_trainer(model, texts, tmp_path, settings)
    reference.assert_step(patch_trainer(trainer, q=0.3), batch, q=0.3)


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_lora(saved, tmp_path):
    model, _, batch = make_case()
    trainer = make_sft_trainer(model, batch, tmp_path, peft_config=lora(modules_to_save=saved))
    reference = Reference(copy.deepcopy(trainer.model.double()), shifts=True)
    del reference.model.get_base_model().forward  # TRL's, which runs the original's weights
    built = watch_head(trainer.model)
    reference.assert_step(patch_trainer(trainer, q=0.3), batch, q=0.3)
    assert not built


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_cross_entropy_gives_the_stock_step_and_logs(name, tmp_path):
    model, _, batch = make_case(name, dtype=torch.float32)
    stock, start = copy.deepcopy(model), weights(model)
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
    if name == "mixtral":
        settings = {"router_aux_loss_coef": 0.5}
    theirs, ours = (make_sft_trainer(each, batch, tmp_path, settings) for each in (stock, model))
    patch_trainer(ours, q=0, ce_weight=0.5)
    logs = []
    for trainer in (theirs, ours):
        trainer.train()
        trainer.evaluate()
        logs.append(trainer.state.log_history[0] | trainer.state.log_history[-1])
    assert_close((weights(model) - start).float(), weights(stock) - start)
    assert logs[0].keys() <= logs[1].keys()
    # Over several batches TRL takes a mean of means, and we take the mean over all targets.
    names = ["aux_loss"] if name == "mixtral" else ["entropy", "mean_token_accuracy"]
    for key in ("loss", "num_tokens", "eval_loss", "eval_entropy", *names):
        assert logs[1][key] == pytest.approx(logs[0][key], rel=1e-5), key


@pytest.mark.parametrize("patched", [False, True])
def test_wrappers_of_a_stock_forward_keep_the_stand_in_that_compiles(
    patched, tmp_path, monkeypatch
):
    monkeypatch.setattr(_lazy, "TensorLogits", None)
    model, _, batch = make_case(dtype=torch.float32)
    model = patch(model, q=0.1) if patched else model
    patch_trainer(make_sft_trainer(model, batch, tmp_path, {"bf16": True}), q=0.1).train()


def make_dpo_trainer(model, folder):
    data = datasets.Dataset.from_dict({"prompt": ["3 4"], "chosen": [" 5 "], "rejected": [" 6 "]})
    return trl.DPOTrainer(
        model,
        copy.deepcopy(make_case(dtype=torch.float32)[0]),
        trl.DPOConfig(folder, **SETTINGS),
        train_dataset=data,
        processing_class=tokenizer(),
    )


def test_other_losses_are_refused(tmp_path):
    model, _, batch = make_case(dtype=torch.float32)
    with pytest.raises(TypeError, match="pass q=1"):
        patch_trainer(make_sft_trainer(model, batch, tmp_path, {"loss_type": "dft"}), q=0.1)
    with pytest.raises(TypeError, match=r"one score for each text.*without patch_trainer"):
        patch_trainer(object.__new__(trl.RewardTrainer), q=0.1)


def test_q_of_1_gives_half_of_dfts_step(tmp_path):
    model, _, batch = make_case(dtype=torch.float32)
    batch["labels"][:, 0] = -100  # which older stock trainers would count
    stock, start = copy.deepcopy(model), weights(model)
    make_sft_trainer(stock, batch, tmp_path, {"loss_type": "dft"}).train()
    patch_trainer(make_sft_trainer(model, batch, tmp_path), q=1).train()
    assert relative_error(2 * (weights(model) - start), weights(stock) - start) < 1e-4


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("name", ["GKD", "ServerDistillation", "ORPO"])
def test_a_trainer_of_trls_with_its_own_head_is_refused_at_once(name):
    module = {"ServerDistillation": "server_distillation"}.get(name, name.lower())
    kind = getattr(importlib.import_module(f"trl.experimental.{module}"), f"{name}Trainer")
    with pytest.raises(
        TypeError, match=f"{name}Trainer has a loss and a head.*DistillationTrainer"
    ):
        patch_trainer(object.__new__(kind))


@pytest.mark.parametrize("how", ["fused", "hooked", "kept", "hooked and kept"])
def test_a_float32_head_on_a_bfloat16_model(how, tmp_path):
    model, _, batch = make_case(dtype=torch.bfloat16)
    batch["labels"][:, 0] = -100  # which older stock trainers would count
    model.lm_head.float()
    stock, start = copy.deepcopy(model), weights(model)
    make_sft_trainer(stock, batch, tmp_path).train()
    if "hooked" in how:
        model.lm_head.register_forward_hook(lambda *_: None)
    trainer = make_sft_trainer(model, batch, tmp_path)
    patch_trainer(trainer, q=0, ce_weight=0.5, keep_logits="kept" in how).train()
    assert relative_error(weights(model) - start, weights(stock) - start) < 3e-2


@pytest.mark.parametrize("kind", ["sft with lora", "patched later", "dpo"])
def test_a_bypassed_patch_raises_in_the_first_step(kind, tmp_path):
    model, _, batch = make_case(dtype=torch.float32)
    if kind != "patched later":
        patch(model, q=0.1)
    options = {"peft_config": lora()} if "lora" in kind else {}
    if kind == "dpo":
        trainer = make_dpo_trainer(model, tmp_path)
    else:
        trainer = make_sft_trainer(model, batch, tmp_path, **options)
    if kind == "patched later":
        patch(model, q=0.1)
    start = weights(trainer.model)
    with pytest.raises(RuntimeError, match="patch_trainer"):
        trainer.train()
    assert torch.equal(weights(trainer.model), start)


@pytest.mark.slow
def test_trl_is_never_imported():
    code = "import sys, rjm_fast; rjm_fast.hf.patch_trainer; assert 'trl' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
