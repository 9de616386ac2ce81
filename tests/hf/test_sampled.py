"""grad_samples reaches the head: the same loss, and a step whose error falls as it should."""

import pytest
import torch

from rjm_fast.hf import patch, patch_trainer

from ..reference import assert_close, relative_error
from . import test_trl_heads as heads
from .models import expected_loss, gradients, make_batch, make_pair
from .trainers import make_case, make_sft_trainer, make_trainer, weights

# A smaller head would take dense products.
WIDE = {"vocab_size": 1024, "hidden_size": 256, "initializer_range": 0.05}


def assert_sampled(error_with):
    """An exact gradient would have only float32's error, and a biased one would not improve."""
    few, many = error_with(4), error_with(64)
    assert 1e-3 < many < few / 2 and few < (WIDE["vocab_size"] / 4) ** 0.5  # the documented bound


@pytest.mark.parametrize("hooked", [False, True])
def test_a_patched_model(hooked):
    (model, stock), (tokens, labels) = make_pair(dtype=torch.float32, **WIDE), make_batch()
    expected = expected_loss(stock, tokens, labels)
    expected.backward()
    if hooked:
        model.lm_head.register_forward_hook(lambda *_: None)

    def error_with(samples):
        model.zero_grad()
        loss = patch(model, q=0.1, grad_samples=samples)(tokens, labels=labels).loss
        assert_close(loss, expected)
        loss.backward()
        return relative_error(gradients(model), gradients(stock))

    assert_sampled(error_with)


@pytest.mark.parametrize("maker", [make_trainer, make_sft_trainer])
def test_the_supervised_trainers(maker, tmp_path):
    def error_with(samples):
        model, reference, batch = make_case(dtype=torch.float32, **WIDE)
        trainer = patch_trainer(maker(model, batch, tmp_path), q=0.1, grad_samples=samples)
        reference.step(loss := reference.loss(batch, q=0.1))
        assert_close(torch.tensor(trainer.train().training_loss), loss)
        return relative_error(*(weights(x) - reference.start for x in (model, reference.model)))

    assert_sampled(error_with)


@pytest.mark.parametrize("name", heads.TRAINERS)
def test_trls_other_trainers(name, tmp_path):
    def make():  # one batch, generated before any draw of ours
        return heads.make(name, tmp_path, sizes=WIDE, gradient_accumulation_steps=1)

    update, logs = heads.train(make())

    def error_with(samples):
        ours, our_logs = heads.train_on_our_head(make(), grad_samples=samples)
        assert our_logs["loss"] == pytest.approx(logs["loss"], rel=1e-4, abs=1e-6)
        return relative_error(ours, update)

    assert_sampled(error_with)


def test_a_classifier_keeps_its_exact_gradient(tmp_path):
    model, reference, batch = make_case("sequences")
    trainer = patch_trainer(make_trainer(model, batch, tmp_path), q=0.3, grad_samples=1)
    reference.assert_step(trainer, batch, q=0.3)
