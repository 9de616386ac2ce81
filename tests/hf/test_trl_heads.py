"""TRL's trainers with a loss of their own take the stock step and log the same, on our head."""

import contextlib
import copy
import functools
import math
import pickle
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
from rjm_fast.hf import _trl_heads, patch, patch_trainer, unpatch

from ..reference import assert_close
from .models import CLASSES, gradients, make_model
from .trainers import RATE, SETTINGS, join, tokenizer, weights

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
# The policy is then its own reference.
PRECOMPUTED = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 2}
TRAINERS = ["DPO", "KTO", "GRPO", "RLOO", "Distillation"]


def reward(completion_ids, **_):
    return [sum(ids) % 7 + 0.5 * n for n, ids in enumerate(completion_ids)]


def make(
    name,
    folder,
    family="llama",
    lora=False,
    kind=None,
    config=(),
    teachers=1,
    change=None,
    sizes=(),
    **changes,
):
    """The same arguments give the same trainer, which then draws the same samples.

    `change(model)` gives each model that the trainer gets.
    """
    transformers.set_seed(0)
    model, other = (make_model(family, torch.float32, **dict(sizes)) for _ in range(2))
    for each in (model, other):
        each.config.update(dict(config))
    # So that every target is within an unpadded vocabulary.
    model.generation_config.suppress_tokens = list(range(60, CLASSES)) if config else None
    # Some trainers load their reference from it.
    with mock.patch.object(torch.distributed, "is_initialized", return_value=False):
        model.save_pretrained(folder / "model")  # on every rank
    if change is not None:
        model, other = change(model), change(other)
    model.config._name_or_path = str(folder / "model")
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "report_to": []}
    settings = SETTINGS | batches | OWN_SETTINGS.get(name, {}) | changes
    reference = None if lora or "precompute_ref_batch_size" in changes else other
    given = {"ref_model": reference} if name in COLUMNS else {"reward_funcs": reward}
    if lora:
        given["peft_config"] = peft.LoraConfig(
            target_modules=["q_proj", "v_proj"],
            init_lora_weights=False,
            task_type="CAUSAL_LM",
            modules_to_save=["lm_head"] if lora == "and head" else None,
        )
    if name == "Distillation":
        given = {"teacher_model": other, "peft_config": given.get("peft_config")}
    columns = COLUMNS.get(name, {"prompt": PROMPTS * 2})
    if teachers == 2:
        given["teacher_model"] = {
            "a": other,
            "b": make_model("gemma2", torch.float32, hidden_size=8),
        }
        columns |= {"teacher_id": list("abbaabab")}
    return (kind or getattr(trl, f"{name}Trainer"))(
        model=model,
        args=getattr(trl, f"{name}Config")(folder, **settings),
        train_dataset=datasets.Dataset.from_dict(columns),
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
        mock.patch.object(kernel, "run", wraps=kernel.run) as ours,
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
        {"family": "phi", "config": {"unpadded_vocab_size": 60, "final_logit_softcapping": 2.0}},
        pytest.param({"family": "phi", "lora": "and head"}, marks=pytest.mark.slow),
        pytest.param({"family": "cohere", "bf16": True}, marks=pytest.mark.slow),
    ],
    ids=[
        "plain",
        "softcap, LoRA and checkpointing",
        "padded head",
        "bias and a copied head",
        "scale and bfloat16",
    ],
)
def test_the_step_and_the_logs_are_the_stock_trainers(name, case, tmp_path):
    expected = train(make(name, tmp_path, **case))
    actual = train_on_our_head(make(name, tmp_path, **case))
    assert_same_training(actual, expected, 3e-2 if "bf16" in case else 1e-4)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("DPO", {"precompute_ref_log_probs": True}),
        ("KTO", {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 2}),
        ("GRPO", {"top_entropy_quantile": 0.4}),
        ("GRPO", {"cast_lm_head_to_fp32": True, "bf16": True}),
        ("Distillation", {"teachers": 2}),
        pytest.param("DPO", {"torch_compile_backend": "aot_eager"}, marks=pytest.mark.slow),
        pytest.param(
            "Distillation", {"torch_compile_backend": "aot_eager"}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_the_trainers_own_options(name, case, tmp_path):
    torch.compiler.reset()
    expected = train(make(name, tmp_path, **{**case, "torch_compile_backend": None}))
    trainer = make(name, tmp_path, **case)
    compiled = "torch_compile_backend" in case  # the compiler would trace the mocks
    actual = train(patch_trainer(trainer)) if compiled else train_on_our_head(trainer)
    assert_same_training(actual, expected, 3e-2 if "bf16" in case else 1e-4)


@pytest.mark.parametrize(("name", "loss"), [("DPO", math.log(2)), ("KTO", 0.5)])
def test_a_precomputed_reference_equals_the_policy_at_first(name, loss, tmp_path):
    """In bfloat16, TRL's head rounds before it adds the bias, and ours after."""
    trainer = make(name, tmp_path, "phi", change=lambda x: x.bfloat16(), **PRECOMPUTED)
    logs = train(patch_trainer(trainer))[1]
    assert abs(logs["rewards/margins"]) < 1e-6 and logs["loss"] == pytest.approx(loss, rel=1e-6)


def test_a_precomputed_reference_is_never_taken_from_a_policy_that_has_changed(tmp_path):
    trainer = make("DPO", tmp_path, **PRECOMPUTED)
    scores = trainer.train_dataset["ref_chosen_logps"][:]
    torch.nn.init.normal_(trainer.model.lm_head.weight)
    assert patch_trainer(trainer).train_dataset["ref_chosen_logps"][:] == scores


def spy_on_backbone(trainer):
    """Return a list of the attention masks of the passes that have a gradient."""
    masks = []

    def spy(module, args, named):
        masks.extend([named["attention_mask"]] if torch.is_grad_enabled() else [])

    trainer.model.model.register_forward_pre_hook(spy, with_kwargs=True)
    return masks


@pytest.mark.parametrize("name", TRAINERS)
def test_left_padding(name, tmp_path):
    def padded_on_the_left():
        trainer = make(name, tmp_path, per_device_train_batch_size=4)
        collate = trainer.data_collator

        def shifted(examples):  # these two trainers' own collators pad on the right
            batch = collate(examples)
            for key in [key for key in batch if key.endswith("attention_mask")]:
                order = batch[key].argsort(dim=1, stable=True)
                prefix = key.removesuffix("attention_mask")
                for column in ("input_ids", "attention_mask", "completion_mask", "labels"):
                    if prefix + column in batch:
                        batch[prefix + column] = batch[prefix + column].gather(1, order)
            return batch

        trainer.data_collator = shifted if name in COLUMNS else collate
        return trainer

    trainer = padded_on_the_left()
    masks = spy_on_backbone(trainer)
    assert_same_training(train_on_our_head(trainer), train(padded_on_the_left()))
    assert any(not mask[:, 0].all() for mask in masks)


@pytest.mark.parametrize("name", ["DPO", "Distillation"])
def test_a_batch_without_targets_adds_nothing(name, tmp_path):
    def masking_one():
        trainer, factors = make(name, tmp_path), iter([0, 1])
        prepare = trainer._prepare_inputs

        def masked(batch):
            batch = prepare(batch)
            return {**batch, "completion_mask": batch["completion_mask"] * next(factors)}

        trainer._prepare_inputs = masked
        return trainer

    assert_same_training(train_on_our_head(masking_one()), train(masking_one()))


@pytest.mark.parametrize("name", ["DPO", "Distillation"])
def test_resuming_and_evaluating(name, tmp_path):
    results = []
    for index, change in enumerate([lambda trainer: trainer, patch_trainer]):
        folder, saving = tmp_path / str(index), {"save_strategy": "steps", "save_steps": 1}
        train(change(make(name, folder, **saving)))
        trainer = change(make(name, folder, max_steps=2, **saving))
        start = weights(trainer.model)
        trainer.train(resume_from_checkpoint=True)
        logs = trainer.evaluate(datasets.Dataset.from_dict(COLUMNS.get(name, {"prompt": PROMPTS})))
        logs = {k: v for k, v in logs.items() if "time" not in k and "second" not in k}
        results.append((weights(trainer.model) - start, logs))
    assert_same_training(*reversed(results))


def test_a_copy_scores_with_its_own_weights_and_a_pickle_is_the_plain_model(tmp_path):
    model, tokens = patch_trainer(make("DPO", tmp_path)).model, torch.tensor([[3, 4, 5]])
    expected = copy.deepcopy(model)(tokens, labels=tokens, fused_lm_head=True).loss
    twin, loaded = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_close(loaded(tokens, labels=tokens).loss, expected)
    assert torch.equal(twin(tokens, labels=tokens, fused_lm_head=True).loss, expected)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_wrapper_of_the_forward_is_never_dropped(bf16, tmp_path):
    trainer = make("DPO", tmp_path, bf16=bf16)
    stock, policy = trainer.ref_model.forward, trainer.model.forward
    trainer.ref_model.forward = functools.wraps(stock)(lambda **named: stock(**named))
    with pytest.raises(TypeError, match="replace or wrap"):
        patch_trainer(trainer)
    assert trainer.model.forward is policy
    trainer.ref_model.forward = stock
    ours, calls = patch_trainer(trainer).ref_model.forward, []
    trainer.ref_model.forward = lambda **named: calls.append(1) or ours(**named)
    assert train(trainer)[0].any() and calls


def test_a_divergence_that_the_user_has_replaced_is_never_dropped(tmp_path, monkeypatch):
    stock = distillation_trainer._chunked_divergence_loss
    own = functools.wraps(stock)(lambda *args, **named: stock(*args, **named))
    monkeypatch.setattr(distillation_trainer, "_chunked_divergence_loss", own)
    with pytest.raises(TypeError, match="replace or wrap"):
        patch_trainer(make("Distillation", tmp_path))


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


@pytest.mark.parametrize("built", [False, True])
def test_score_ids_take_our_head(built, tmp_path):
    case = {"family": "phi", "config": {"unpadded_vocab_size": 60, "final_logit_softcapping": 2.0}}
    stock, ours = make("DPO", tmp_path, **case).model, patch_trainer(make("DPO", tmp_path, **case))
    tokens, ids = torch.randint(3, 60, (2, 6)), torch.randint(60, (2, 6, 3))
    labels, factors = tokens.clone(), torch.randn(2, 5, 3)
    labels[0, :3], ids[1, 2], ids[1, 3, 1], ids[1, 4, 0] = -100, -1, -1, ids[1, 4, 1]

    def results(model):
        output = model(tokens, labels=labels, score_ids=ids, fused_lm_head=True)
        (output.loss + output.entropy.mean() + (output.score_log_probs * factors).sum()).backward()
        return {**output, "gradients": gradients(model)}

    expected = results(stock)
    if built:
        ours.model.lm_head.register_forward_hook(lambda _, __, logits: logits + 0)
    warns = pytest.warns(UserWarning, match="builds") if built else contextlib.nullcontext()
    with mock.patch.object(ChunkedLogProbFunction, "forward") as theirs, warns:
        actual = results(ours.model)
    assert not theirs.called and actual.keys() == expected.keys() > {"score_log_probs", "is_top1"}
    for name, values in expected.items():
        assert_close(actual[name].float(), values.double(), name)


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
    with mock.patch.object(_backends.load("cpu"), "run") as ours:
        train(other)
    assert not ours.called


def test_refusals(tmp_path):
    trainer = make("DPO", tmp_path)
    with pytest.raises(
        TypeError, match=r"DPOTrainer keeps its own loss.*grad_samples for it, got q"
    ):
        patch_trainer(trainer, q=0.1)
    with pytest.raises(TypeError, match="got z_loss, keep_logits"):
        patch_trainer(make("Distillation", tmp_path), q=0.1, z_loss=0.1, keep_logits=True)
    with pytest.raises(TypeError, match="got sample_weight"):
        patch_trainer(trainer, sample_weight="quality")
    for option in ({"backend": "fast"}, {"max_scratch_bytes": 0}, {"skip_ignored": "no"}):
        with pytest.raises((TypeError, ValueError), match=next(iter(option))):
            patch_trainer(trainer, **option)
    renamed = mock.patch.object(_trl_heads, "_LOG_PROBS", "renamed")
    other_arguments = mock.patch.object(ChunkedLogProbFunction, "forward", torch.nn.Linear.forward)
    for change in (renamed, other_arguments):
        with change, pytest.raises(TypeError, match=f"reach the head of TRL {trl.__version__}"):
            patch_trainer(trainer)
    patch(trainer.model)
    with pytest.raises(TypeError, match=r"unpatch\(model\) first"):
        patch_trainer(trainer)
    unpatch(trainer.model)
    assert_same_training(train_on_our_head(trainer), train(make("DPO", tmp_path)))


@pytest.mark.parametrize("stock_loss", ["kept", "dropped", "never taken"])
def test_a_subclass_distils_with_this_loss_or_raises(stock_loss, tmp_path):
    class Own(trl.DistillationTrainer):
        def _compute_loss(self, student, *arguments):
            own = student.lm_head.weight.sum(), torch.ones(()), torch.ones(()), None
            stock = (
                None if stock_loss == "never taken" else super()._compute_loss(student, *arguments)
            )
            return stock if stock_loss == "kept" else own

    trainer = make("Distillation", tmp_path, kind=Own)
    if stock_loss == "kept":
        actual = train_on_our_head(trainer, q=0.0)
        assert_same_training(actual, train(make("Distillation", tmp_path, beta=0.0)))
        return
    start = weights(trainer.model)
    with pytest.raises(TypeError, match="Own has a loss of its own"):
        patch_trainer(trainer, q=0.5).train()
    assert torch.equal(weights(trainer.model), start)


def _train_on_ranks(rank, folder):
    join(rank)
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
