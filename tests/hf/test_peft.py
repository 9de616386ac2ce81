"""PEFT's adapters learn what they should, whichever of PEFT and the patch comes first."""

import copy

import peft
import pytest
import torch

from rjm_fast.hf import patch, unpatch

from ..reference import assert_close, relative_error
from .models import (
    assert_same_training,
    assert_trains_right,
    expected_loss,
    gradients,
    loss_of,
    make_batch,
    make_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted_pair(name, config, patch_first):
    model = make_model(name)
    stock = copy.deepcopy(model)
    pair = []
    for each in (patch(model) if patch_first else model, stock):
        torch.manual_seed(1)
        pair.append(peft.get_peft_model(each, copy.deepcopy(config)).double())
    return pair[0] if patch_first else patch(pair[0]), pair[1]


def lora(**options):
    # LoRA starts at zero by default, which would hide a skipped adapter.
    options = {"target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_lora(name, patch_first):
    model, stock = adapted_pair(name, lora(), patch_first)
    assert_trains_right(model, stock)
    assert model.get_output_embeddings().weight.grad is None
    tokens, labels = make_batch()
    assert torch.equal(*(each(tokens, labels=labels).loss for each in (unpatch(model), stock)))


HEADS = {
    "copy": ("phi", {"modules_to_save": ["lm_head"]}),
    "lora": ("gemma2", {"target_modules": ["lm_head"], "lora_alpha": 5}),
    "lora with bias": ("phi", {"target_modules": ["lm_head"], "lora_bias": True}),
    "tokens": ("phi", {"trainable_token_indices": {"lm_head": [3, 9, 20]}}),
    "tied tokens": ("qwen2", {"trainable_token_indices": [3, 9, 20]}),
}


@pytest.mark.parametrize("name", HEADS)
def test_an_adapter_on_the_head_is_fused_and_learns(name):
    family, options = HEADS[name]
    model, stock = adapted_pair(family, lora(**options), patch_first=name == "lora")
    for each in (model, stock):
        torch.manual_seed(2)  # an adapter starts as a copy of what it replaces
        trained = [p for p in each.get_output_embeddings().parameters() if p.requires_grad]
        for parameter in trained:
            torch.nn.init.normal_(parameter, std=0.3)
    assert_trains_right(model, stock)
    assert trained and all(p.grad.any() for p in trained)

    tokens, labels = make_batch()
    with model.disable_adapter(), stock.disable_adapter():
        output = model(tokens, labels=labels)
        assert output.logits is None
        assert_close(output.loss, expected_loss(stock, tokens, labels))
    merged, merged_stock = (each.merge_and_unload().requires_grad_() for each in (model, stock))
    assert_trains_right(merged, merged_stock)


def test_two_adapters_with_dropout_on_the_head_and_then_merged():
    config = lora(target_modules=["lm_head"], lora_dropout=0.5)
    (model, stock), (tokens, labels) = adapted_pair("llama", config, False), make_batch()
    for each in (model, stock):
        torch.manual_seed(2)
        each.add_adapter("second", copy.deepcopy(config))
        each.double().base_model.set_adapter(["default", "second"])
    torch.manual_seed(3)
    output = model(tokens, labels=labels)
    torch.manual_seed(3)
    assert output.logits is None
    assert_same_training(model, output.loss, stock, expected_loss(stock, tokens, labels))
    model.merge_adapter()
    assert_close(model(tokens, labels=labels).loss, expected_loss(stock.eval(), tokens, labels))


def test_float32_adapters_on_a_bfloat16_head_are_as_good_as_unfused():
    model = peft.get_peft_model(make_model(dtype=torch.bfloat16), lora(target_modules=["lm_head"]))
    exact, (tokens, labels), errors = copy.deepcopy(model).double(), make_batch(), []
    expected_loss(exact, tokens, labels).backward()
    for keep in (True, False):
        model.zero_grad()
        patch(model, keep_logits=keep)(tokens, labels=labels).loss.backward()
        errors.append(relative_error(gradients(model), gradients(exact)))
    assert errors[1] <= 2 * errors[0] < 0.1


def test_dora_on_the_head_learns_unfused():
    model, stock = adapted_pair("llama", lora(target_modules=["lm_head"], use_dora=True), False)
    with pytest.warns(UserWarning, match="the head does more to them"):
        assert_trains_right(model, stock, fused=False)


def test_prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model, stock = adapted_pair("llama", config, patch_first=False)
    tokens, labels = make_batch()
    output = model(tokens, labels=labels)
    assert output.logits is None
    padded = torch.nn.functional.pad(labels, (2, 0), value=-100)
    assert_same_training(model, output.loss, stock, loss_of(stock(tokens).logits, padded))
