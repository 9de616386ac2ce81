"""A `logit_scale` that requires a gradient gets the right one, in every function that takes it."""

import pytest
import torch
import torch.nn.functional as F

import rjm_fast

from ..losses.reference import divergence
from ..reference import assert_close, relative_error
from . import reference
from .reference import assert_matches, layer, log_softmax, logits_of, slots, teacher

ROWS, CLASSES = 6, 30
TARGET = torch.tensor([0, 1, -100, 3, 4, 5])


def nll(logits, scale, softcap=None):
    return F.nll_loss(log_softmax(logits, scale, softcap), TARGET)


def masked_logits():
    logits = torch.randn(ROWS, CLASSES)
    logits[:, -1] = -torch.inf
    return logits


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("name", ["cross_entropy", "log_prob", "ids", "top-k"])
def test_on_logits(name, softcap):
    targets, cache = slots((ROWS,), 3, CLASSES - 1), teacher((ROWS,), 3, CLASSES - 1)
    ours, exact = {
        "cross_entropy": (
            lambda x, **given: rjm_fast.cross_entropy(x, TARGET, **given),
            lambda x, logit_scale, softcap: nll(x, logit_scale, softcap),
        ),
        "log_prob": (
            lambda x, **given: rjm_fast.log_prob_and_entropy(x, TARGET, **given).entropy,
            lambda x, **given: reference.log_probs_and_entropy(x, TARGET[:, None], **given)[1],
        ),
        "ids": (
            lambda x, **given: tuple(rjm_fast.log_prob_and_entropy(x, targets, **given)),
            lambda x, **given: reference.log_probs_and_entropy(x, targets, **given),
        ),
        "top-k": (
            lambda x, **given: rjm_fast.topk_distillation_loss(x, *cache, **given),
            lambda x, **given: reference.topk_distillation(x, *cache, **given),
        ),
    }[name]
    assert_matches(
        lambda x, scale: ours(x, logit_scale=scale, softcap=softcap),
        lambda x, scale: exact(x, logit_scale=scale, softcap=softcap),
        [masked_logits(), torch.tensor(1.7)],
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_it_scales_the_bias_and_the_finite_offsets(compiled):
    ids, values = slots((ROWS,), 3, CLASSES - 6, unused=-7) + 6, torch.randn(ROWS, 3)
    values[4, 0] = -torch.inf

    def ours(hidden, matrix, bias, values, log_scale):
        given = {"linear_bias": bias, "logit_offsets": (ids, values)}
        return rjm_fast.linear_cross_entropy(
            hidden, matrix, TARGET, logit_scale=log_scale.exp(), **given
        )

    def exact(hidden, matrix, bias, values, log_scale):
        return nll(logits_of(hidden, matrix, bias, (ids, values)), log_scale.exp())

    torch.compiler.reset()
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    assert_matches(ours, exact, [*layer((ROWS,), 4, CLASSES), values, torch.tensor(0.4)])


def test_a_distillation_head_scales_only_the_student():
    taught = layer((ROWS,), 3, CLASSES)[:2]
    log_y = logits_of(*taught).double().log_softmax(-1)
    assert_matches(
        lambda x, w, scale: rjm_fast.linear_distillation_loss(x, w, *taught, logit_scale=scale),
        lambda x, w, scale: divergence(log_softmax(logits_of(x, w), scale), log_y, -1).mean(),
        [*layer((ROWS,), 4, CLASSES)[:2], torch.tensor(0.6)],
    )


def test_it_changes_no_value_and_sums_its_gradient_in_float32():
    logits, scale = masked_logits().half(), torch.tensor(1.7, requires_grad=True)
    logits[2] = torch.nan  # in the ignored row
    loss = rjm_fast.cross_entropy(logits, TARGET, logit_scale=scale)
    assert torch.equal(loss, rjm_fast.cross_entropy(logits, TARGET, logit_scale=scale.item()))
    wide = scale.detach().double().requires_grad_()
    (exact,) = torch.autograd.grad(nll(logits.double().nan_to_num(0, 0, -torch.inf), wide), wide)
    grad = torch.autograd.grad(loss * 2**16, scale)[0] / 2**16  # beyond float16's range
    assert relative_error(grad, exact) < 2 * torch.finfo(torch.float16).eps


def test_other_derivatives():
    logits, scale = masked_logits().double(), torch.tensor(1.7).double()

    def loss(scale):
        return rjm_fast.cross_entropy(logits, TARGET, logit_scale=scale)

    for transform in (torch.func.grad, torch.func.jacfwd):
        assert_close(transform(loss)(scale), transform(lambda s: nll(logits, s))(scale))
    assert torch.autograd.gradgradcheck(loss, (scale.requires_grad_(),))


def test_a_module_holds_it_as_a_parameter():
    logits = masked_logits()
    module = rjm_fast.CrossEntropyLoss(logit_scale=torch.nn.Parameter(torch.tensor(2.0)))
    module(logits, TARGET).backward()
    wide = torch.tensor(2.0).double().requires_grad_()
    assert_close(module.logit_scale.grad, torch.autograd.grad(nll(logits.double(), wide), wide)[0])
    assert list(module.state_dict()) == ["logit_scale"]
    with torch.no_grad():
        assert_close(module(logits, TARGET), nll(logits.double(), wide))


def test_functions_without_a_gradient_take_it_too():
    scale, (hidden, matrix, _) = torch.tensor(2.0, requires_grad=True), layer((ROWS,), 4, CLASSES)
    for function in (
        lambda s: rjm_fast.linear_topk(hidden, matrix, 2, logit_scale=s).log_probs,
        lambda s: rjm_fast.rjm_loss_and_grad(hidden @ matrix.T, TARGET, logit_scale=s)[1],
    ):
        assert torch.equal(function(scale), function(2.0))
