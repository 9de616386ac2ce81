"""The real Trainer, with a patched model and with compute_loss_func."""

import functools

import pytest
import torch
import transformers
from transformers import Trainer, TrainingArguments

from rjm_fast.hf import compute_loss_func, patch

from ..reference import assert_close, loss_and_nll
from .models import CLASSES, expected_in_rows, expected_loss, make_batch, make_model, make_pair
from .test_peft import adapted_pair, lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def uneven_batch():
    tokens = torch.randint(3, CLASSES, (4, 12))
    labels = tokens.clone()
    # For GPT-2, Trainer counts a row's first label too, although nothing predicts it.
    labels[:, 0] = labels[0, 3:] = labels[1, :7] = -100
    return tokens, labels


def make_trainer(model, batch, folder, arguments=None, **options):
    rows = [{"input_ids": x, "labels": y} for x, y in zip(*batch, strict=True)]
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        max_steps=2,
        optim="sgd",
        learning_rate=2.0,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        **(arguments or {}),
    )
    return Trainer(model, settings, train_dataset=rows, eval_dataset=rows, **options)


def assert_trainer_follows_the_whole_batch(model, stock, folder, fused, **options):
    def weights(each):
        return torch.nn.utils.parameters_to_vector(each.parameters()).detach()

    batch, start, seen = uneven_batch(), weights(stock), []
    model.register_forward_hook(lambda _, __, output: seen.append(output.logits is None))
    make_trainer(model, batch, folder, **options).train()
    assert seen == [fused] * 8
    optimizer = torch.optim.SGD(stock.parameters(), lr=2.0)
    for _ in range(2):
        optimizer.zero_grad()
        expected_in_rows(stock, *batch, q=0.3).backward()
        optimizer.step()
    assert_close(weights(model) - start, weights(stock) - start, "the update")


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "gemma2"])
class TestGradientAccumulation:
    def test_patched(self, name, tmp_path):
        model, stock = make_pair(name)
        assert_trainer_follows_the_whole_batch(patch(model, q=0.3), stock, tmp_path, True)

    def test_patched_with_lora(self, name, tmp_path):
        model, stock = adapted_pair(name, lora(), patch_first=True)
        assert_trainer_follows_the_whole_batch(patch(model, q=0.3), stock, tmp_path, True)

    def test_compute_loss_func(self, name, tmp_path):
        loss = functools.partial(compute_loss_func, q=0.3)
        pair = make_pair(name)
        assert_trainer_follows_the_whole_batch(*pair, tmp_path, False, compute_loss_func=loss)


@pytest.mark.parametrize("patched", [False, True])
def test_evaluation_gives_compute_metrics_the_logits(patched, tmp_path):
    (model, stock), batch, seen = make_pair("gemma2"), uneven_batch(), []
    options = {"compute_metrics": lambda result: seen.append(result.predictions) or {}}
    if patched:
        patch(model)
    else:
        options["compute_loss_func"] = compute_loss_func
    loss = make_trainer(model, batch, tmp_path, **options).evaluate()["eval_loss"]
    assert loss == pytest.approx(expected_loss(stock, *batch).item(), rel=1e-12)
    assert_close(torch.from_numpy(seen[0]), stock(batch[0]).logits)


@pytest.mark.parametrize("keep", [None, False])
def test_evaluation_of_the_loss_alone(keep, tmp_path):
    (model, stock), batch = make_pair(), uneven_batch()
    loss = make_trainer(patch(model, keep_logits=keep), batch, tmp_path).evaluate()["eval_loss"]
    assert loss == pytest.approx(expected_loss(stock, *batch).item(), rel=1e-12)


def test_trainers_own_smoothing_does_not_silently_replace_the_loss(tmp_path):
    smoothing = {"label_smoothing_factor": 0.1}
    trainer = make_trainer(patch(make_model()), uneven_batch(), tmp_path, smoothing)
    with pytest.warns(UserWarning, match="the patch has no effect"):
        trainer.train()


@pytest.mark.parametrize(
    "kind", ["BertForSequenceClassification", "BertForTokenClassification", "BertForMaskedLM"]
)
def test_compute_loss_func_shifts_only_for_causal_models(kind):
    model = getattr(transformers, kind)(make_model("bert", is_decoder=False).config).double()
    outputs = model(make_batch()[0])
    logits = outputs.logits
    labels = torch.randint(logits.shape[-1], logits.shape[:-1])
    expected = loss_and_nll(logits.flatten(0, -2), labels.flatten())[0]
    assert_close(compute_loss_func(outputs, labels), expected)


def test_compute_loss_func_does_not_guess_the_shift():
    model, (tokens, labels) = make_model(), make_batch()
    outputs = model(tokens, return_dict=False)
    with pytest.raises(ValueError, match="shift=True"):
        compute_loss_func(outputs, labels)
    loss = compute_loss_func(outputs, labels, shift=True)
    assert_close(loss, expected_loss(model, tokens, labels))


def test_compute_loss_func_says_what_it_cannot_do():
    tokens, labels = make_batch()
    outputs = make_model("mixtral")(tokens, output_router_logits=True)
    with pytest.warns(UserWarning, match="aux_loss"):
        compute_loss_func(outputs, labels)
    with pytest.raises(ValueError, match="named 'labels'"):
        compute_loss_func(outputs, None)
    with pytest.raises(TypeError, match="'max_scratch_bytes' is not a loss option"):
        compute_loss_func(outputs, labels, max_scratch_bytes=1)
