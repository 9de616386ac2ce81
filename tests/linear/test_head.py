"""The fused linear head on every public backend, against float64."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from rjm_fast import LinearRJMLoss, linear_rjm_loss

from ..reference import assert_close, relative_error
from ..samples import OPTIONS
from ..subjects.subject import assert_same
from .cases import (
    SMALL_CHUNKS,
    assert_as_good_as_unfused,
    assert_right,
    fused,
    gradients,
    make_head,
    unfused,
)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_options_and_statistics(backend, name, dtype):
    case = make_head(dtype=dtype, options=OPTIONS[name], device=backend.device)
    loss, stats = fused(case, backend.name, return_stats=True, max_scratch_bytes=5000)
    assert_right(loss, case)
    *_, nll, logits = unfused(case)
    assert_close(stats.nll, nll)
    assert torch.equal(stats.prediction.cpu(), logits.argmax(-1))
    assert len(backend.launches) > 1


@pytest.mark.parametrize("positions", [(), (1,), (40,), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("scratch", [1, None])
def test_shapes(positions, scratch):
    for name in ("none", "probabilities"):
        case = make_head(positions, classes=1031, options=OPTIONS[name])
        assert_right(fused(case, max_scratch_bytes=scratch), case)


def test_each_row_has_its_own_grad_output_value(backend):
    case = make_head(options=OPTIONS["none"], device=backend.device)
    loss = fused(case, backend.name)
    assert_right(loss, case, torch.arange(21.0, device=backend.device).view(3, 7))
    for grad, exact in zip(
        torch.autograd.grad(loss.sum(), case.inputs), unfused(case)[1], strict=True
    ):
        assert_close(grad, exact)


def test_retain_graph(backend):
    case = make_head(device=backend.device)
    loss = fused(case, backend.name)
    first = assert_right(loss, case, 1.0)
    kept = [grad.clone() for grad in first]
    assert_right(loss, case, -3.0)
    assert_same(list(first), kept)


@pytest.mark.parametrize("positions", [(0,), (2, 0), (5,)], ids=str)
def test_nothing_counted_gives_every_parameter_a_zero_gradient(positions):
    case = make_head(positions)
    case.target.fill_(-100)
    for options, finite in (({}, False), ({"normalizer": 3}, True), ({"reduction": "none"}, True)):
        loss = fused(case, **options)
        assert not loss.any() if finite else loss.isnan()
        for grad, tensor in zip(gradients(loss, case), case.inputs, strict=True):
            assert_same(grad, torch.zeros_like(tensor))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_as_good_as_unfused(backend, dtype):
    case = make_head((64,), 16, 300, dtype, device=backend.device)
    loss = fused(case, backend.name, max_scratch_bytes=30_000)
    grads = gradients(loss, case, 3000.0)
    assert loss.dtype == torch.float32 and {grad.dtype for grad in grads} == {dtype}
    assert_as_good_as_unfused(grads, case, 3000.0, dtype)


def test_float16_gradients_survive_under_a_grad_scale(backend):
    case = make_head((4,), 16, 8000, torch.float16, {"normalizer": 4096}, backend.device)
    grads = gradients(fused(case, backend.name, max_scratch_bytes=None), case, 65536.0)
    assert_as_good_as_unfused(grads, case, 65536.0, torch.float16)
    assert (grads[1] != 0).float().mean() > 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("with_bias", [False, True])
def test_autocast_with_float32_parameters(backend, dtype, with_bias):
    case = make_head((64,), 16, 300, device=backend.device)
    if not with_bias:
        case.bias.detach().zero_()
    with torch.autocast(backend.device, dtype):
        loss = fused(
            case if with_bias else case._replace(bias=None), backend.name, max_scratch_bytes=30_000
        )
    count = 3 if with_bias else 2
    grads = torch.autograd.grad(loss * 1024, case.inputs[:count])
    exact, plain = unfused(case, 1024.0)[1], unfused(case, 1024.0, dtype)[1]
    for grad, exact_grad, plain_grad in zip(grads, exact, plain, strict=False):
        assert grad.dtype == torch.float32
        assert 1e-5 < relative_error(grad, exact_grad) <= 2 * relative_error(plain_grad, exact_grad)


@pytest.mark.parametrize(
    "trained", [(a, b, c) for a in (0, 1) for b in (0, 1) for c in (0, 1)], ids=str
)
def test_only_what_is_needed_is_computed(products, trained):
    case = make_head()
    exact = unfused(case)[1]
    for tensor, flag in zip(case.inputs, trained, strict=True):
        tensor.requires_grad_(bool(flag))
    products.clear()
    loss = fused(case)
    if any(trained):
        loss.backward()
    one_product = int((case.target != -100).sum()) * case.matrix.numel()
    assert sum(products) == (1 + trained[0] + trained[1]) * one_product
    for tensor, flag, exact_grad in zip(case.inputs, trained, exact, strict=True):
        assert_close(tensor.grad, exact_grad) if flag else None
        assert (tensor.grad is not None) == flag


def test_token_weights_take_three_products_and_none_for_rows_of_weight_zero(products):
    case = make_head(options=OPTIONS["weighted_tokens"])
    visited = int(((case.target != -100) & (case.options["sample_weight"] != 0)).sum())
    fused(case).backward()
    assert sum(products) == 3 * visited * case.matrix.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_frozen_weight_takes_two_products_for_any_grad_output(products, dtype):
    case = make_head((64,), 16, 300, dtype, OPTIONS["none"])
    frozen = case._replace(matrix=case.matrix.detach(), bias=case.bias.detach())
    grad_output = torch.randn(64) * 3000
    fused(frozen).backward(grad_output)
    assert sum(products) == 2 * int((case.target != -100).sum()) * case.matrix.numel()
    exact, plain = (unfused(case, grad_output, kind)[1][0] for kind in (torch.float64, dtype))
    assert relative_error(case.hidden.grad, exact) <= max(2 * relative_error(plain, exact), 1e-5)


def test_no_grad_takes_one_product(products):
    case = make_head(options=OPTIONS["probabilities"])
    for mode in (torch.no_grad, torch.inference_mode):
        products.clear()
        with mode():
            assert not fused(case).requires_grad
        assert sum(products) == 21 * case.matrix.numel()


def test_the_backbone_gets_its_gradient_through_a_strided_slice(backend):
    case = make_head((3, 8), device=backend.device)
    shifted = case._replace(hidden=case.hidden[:, :-1], target=case.target[:, 1:])
    fused(shifted, backend.name).backward()
    assert_close(case.hidden.grad[:, :-1], unfused(shifted)[1][0])
    assert not case.hidden.grad[:, -1].any()


def test_tied_gradients_add():
    case = make_head((21,))
    tokens = torch.arange(21)
    tied = case._replace(hidden=case.matrix[tokens])
    fused(tied).backward()
    of_hidden, of_matrix, _ = unfused(tied)[1]
    assert_close(case.matrix.grad, of_matrix.index_add(0, tokens, of_hidden))


def test_micro_batches_add_up_to_the_whole_batch():
    case = make_head((32,))
    case.target.clamp_(min=0)
    for part in (slice(0, 3), slice(3, 32)):
        fused(
            case._replace(hidden=case.hidden[part], target=case.target[part]), normalizer=32
        ).backward()
    for tensor, exact in zip(case.inputs, unfused(case)[1], strict=True):
        assert_close(tensor.grad, exact)


def test_activation_checkpointing():
    case = make_head()
    assert_right(checkpoint(lambda: fused(case), use_reentrant=False), case)


@pytest.mark.parametrize("name", ["input", "target", "sample_weight", "q"])
@pytest.mark.parametrize("form", ["sliced", "converted"])
def test_a_change_to_what_was_copied_raises_under_checkpointing(name, form):
    case = make_head((3, 8), options={"sample_weight": True})
    tensors = {"input": case.hidden * 1, "target": case.target, **case.options}
    if form == "sliced":
        tensors = {key: value[:, 1:] for key, value in tensors.items()}
    else:
        tensors["target"] = case.target.int()
        tensors["sample_weight"] = tensors["sample_weight"].bfloat16()
    tensors["q"] = torch.tensor(0.3, dtype=torch.float64)
    loss = checkpoint(
        lambda: linear_rjm_loss(linear_weight=case.matrix, **tensors), use_reentrant=False
    )
    tensors[name].detach().zero_()
    with pytest.raises(RuntimeError, match=f"{name} was modified by an inplace operation"):
        loss.backward()


def test_what_the_chunks_cannot_do_is_right_or_refused():
    case = make_head((4,), 3, 5, torch.float64, OPTIONS["probabilities"])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fused(case), case.hidden, create_graph=True)
    by_func = torch.func.grad(lambda hidden: fused(case._replace(hidden=hidden)))(case.hidden)
    assert_close(by_func, unfused(case)[1][0])
    inputs = (*case.inputs, case.target.requires_grad_())
    assert torch.autograd.gradcheck(lambda *tensors: fused(type(case)(*tensors, {})), inputs)


def test_float16_hidden_states_under_bfloat16_autocast_do_not_underflow():
    case = make_head((8,), 16, 300, options={"normalizer": 10**6})
    case = case._replace(hidden=case.hidden.detach().half().requires_grad_())
    with torch.autocast("cpu", torch.bfloat16):
        loss = fused(case)
    assert_as_good_as_unfused(gradients(loss, case, 65536.0), case, 65536.0, torch.bfloat16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"matrix": torch.ones(50, 9)}, ValueError, r"\(C, H\), got \(3, 7, 8\) and \(50, 9\)"),
        ({"matrix": None}, TypeError, "linear_weight must be a tensor"),
        ({"hidden": (torch.ones(1),)}, TypeError, "input must be a tensor"),
        ({"matrix": torch.ones(50, 8).double()}, TypeError, "one dtype outside autocast"),
        ({"bias": torch.ones(49)}, ValueError, r"linear_bias must have shape \(50,\)"),
        ({"target": torch.zeros(21).long()}, ValueError, r"target must have shape \(3, 7\)"),
        ({"target": torch.full((3, 7), 50)}, IndexError, "target 50 .* 50 classes"),
        ({"options": {"max_scratch_bytes": 0}}, ValueError, "max_scratch_bytes must be a positive"),
        ({"options": {"skip_ignored": "False"}}, TypeError, "skip_ignored must be True or False"),
        ({"options": {"class_range": (0, 50)}}, ValueError, "class_range needs a process_group"),
        ({"options": {"process_group": 1}}, TypeError, "process_group must be a ProcessGroup"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        fused(make_head()._replace(**changes))


def test_a_call_owes_nothing_to_those_before_it():
    for rows in (5, 9, 33):
        case = make_head((rows,))
        assert_right(fused(case), case)
    assert_right(fused(wider := make_head((9,), classes=700)), wider)
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(fused(case), unfused(case)[0]) > 1e-6
    with torch.no_grad():
        assert not fused(case).requires_grad
    with pytest.raises(ValueError, match="target must have shape"):
        fused(case._replace(target=case.target[:-1]))
    fused(case, logit_scale=torch.tensor(2.0))
    with pytest.raises(ValueError, match="logit_scale must be between"):
        fused(case, logit_scale=torch.tensor(1e35))


class TestModule:
    def test_it_passes_on_every_option_and_survives_copying(self):
        case = make_head(options=OPTIONS["everything"])
        module = LinearRJMLoss(8, 50, bias=True, max_scratch_bytes=SMALL_CHUNKS, **case.options)
        state = {"linear.weight": case.matrix, "linear.bias": case.bias}
        module.load_state_dict({**state, "weight": case.options["weight"]})
        exact = unfused(case._replace(options={**case.options, "normalizer": 5}))[0]
        torch.compiler.reset()
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
            assert_close(each(case.hidden, case.target, normalizer=5), exact)
        assert "in_features=8, num_classes=50" in repr(module) and module.skip_ignored is None

    def test_it_loads_torchs_state(self):
        if not hasattr(torch.nn, "LinearCrossEntropyLoss"):
            pytest.skip("needs torch 2.13")
        theirs, ours = (
            torch.nn.LinearCrossEntropyLoss(8, 5, bias=True),
            LinearRJMLoss(8, 5, bias=True),
        )
        ours.load_state_dict(theirs.state_dict())
        assert torch.equal(ours.linear.weight, theirs.linear.weight)

    def test_a_copy_of_a_compiled_module_trains_itself(self):
        module = LinearRJMLoss(8, 50, q=np.float64(0.3))
        module.compile(backend="eager", fullgraph=True)
        module(*make_head()[:4:3])
        twin = copy.deepcopy(module)
        twin(*make_head()[:4:3]).backward()
        assert module.linear.weight.grad is None and twin.linear.weight.grad.any()

    def test_hooks_that_make_the_weight_run_and_others_are_refused(self):
        case, module = make_head(), LinearRJMLoss(8, 50, bias=True)
        prune.l1_unstructured(module.linear, "weight", 0.5)
        for _ in range(2):
            module.zero_grad()
            module(case.hidden, case.target).backward()
        linear = module.linear
        exact = unfused(case._replace(matrix=linear.weight, bias=linear.bias))[1][1]
        assert_close(linear.weight_orig.grad, exact * linear.weight_mask)
        linear.register_forward_hook(lambda *given: given[-1] * 2)
        with pytest.raises(TypeError, match="forward hook"):
            module(case.hidden, case.target)

    def test_an_adapter_is_refused_and_not_skipped(self):
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["linear"])
        module = peft.inject_adapter_in_model(config, LinearRJMLoss(8, 50))
        with pytest.raises(TypeError, match=r"linear must be a plain nn\.Linear, got peft"):
            module(*make_head()[:4:3])


@pytest.mark.huge
def test_a_weight_of_more_than_2_to_the_31_elements():
    classes, features = 2**21 + 8, 1024
    matrix = torch.zeros(classes, features)
    hidden = torch.randn(2, features) / 8
    matrix[-2:] = hidden
    target = torch.tensor([classes - 2, classes - 1])
    linear_rjm_loss(hidden, matrix.requires_grad_(), target).backward()
    logits = torch.zeros(2, classes, dtype=torch.float64)
    logits[:, -2:] = hidden.double() @ hidden.double().t()
    (1 - logits.requires_grad_().softmax(1)[[0, 1], target].sqrt()).mean().backward()
    assert_close(matrix.grad[-4:], logits.grad[:, -4:].t() @ hidden.double())
