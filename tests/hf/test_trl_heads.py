"""TRL's trainers with a loss of their own take the stock step and log the same, on our head."""

import copy
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.trainer import distillation_trainer, utils

from rjm_fast import _backends
from rjm_fast.hf import _trl_heads, patch, patch_trainer

from .models import make_model
from .test_patch_trainer import _join
from .trainers import RATE, SETTINGS, tokenizer, weights

PROMPTS = ["3 4", "5 6 7 8 9", "10", "11 12 13"]  # their lengths differ, so there is padding
GOOD, BAD = [" 5 6 7", " 8", " 9 10", " 4 4 4 4"], [" 20", " 21 22 23", " 24 25", " 26"]
COLUMNS = {
    "DPO": {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD},
    "KTO": {"prompt": PROMPTS, "completion": GOOD, "label": [True, False, False, True]},
}
SAMPLING = {"max_completion_length": 5, "temperature": 0.7}
OWN_SETTINGS = {
    "GRPO": {**SAMPLING, "num_generations": 2, "beta": 0.1, "entropy_coef": 0.3},
    "RLOO": {**SAMPLING, "num_generations": 2, "beta": 0.1},
    "Distillation": SAMPLING,
}
TRAINERS = ["DPO", "KTO", "GRPO", "RLOO", "Distillation"]


def reward(completion_ids, **_):
    return [sum(ids) % 7 + 0.5 * n for n, ids in enumerate(completion_ids)]


def make(name, folder, family="llama", lora=False, kind=None, **changes):
    """The same arguments give the same trainer, which then draws the same samples."""
    transformers.set_seed(0)
    model, other = make_model(family, torch.float32), make_model(family, torch.float32)
    # Some trainers load their reference from it.
    with mock.patch.object(torch.distributed, "is_initialized", return_value=False):
        model.save_pretrained(folder / "model")  # on every rank
    model.config._name_or_path = str(folder / "model")
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "report_to": []}
    settings = SETTINGS | sizes | OWN_SETTINGS.get(name, {}) | changes
    given = {"ref_model": None if lora else other} if name in COLUMNS else {"reward_funcs": reward}
    if lora:
        given["peft_config"] = peft.LoraConfig(
            target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
        )
    if name == "Distillation":
        given = {"teacher_model": other, "peft_config": given.get("peft_config")}
    return (kind or getattr(trl, f"{name}Trainer"))(
        model=model,
        args=getattr(trl, f"{name}Config")(folder, **settings),
        train_dataset=datasets.Dataset.from_dict(COLUMNS.get(name, {"prompt": PROMPTS * 2})),
        processing_class=tokenizer(),
        **given,
    )


def train(trainer):
    """Return the update and the logs."""
    start = weights(trainer.model)
    transformers.set_seed(1)
    trainer.train()
    logs = {k: v for k, v in trainer.state.log_history[0].items() if "time" not in k}
    return weights(trainer.model) - start, logs


def train_on_our_head(trainer, **options):
    kernel = _backends.load("cpu")
    with (
        mock.patch.object(ChunkedLogProbFunction, "forward", autospec=True) as first,
        mock.patch.object(ChunkedDivergenceFunction, "forward") as second,
        mock.patch.object(kernel, "launcher", wraps=kernel.launcher) as ours,
    ):
        result = train(patch_trainer(trainer, backend="cpu", **options))
    assert ours.called and not first.called and not second.called
    return result


def assert_same_training(actual, expected, tolerance=1e-4):
    """Both sides have float32's error, which the step's subtraction from the weights enlarges."""
    assert expected[0].norm() > 0
    assert (actual[0] - expected[0]).norm() <= tolerance * expected[0].norm()
    assert actual[1] == pytest.approx(expected[1], rel=tolerance, abs=tolerance / 50, nan_ok=True)


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"family": "gemma2", "lora": True, "gradient_checkpointing": True},
        pytest.param({"family": "phi"}, marks=pytest.mark.slow),
        pytest.param({"family": "cohere", "bf16": True}, marks=pytest.mark.slow),
    ],
    ids=["plain", "softcap, LoRA and checkpointing", "bias", "scale and bfloat16"],
)
def test_the_step_and_the_logs_are_the_stock_trainers(name, case, tmp_path):
    expected = train(make(name, tmp_path, **case))
    actual = train_on_our_head(make(name, tmp_path, **case))
    assert_same_training(actual, expected, 3e-2 if "bf16" in case else 1e-4)


def test_the_entropy_bonus_is_large_enough_to_be_tested(tmp_path):
    plain, bonus = (train(make("GRPO", tmp_path, entropy_coef=x))[0] for x in (0.0, 0.3))
    assert (plain - bonus).norm() > 0.05 * bonus.norm()


