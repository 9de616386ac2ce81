"""Patching, undoing it, and what must work as before."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.state import AcceleratorState

import rjm_fast.hf
from rjm_fast._ops import options
from rjm_fast.hf import patch, unpatch

from ..reference import assert_close
from .models import CLASSES, assert_trains_right, expected_loss, make_batch, make_model, make_pair


def assert_is_stock(model, stock):
    tokens, labels = make_batch()
    ours, theirs = (each(tokens, labels=labels) for each in (model, stock))
    assert torch.equal(ours.loss, theirs.loss) and torch.equal(ours.logits, theirs.logits)


def test_the_public_names():
    public = {name for name in vars(rjm_fast.hf) if not name.startswith("_")} - {"axolotl"}
    names = {"patch", "patch_trainer", "unpatch"}
    assert public == set(rjm_fast.hf.__all__) == names


@pytest.mark.parametrize("function", [patch, rjm_fast.hf.patch_trainer])
def test_every_option_of_the_table_is_in_the_signature(function):
    names = [*inspect.signature(function).parameters][1:]
    column = [] if function is patch else ["sample_weight"]
    assert {*names} == {*options.defaults("trainer"), "keep_logits", *column}


def test_transformers_is_optional():
    code = (
        "import sys, rjm_fast; assert 'transformers' not in sys.modules;"
        "sys.modules['transformers'] = None; import rjm_fast.hf"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.splitlines()[-1].endswith("pip install 'rjm-fast[hf]'")


def test_patching_again_replaces_the_options_and_one_unpatch_undoes_both():
    model, stock = make_pair()
    before = set(vars(model))
    assert patch(model, ce_weight=0.5) is model
    assert_trains_right(patch(model, q=0.2), stock, q=0.2)
    assert unpatch(model) is model and set(vars(model)) == before
    assert_is_stock(unpatch(model), stock)


def test_other_models_of_the_class_are_untouched():
    model, stock = make_pair()
    tokens, labels = make_batch()
    before = stock(tokens, labels=labels).loss
    patch(model)(tokens, labels=labels)
    assert torch.equal(stock(tokens, labels=labels).loss, before)


def test_unpatch_restores_the_users_loss_function():
    model = make_model()
    model.loss_function = own = lambda **_: torch.tensor(7.0)
    assert unpatch(patch(model)).loss_function is own


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_forward_that_accelerate_has_wrapped(patch_first):
    model, stock = make_pair()
    calls, hook = [], ModelHook()
    hook.post_forward = lambda _, output: calls.append(1) or output
    if patch_first:
        patch(model)
    add_hook_to_module(model, hook)
    assert_trains_right(patch(model), stock)
    assert_is_stock(unpatch(model), stock)
    assert_trains_right(patch(model, q=0.2), stock, q=0.2)
    assert len(calls) == 3


def test_accelerate_adds_and_removes_its_autocast():
    model, stock = make_pair(dtype=torch.float32)
    tokens, labels = make_batch()
    AcceleratorState._reset_state(True)
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(patch(model))
        assert model(tokens, labels=labels).logits is None
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        AcceleratorState._reset_state(True)
    assert_trains_right(model, stock)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(clone):
    model, stock = make_pair()
    twin = clone(patch(model, q=0.2))
    torch.nn.init.zeros_(unpatch(model).lm_head.weight)
    assert_trains_right(twin, stock, q=0.2)
    assert_is_stock(unpatch(twin), stock)


@pytest.mark.filterwarnings("ignore:Calling .zero_grad")
def test_a_replica_for_data_parallel_uses_its_own_modules():
    model, other = patch(make_model(), q=0.2), make_model()
    stock = copy.deepcopy(other)
    replica = model._replicate_for_data_parallel()  # as torch.nn.parallel.replicate does
    replica.model, replica.lm_head = other.model, other.lm_head
    assert_trains_right(replica, stock, q=0.2)


def test_without_labels_nothing_changes():
    model, stock = (each.eval() for each in make_pair("gemma2"))
    tokens = make_batch()[0]
    ours, theirs = (inspect.signature(each.forward).parameters for each in (patch(model), stock))
    assert [each for each in ours.values() if each.name != "sample_weight"] == [*theirs.values()]
    assert torch.equal(model(tokens).logits, stock(tokens).logits)
    ours, theirs = (each.generate(tokens, max_new_tokens=4, num_beams=2) for each in (model, stock))
    assert torch.equal(ours, theirs)


def test_what_is_saved_is_the_stock_model(tmp_path):
    model, stock = make_pair("gpt2")
    patch(model).save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("ours", "theirs")
    )
    assert "model.safetensors" in ours and ours == theirs


@pytest.mark.parametrize("keep", [None, False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [False, True])
def test_when_the_logits_are_kept(training, mode, keep):
    model, stock = make_pair()
    tokens, labels = make_batch()
    with mode():
        output = patch(model, keep_logits=keep).train(training)(tokens, labels=labels)
    assert_close(output.loss, expected_loss(stock, tokens, labels))
    evaluating = not training and mode is not torch.enable_grad
    if keep or (keep is None and evaluating):
        assert_close(output.logits, stock(tokens).logits)
    else:
        assert output.logits is None


def test_the_head_may_be_resized_afterwards():
    model = patch(make_model())
    model.resize_token_embeddings(CLASSES + 5, mean_resizing=False)
    assert_trains_right(model, unpatch(copy.deepcopy(model)))


def test_an_error_leaves_the_model_whole():
    model, stock = make_pair()
    tokens, labels = make_batch()
    with pytest.raises(IndexError, match=str(CLASSES)):
        patch(model)(tokens, labels=torch.full_like(labels, CLASSES))
    assert isinstance(model.lm_head, torch.nn.Linear)
    assert_trains_right(model, stock)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", "LlamaModel"),
        ("llama", "LlamaForSequenceClassification"),
        ("gpt2", "GPT2DoubleHeadsModel"),
        ("bert", "BertForMaskedLM"),
        ("bart", "BartForConditionalGeneration"),
    ],
)
def test_other_kinds_of_model_are_refused(name, kind):
    config = make_model(name).config
    config.update({"is_encoder_decoder": name == "bart", "encoder_layers": 0})
    with pytest.raises(TypeError, match=f"causal language model.* got a {kind}"):
        patch(getattr(transformers, kind)(config))


@pytest.mark.parametrize("model", ["gpt2", torch.nn.Linear(2, 2)])
def test_what_is_no_transformers_model_is_refused(model):
    with pytest.raises(TypeError, match=f"got a {type(model).__name__}"):
        patch(model)


def test_a_wrapper_of_two_models_is_refused():
    with pytest.raises(TypeError, match="several models"):
        patch(torch.nn.ModuleList([make_model(), make_model()]))


@pytest.mark.parametrize(
    "option",
    [
        {"q": 2},
        {"reduction": "sum"},
        {"return_stats": True},
        {"backend": "fast"},
        {"max_scratch_bytes": 0},
        {"weight": [1.0]},
        {"keep_logits": "no"},
        {"logit_scale": torch.ones((), requires_grad=True)},
    ],
    ids=str,
)
def test_a_bad_option_is_named_and_changes_nothing(option):
    model, stock = make_pair()
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        patch(model, **option)
    assert_is_stock(model, stock)
