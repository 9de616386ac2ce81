"""Ways in which a patch could train something else in silence."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from rjm_fast.hf import patch, patch_trainer

from ..reference import assert_close
from .models import assert_trains_right, make_batch, make_model, make_pair
from .trainers import make_trainer


@pytest.mark.parametrize("frozen", [False, True])
def test_a_first_backward_that_goes_round_the_patch_raises(frozen):
    model, (tokens, labels) = patch(make_model(), q=0.1), make_batch()
    model.model.requires_grad_(not frozen)
    other = model(tokens).logits.logsumexp(-1).mean()
    with pytest.raises(RuntimeError, match=r"not rjm_fast's.*patch_trainer"):
        other.backward()

    model(tokens, labels=labels).loss.backward()
    model(tokens).logits.logsumexp(-1).mean().backward()  # a second loss of the user's

    model.forward = lambda tokens: model.lm_head(model.model(tokens)[0]).logsumexp(-1).mean()
    with pytest.raises(RuntimeError, match=r"not rjm_fast's.*patch_trainer"):
        model(tokens).backward()


@pytest.mark.slow
def test_a_compiled_model_is_watched_too():
    torch.compiler.reset()
    model = patch(make_model(num_hidden_layers=0), q=0.1)
    with pytest.raises(RuntimeError, match="patch_trainer"):
        torch.compile(model, backend="eager")(make_batch()[0]).logits.sum().backward()


def test_a_further_loss_beside_ours_is_no_bypass():
    model, (tokens, labels) = patch(make_model(), q=0.1), make_batch()
    for _ in range(2):
        (model(tokens, labels=labels).loss + model(tokens).logits.square().mean()).backward()
    assert model.lm_head.weight.grad.any()


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_copy_of_a_prepared_model_trains_itself(patch_first):
    (model, stock), (tokens, labels) = make_pair(dtype=torch.float32), make_batch()
    AcceleratorState._reset_state(True)
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(patch(model, q=0.2) if patch_first else model)
        twin = copy.deepcopy(model if patch_first else patch(model, q=0.2))
        twin(tokens, labels=labels).loss.backward()
        assert twin.lm_head.weight.grad.any() and model.lm_head.weight.grad is None
        twin = accelerator.unwrap_model(twin, keep_fp32_wrapper=False)
    finally:
        AcceleratorState._reset_state(True)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_trains_right(pickle.loads(pickle.dumps(twin)), stock, q=0.2)


def test_kosmos_divides_by_the_count_that_it_is_given():
    from transformers.models.kosmos2_5 import modeling_kosmos2_5 as kosmos

    sizes = {"embed_dim": 8, "layers": 1, "ffn_dim": 8, "attention_heads": 2, "dropout": 0.0}
    config = kosmos.Kosmos2_5TextConfig(vocab_size=67, attention_dropout=0.0, **sizes)
    stock, (tokens, labels) = kosmos.Kosmos2_5TextForCausalLM(config), make_batch()
    model = patch(copy.deepcopy(stock), q=0, ce_weight=0.5)
    ours, theirs = (
        each(tokens, labels=labels, num_items_in_batch=50).loss for each in (model, stock)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("with_trainer", [False, True])
def test_the_weights_are_freed_without_a_collection(with_trainer, tmp_path):
    model, (tokens, labels) = patch(make_model(), q=0.1), make_batch()
    model(tokens, labels=labels).loss.backward()
    if with_trainer:
        patch_trainer(make_trainer(model, {"input_ids": tokens}, tmp_path))
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
