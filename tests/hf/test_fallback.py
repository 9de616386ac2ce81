"""Whatever a model does with its head and logits, the loss is right: fused, or with a warning."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

from rjm_fast.hf import patch

from ..reference import assert_close, loss_and_nll
from .models import (
    assert_same_training,
    assert_trains_right,
    expected_loss,
    loss_of,
    make_batch,
    make_model,
    make_pair,
)


class Custom(LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.finish(self, self.model(input_ids).last_hidden_state)
        loss = None if labels is None else self.take_loss(logits, labels)
        return CausalLMOutput(loss=loss, logits=logits)

    def take_loss(self, logits, labels):
        return self.loss_function(logits, labels, logits.size(-1))


def custom_pair(change=None, finish=None, dtype=torch.float64, kind=Custom, **sizes):
    pair = make_pair(dtype=dtype, **sizes)
    for model in pair:
        model.__class__ = kind
        model.finish = finish or (lambda model, hidden: change(model.lm_head(hidden)))
    return pair


def _changes_an_alias(z):
    alias, earlier = z.contiguous(), z * 2
    z[..., 3] += 1
    return alias + earlier


def _scales_in_place(z):
    alias = z
    z *= 2
    return alias


def _partly_without_gradient(z):
    with torch.no_grad():
        half = z * 0.5
    return z - half


FUSED = {
    "factors": lambda z: torch.div(2 * z.mul(0.3), 0.5) / 3,
    "softcap": lambda z: 2.0 * F.tanh(z / 2.0),
    "uneven softcap": lambda z: (z * 0.7).tanh() * 3 / 2,
    "no change": lambda z: z.contiguous().to(z.dtype).to(dtype=z.dtype),
    "reshapes": lambda z: z[:, :].flatten(end_dim=1).view(-1, 1, 67)[..., :67].reshape(z.shape),
    "moves": lambda z: z.to("cpu", non_blocking=True).to(device=z.device, dtype=z.dtype),
    "tests the type": lambda z: z / 2 if isinstance(z, torch.Tensor) else z,
    "reads sizes": lambda z: z * (z.shape[1] + z.dim() + z.size(0) + len(z.device.type)) / 20,
}
UNFUSED = {
    "negative factor": lambda z: z * -1.0,
    "tensor factor": lambda z: z * torch.linspace(1, 2, z.shape[-1]),
    "two softcaps": lambda z: (z.tanh() * 3).tanh() * 2,
    "offset before tanh": lambda z: (1 + z).tanh(),
    "reciprocal": lambda z: 1 / (z * z + 1),
    "rounding": lambda z: z + torch.div(z, 2, rounding_mode="floor"),
    "narrowing": lambda z: z.float().double(),
    "some classes": lambda z: F.pad(z[..., 1:], (1, 0)),
    "every other class": lambda z: z[..., ::2].repeat(1, 1, 2),
    "across classes": lambda z: (z.view(-1) * 2).view(z.shape),
    "in a list": lambda z: torch.cat([z, z], dim=-1),
    "by keyword": lambda z: torch.tanh(input=z),
    "mask": lambda z: z.masked_fill(z > 1, 0.0),
    "attribute": lambda z: z.mT.mT,
    "alias": _changes_an_alias,
    "in place": _scales_in_place,
    "no_grad": _partly_without_gradient,
}


@pytest.mark.parametrize("name", FUSED)
def test_what_the_kernel_reproduces_is_fused(name):
    model, stock = custom_pair(FUSED[name])
    assert_trains_right(patch(model), stock)


@pytest.mark.parametrize("name", UNFUSED)
def test_anything_else_builds_the_logits_and_warns(name):
    model, stock = custom_pair(UNFUSED[name])
    with pytest.warns(UserWarning, match="builds this model's logits, because the model"):
        assert_trains_right(patch(model), stock, fused=False)
    assert_trains_right(patch(model, keep_logits=True), stock, fused=False)


def test_a_forward_that_is_set_on_the_instance_may_test_the_type_too():
    model, stock = custom_pair(FUSED["tests the type"])
    model.forward, model.take_loss = model.forward, model.take_loss
    model.__class__ = LlamaForCausalLM
    assert_trains_right(patch(model), stock)


_BIAS = torch.linspace(-1, 1, 80, dtype=torch.float64)
UNPADDED = {
    "slice": lambda z: z[..., :67],
    "no ellipsis": lambda z: z[:, :, :-13],
    "biases around it": lambda z: (z / 2 + _BIAS)[..., :70][:, :, 0:67, ...] + _BIAS[:67],
    "after a softcap": lambda z: (z.tanh() * 2)[..., :67],
}


@pytest.mark.parametrize("name", UNPADDED)
def test_a_slice_of_a_padded_vocabulary_is_fused(name):
    model, stock = custom_pair(UNPADDED[name], vocab_size=80)
    model.lm_head.bias, stock.lm_head.bias = (nn.Parameter(_BIAS.flip(0)) for _ in range(2))
    assert_trains_right(patch(model), stock)


def test_a_widening_cast_is_fused():
    model, _ = custom_pair(lambda z: z.float() / 2, dtype=torch.bfloat16)
    tokens, labels = make_batch()
    expected = loss_of(model(tokens).logits.double(), labels)
    output = patch(model)(tokens, labels=labels)
    assert output.logits is None
    assert output.loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_hidden_states_may_change_after_the_head():
    def finish(model, hidden):
        logits = model.lm_head(hidden)
        hidden.zero_()
        return logits

    model, stock = custom_pair(finish=finish)
    for each in (model, stock):
        each.lm_head.requires_grad_(False)  # or autograd would object
    assert_trains_right(patch(model), stock)


def test_a_model_that_uses_the_weight_itself():
    model, stock = custom_pair(finish=lambda model, hidden: hidden @ model.lm_head.weight.T)
    with pytest.warns(UserWarning, match="does not call its head"):
        assert_trains_right(patch(model), stock, fused=False)


def test_logits_that_are_used_again_after_the_loss():
    class Penalised(Custom):
        def take_loss(self, logits, labels):
            return super().take_loss(logits, labels) + logits.logsumexp(-1).square().mean()

    model, stock = custom_pair(lambda z: z / 2, kind=Penalised)
    tokens, labels = make_batch()
    with pytest.warns(UserWarning, match="applies logsumexp"):
        loss = patch(model)(tokens, labels=labels).loss
    logits = stock(tokens).logits
    expected = loss_of(logits, labels) + logits.logsumexp(-1).square().mean()
    assert_same_training(model, loss, stock, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_head(reentrant):
    def finish(model, hidden):
        return checkpoint(model.lm_head, hidden, use_reentrant=reentrant)

    model, stock = custom_pair(finish=finish)
    with pytest.warns(UserWarning, match="does not call its head") if reentrant else nullcontext():
        assert_trains_right(patch(model), stock, fused=not reentrant)


@pytest.mark.slow
def test_compiled_with_a_graph_break_and_a_fallback():
    def change(z):
        halved = z / 2
        torch._dynamo.graph_break()
        return _changes_an_alias(halved)

    torch.compiler.reset()
    model, stock = custom_pair(change)
    for each in (model, stock):
        del each.model.layers[0]  # it would only take time to trace
    with pytest.warns(UserWarning, match="builds this model's logits"):
        assert_trains_right(torch.compile(patch(model), backend="eager"), stock, fused=False)


@pytest.mark.slow
def test_compiled_code_that_the_compiler_puts_straight_into_its_graph():
    class Own(Custom):
        def take_loss(self, logits, labels):
            return nn.CrossEntropyLoss()(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    torch.compiler.reset()
    model, stock = custom_pair(lambda z: F.tanh(FUSED["tests the type"](z)), kind=Own)
    for each in (model, stock):
        del each.model.layers[0]
    assert_trains_right(torch.compile(patch(model), backend="aot_eager"), stock)


@pytest.mark.parametrize("use", ["computes", "already built", "only changes the gradient"])
def test_a_custom_function_on_the_logits_never_loses_their_gradient(use):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, z: z if "only" in use else z * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    model, stock = custom_pair(
        lambda z: z.sin() + Double.apply(z) if "built" in use else Double.apply(z)
    )
    with pytest.raises(RuntimeError, match="keep_logits=True"):
        assert_trains_right(patch(model), stock)
    assert_trains_right(patch(model, keep_logits=True), stock, fused=False)


def test_two_softcaps():
    model, stock = make_pair("gemma2")
    with pytest.warns(UserWarning, match="softcap of its own"):
        assert_trains_right(patch(model, softcap=0.7), stock, fused=False, softcap=0.7)


def test_a_weight_that_is_a_tensor_subclass_as_quantised_ones_are():
    model, (tokens, labels) = make_model(), make_batch()
    expected, weight = expected_loss(model, tokens, labels), model.lm_head.weight.detach()
    model.lm_head.weight = nn.Parameter(TwoTensor(weight, weight.clone()), requires_grad=False)
    with pytest.warns(UserWarning, match="weight is a TwoTensor"):
        assert_close(patch(model)(tokens, labels=labels).loss.a, expected)


def test_a_parametrised_head_is_fused():
    model, stock = make_pair()
    for each in (model, stock):
        nn.utils.parametrizations.weight_norm(each.lm_head)
    assert_trains_right(patch(model), stock)


def test_going_round_the_patched_forward_still_gives_rjm():
    model, stock = make_pair()
    tokens, labels = make_batch()
    loss = type(model).forward(patch(model), tokens, labels=labels).loss
    assert_same_training(model, loss, stock, expected_loss(stock, tokens, labels))


def test_a_model_that_calls_cross_entropy_itself_keeps_its_own_alignment():
    model, stock = make_pair("bart")
    tokens, labels = make_batch()
    output = patch(model, q=0.3)(tokens, labels=labels)
    loss = output.loss
    assert output.logits is None
    unshifted = loss_and_nll(stock(tokens).logits.flatten(0, 1), labels.flatten(), q=0.3)[0]
    assert_same_training(model, loss, stock, unshifted)


@pytest.mark.parametrize(
    "own",
    [
        lambda z, y: F.nll_loss(z.log_softmax(1), y),
        lambda z, y: F.cross_entropy(z, y, reduction="sum"),
        lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
        lambda z, y: F.cross_entropy(z.T[None], y[None]),
        lambda z, y: F.cross_entropy(z, y) + F.cross_entropy(z, y),
    ],
)
def test_a_loss_that_cannot_be_replaced_is_refused(own):
    model = make_model("bart")
    stock_forward = model.forward
    model.forward = lambda x, labels: own(stock_forward(x).logits[0], labels[0])
    tokens, labels = make_batch()
    with pytest.raises(RuntimeError, match="rjm_loss on its logits"):
        patch(model, keep_logits=True)(tokens, labels=labels)