@pytest.mark.parametrize("beta", [0.0, 0.3])
def test_distillation_follows_the_trainers_beta(beta, tmp_path):
    expected = train(make("Distillation", tmp_path, beta=beta))
    assert_same_training(train_on_our_head(make("Distillation", tmp_path, beta=beta)), expected)


def test_q_replaces_beta(tmp_path):
    trainer = make("Distillation", tmp_path, gradient_accumulation_steps=1)
    student, teacher = (
        copy.deepcopy(x).double() for x in (trainer.model, *trainer.teacher_models.values())
    )
    batches = []
    prepare = trainer._prepare_inputs
    trainer._prepare_inputs = lambda batch: batches.append(prepare(batch)) or batches[-1]
    update, logs = train_on_our_head(trainer, q=0.5)

    (batch,) = batches
    tokens, mask = (
        torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], 1) for x in ("ids", "mask")
    )
    counted = batch["completion_mask"].bool()
    logits = [
        model(tokens, mask).logits[:, -counted.shape[1] - 1 : -1][counted] / 0.7
        for model in (student, teacher)
    ]
    loss = 2 * (logits[0].softmax(1).sqrt() - logits[1].softmax(1).sqrt()).square().sum(1).mean()
    gradient = torch.cat(
        [x.flatten() for x in torch.autograd.grad(loss, list(student.parameters()))]
    )
    assert (update + RATE * gradient).norm() <= 1e-4 * update.norm()
    assert logs["loss"] == pytest.approx(loss.item(), rel=1e-3)  # it is logged in few digits


def test_rare_outputs_stay_on_trls_head(tmp_path):
    expected = train(make("DPO", tmp_path, use_weighting=True))
    patched = patch_trainer(patch_trainer(make("DPO", tmp_path, use_weighting=True)))
    assert_same_training(train(patched), expected)


@pytest.mark.parametrize("name", ["DPO", "Distillation"])
def test_no_other_trainer_and_no_module_changes(name, tmp_path):
    before = [dict(vars(module)) for module in (utils, distillation_trainer)]
    other = make(name, tmp_path)
    patch_trainer(make(name, tmp_path))
    assert [vars(module) for module in (utils, distillation_trainer)] == before
    with mock.patch.object(_backends.load("cpu"), "launcher") as ours:
        train(other)
    assert not ours.called


def test_refusals(tmp_path):
    trainer = make("DPO", tmp_path)
    with pytest.raises(
        TypeError, match=r"DPOTrainer keeps its own loss.*skip_ignored for it, got q"
    ):
        patch_trainer(trainer, q=0.1)
    with pytest.raises(TypeError, match="got z_loss, keep_logits"):
        patch_trainer(make("Distillation", tmp_path), q=0.1, z_loss=0.1, keep_logits=True)
    renamed = mock.patch.object(_trl_heads, "_LOG_PROBS", "renamed")
    other_arguments = mock.patch.object(ChunkedLogProbFunction, "forward", torch.nn.Linear.forward)
    for change in (renamed, other_arguments):
        with change, pytest.raises(TypeError, match=f"reach the head of TRL {trl.__version__}"):
            patch_trainer(trainer)
    patch(trainer.model)
    with pytest.raises(TypeError, match=r"unpatch\(model\) first"):
        patch_trainer(trainer)


@pytest.mark.parametrize("calls_stock", [True, False])
def test_a_subclass_distils_with_this_loss_or_raises(calls_stock, tmp_path):
    class Own(trl.DistillationTrainer):
        def _compute_loss(self, student, *arguments):
            if calls_stock:
                return super()._compute_loss(student, *arguments)
            return student.lm_head.weight.sum(), torch.ones(()), torch.ones(()), None

    trainer = make("Distillation", tmp_path, kind=Own)
    if calls_stock:
        actual = train_on_our_head(trainer, q=0.0)
        assert_same_training(actual, train(make("Distillation", tmp_path, beta=0.0)))
        return
    start = weights(trainer.model)
    with pytest.raises(TypeError, match="Own has a loss of its own"):
        patch_trainer(trainer, q=0.5).train()
    assert torch.equal(weights(trainer.model), start)


def _train_on_ranks(rank, folder):
    _join(rank)
    for name in TRAINERS:
        place, sizes = folder / f"{name}{rank}", {"gradient_accumulation_steps": 1}
        expected = train(make(name, place, **sizes))
        actual = train_on_our_head(make(name, place, **sizes))
        assert_same_training(actual, expected)
        first = actual[0].clone()
        torch.distributed.broadcast(first, 0)
        assert torch.equal(first, actual[0]), "the ranks have not shared their gradients"


@pytest.mark.slow
def test_two_ranks(ranks, tmp_path):
    ranks.run(_train_on_ranks, tmp_path)
