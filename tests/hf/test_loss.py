"""A patched model's loss and gradients are RJM's, however it is called."""

import copy

import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from rjm_fast.hf import patch

from ..reference import assert_close, loss_and_nll, relative_error
from .models import (
    CLASSES,
    CONFIGS,
    assert_same_training,
    assert_trains_right,
    expected_loss,
    gradients,
    loss_of,
    make_batch,
    make_model,
    make_pair,
)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("bart", "trocr")])
def test_architectures(name):
    model, stock = make_pair(name, torch.float32 if name in ("gpt2", "gemma2") else torch.float64)
    assert_trains_right(patch(model), stock)


@pytest.mark.parametrize("keep", [None, True])
@pytest.mark.parametrize("name", ["cohere", "gemma2"])
def test_options_apply_after_the_models_own_scale_and_softcap(name, keep):
    model, stock = make_pair(name)
    options = {"q": 0.2, "ce_weight": 0.1, "label_smoothing": 0.1, "z_loss": 0.01}
    options |= {"logit_scale": 1.7, "weight": torch.rand(CLASSES, dtype=torch.float64)}
    if name == "cohere":
        options["softcap"] = 0.8
    patch(model, keep_logits=keep, max_scratch_bytes=4000, skip_ignored=True, **options)
    assert_trains_right(model, stock, fused=not keep, **options)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_nothing_as_large_as_the_logits_is_allocated(name):
    model, batch = make_model(name, torch.float32, vocab_size=4000), make_batch(8, 16)

    def largest_allocation():
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as events:
            model(batch[0], labels=batch[1]).loss.backward()
        return max(event.self_cpu_memory_usage for event in events.events())

    logits_bytes = 8 * 16 * 4000 * 4
    assert largest_allocation() >= logits_bytes
    patch(model, max_scratch_bytes=logits_bytes // 8)
    assert largest_allocation() <= logits_bytes // 8


def test_a_vision_language_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "patch_size": 4}
    vision = transformers.CLIPVisionConfig(num_hidden_layers=1, image_size=4, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=make_model().config)
    model = transformers.LlavaForConditionalGeneration(config).double()
    stock = copy.deepcopy(model)
    assert_trains_right(patch(model), stock)


def test_tied_gradients_add():
    model, stock = make_pair("gpt2")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_trains_right(patch(model), stock)
    assert_close(model.lm_head.weight.grad, stock.lm_head.weight.grad)


@pytest.mark.parametrize("keep", [None, True])
@pytest.mark.parametrize("count", [32, torch.tensor(32), torch.tensor([[32.0]])])
def test_micro_batches_of_3_and_29_tokens_add_up_to_the_whole_batch(count, keep):
    model, stock = make_pair()
    patch(model, keep_logits=keep)
    tokens = torch.randint(CLASSES, (2, 30))
    labels = tokens.clone()
    labels[0, 4:] = -100
    parts = zip(tokens.split(1), labels.split(1), strict=True)
    loss = sum(model(x, labels=y, num_items_in_batch=count).loss for x, y in parts)
    assert_same_training(model, loss, stock, expected_loss(stock, tokens, labels))


@pytest.mark.parametrize("kept", [0, 4, torch.tensor([1, 5, 6])])
def test_shift_labels_and_logits_to_keep(kept):
    model, stock = make_pair()
    tokens, labels = make_batch()
    logits = stock(tokens, logits_to_keep=kept).logits
    targets = torch.randint(CLASSES, logits.shape[:2])
    output = patch(model)(tokens, labels=labels, shift_labels=targets, logits_to_keep=kept)
    assert output.logits is None
    expected = loss_and_nll(logits.flatten(0, 1), targets.flatten(), q=0.1)[0]
    assert_same_training(model, output.loss, stock, expected)


def test_labels_that_do_not_fit_the_kept_logits_are_refused():
    tokens, labels = make_batch()
    with pytest.raises(ValueError, match=r"each position of the logits, \(3, 4\), got 27"):
        patch(make_model())(tokens, labels=labels, logits_to_keep=4)


@pytest.mark.parametrize("in_call", [False, True])
def test_ignore_index(in_call):
    model, stock = make_pair()
    tokens, labels = make_batch()
    option = {"ignore_index": 5}
    labels[labels == -100] = 5
    patch(model, **({} if in_call else option))
    loss = model(tokens, labels=labels, **(option if in_call else {})).loss
    assert_same_training(model, loss, stock, expected_loss(stock, tokens, labels, **option))


def test_labels_count_as_they_do_in_the_core():
    model, stock = make_pair(vocab_size=200)
    tokens = torch.randint(150, 160, (3, 9))
    tokens[:, 3] = 156  # which is -100 in uint8
    loss = patch(model)(tokens, labels=tokens.to(torch.uint8)).loss
    assert_same_training(model, loss, stock, expected_loss(stock, tokens, tokens))


def test_positional_labels():
    model, stock = make_pair()
    tokens, labels = make_batch()
    output = patch(model)(tokens, None, None, None, None, labels)
    assert output.logits is None
    assert_same_training(model, output.loss, stock, expected_loss(stock, tokens, labels))


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_tuple_keeps_its_positions(name):
    model, stock = make_pair(name)
    tokens, labels = make_batch()
    output = patch(model)(tokens, labels=labels, return_dict=False)
    assert output[1] is None
    assert len(output) == len(stock(tokens, labels=labels, return_dict=False))
    assert_same_training(model, output[0], stock, expected_loss(stock, tokens, labels))


def test_the_other_outputs_stay():
    model, stock = make_pair()
    tokens, labels = make_batch()
    ours, theirs = (
        each(tokens, labels=labels, output_hidden_states=True) for each in (patch(model), stock)
    )
    assert type(ours) is type(theirs)
    assert list(ours) == list(theirs) and ours[1] is None
    assert torch.equal(ours.hidden_states[-1], theirs.hidden_states[-1])


def test_the_routers_loss_is_still_added():
    model, stock = make_pair("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    tokens, labels = make_batch()
    ours, theirs = patch(model)(tokens, labels=labels), stock(tokens)
    assert ours.logits is None and theirs.aux_loss > 0.1
    expected = loss_of(theirs.logits, labels) + 0.5 * theirs.aux_loss
    assert_same_training(model, ours.loss, stock, expected)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, stock = make_pair("gemma2")
    patch(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_right(model, stock)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_good_as_unfused(autocast):
    model, stock = make_pair("gemma2", torch.float32 if autocast else torch.bfloat16)
    tokens, labels = make_batch()
    expected_loss(stock, tokens, labels).backward()
    with torch.autocast("cpu", torch.bfloat16, autocast):
        unfused = loss_of(model(tokens).logits.float(), labels)
        output = patch(model)(tokens, labels=labels)
    assert output.logits is None and output.loss.dtype is torch.float32
    errors = []
    for loss in (unfused, output.loss):
        model.zero_grad()
        loss.backward()
        errors.append(relative_error(gradients(model), gradients(stock)))
    assert errors[1] <= 2 * errors[0] < 0.1


def test_a_scheduled_q_is_read_at_each_call():
    model, stock = make_pair()
    q = torch.tensor(0.5)
    assert_trains_right(patch(model, q=q), stock, q=0.5)
    q.fill_(0.25)
    assert_trains_right(model, stock, q=0.25)


@pytest.mark.slow
def test_one_compiled_graph():
    torch.compiler.reset()
    model, stock = make_pair("gemma2")
    compiled = patch(torch.compile(model, backend="aot_eager", fullgraph=True), q=0.2)
    assert_trains_right(compiled, stock, q=0.2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_right(compiled, stock, q=0.2)
