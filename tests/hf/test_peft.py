"""PEFT's adapters learn what they should, whichever of PEFT and the patch comes first."""

import copy

import peft
import pytest
import torch

from rjm_fast.hf import patch, unpatch

from .models import assert_same_training, assert_trains_right, loss_of, make_batch, make_model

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
@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "gemma2"])
def test_lora(name, patch_first):
    model, stock = adapted_pair(name, lora(), patch_first)
    assert_trains_right(model, stock)
    assert model.get_output_embeddings().weight.grad is None
    tokens, labels = make_batch()
    assert torch.equal(*(each(tokens, labels=labels).loss for each in (unpatch(model), stock)))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_an_adapter_on_the_head_learns(option, patch_first):
    model, stock = adapted_pair("llama", lora(**{option: ["lm_head"]}), patch_first)
    with pytest.warns(UserWarning, match="the head is a peft"):
        assert_trains_right(model, stock, fused=False)
    trained = [p for p in model.get_output_embeddings().parameters() if p.requires_grad]
    assert trained and all(p.grad.any() for p in trained)
    merged, merged_stock = (each.merge_and_unload().requires_grad_() for each in (model, stock))
    assert_trains_right(merged, merged_stock)


def test_prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model, stock = adapted_pair("llama", config, patch_first=False)
    tokens, labels = make_batch()
    output = model(tokens, labels=labels)
    assert output.logits is None
    padded = torch.nn.functional.pad(labels, (2, 0), value=-100)
    assert_same_training(model, output.loss, stock, loss_of(stock(tokens).logits, padded))
