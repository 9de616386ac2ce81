"""Cross entropy, sample weights and the full statistics, on every public backend."""

import pytest
import torch
import torch.nn.functional as F

import rjm_fast
from rjm_fast._backends.interface import Stage

from ..linear.cases import make_head
from ..reference import assert_close, expect, loss_and_nll
from ..samples import OPTIONS, make_case


def with_gradient(function, logits, *arguments, **options):
    leaf = logits.detach().requires_grad_()
    loss = function(leaf, *arguments, **options)
    return loss.detach(), torch.autograd.grad(loss.sum() * 0.3, leaf)[0]


@pytest.mark.parametrize("shape", [(9,), (12, 9), (2, 9, 3, 2)], ids=str)
@pytest.mark.parametrize("name", ["default", "sum", "none", "weight", "smoothing", "probabilities"])
def test_cross_entropy_is_torchs(backend, shape, name):
    logits, target, options = make_case(shape, torch.float64, OPTIONS[name], backend.device)
    ours = with_gradient(rjm_fast.cross_entropy, logits, target, backend=backend.name, **options)
    theirs = with_gradient(F.cross_entropy, logits, target, **options)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected)


def test_cross_entropy_takes_torchs_positions_and_masked_targets(backend):
    logits, target, options = make_case((12, 9), torch.float64, OPTIONS["weight"], backend.device)
    logits[0, target[0]] = -torch.inf
    arguments = (target.clamp(min=0), options["weight"], None, 0, None, "none", 0.0)
    ours = with_gradient(rjm_fast.cross_entropy, logits, *arguments, backend=backend.name)
    theirs = with_gradient(F.cross_entropy, logits, *arguments)
    assert theirs[0][0] == torch.inf
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected)
    with pytest.raises(TypeError, match="unexpected keyword argument 'q'"):
        rjm_fast.cross_entropy(logits, target, q=0.1)


@pytest.mark.parametrize("name", ["none", "weight", "smoothing", "probabilities"])
def test_linear_cross_entropy_is_torchs(backend, name):
    case = make_head((21,), dtype=torch.float64, options=OPTIONS[name], device=backend.device)
    hidden, matrix, bias, target, options = case
    ours = rjm_fast.linear_cross_entropy(
        hidden, matrix, target, linear_bias=bias, backend=backend.name, **options
    )
    theirs = F.cross_entropy(F.linear(*case.inputs), target, **options)
    assert_close(ours, theirs)
    grads = (torch.autograd.grad(loss.square().sum(), case.inputs) for loss in (ours, theirs))
    for actual, expected in zip(*grads, strict=True):
        assert_close(actual, expected)


def test_sample_weights_keep_the_single_step(backend):
    logits, target, options = make_case((12, 9), options=OPTIONS["weighted_tokens"])
    weights = options.pop("sample_weight").half().to(backend.device)
    logits, target = logits.to(backend.device).requires_grad_(), target.to(backend.device)
    loss = rjm_fast.RJMLoss(backend=backend.name)(logits, target, sample_weight=weights)
    assert backend.launches == [Stage.STEP]
    loss.backward()
    assert_close(logits.grad, expect(logits, target, sample_weight=weights).grad)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("head", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_gradient_of_sample_weights(backend, compiled, head, reduction):
    case = make_head((21,), options=OPTIONS["weighted_tokens"], device=backend.device)
    weights = case.options["sample_weight"].requires_grad_()
    options = {"q": 0.2, "reduction": reduction, "sample_weight": weights}

    def loss(hidden):
        if head:
            return rjm_fast.linear_rjm_loss(
                hidden, case.matrix, case.target, backend=backend.name, **options
            )
        return backend.loss(hidden @ case.matrix.t(), case.target, **options)

    loss(case.hidden)  # a compiled fallback launches nothing
    torch.compiler.reset()
    function = torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss
    exact = loss_and_nll(case.hidden.double() @ case.matrix.double().t(), case.target, **options)[0]
    pair = (function(case.hidden), exact)
    grads = (torch.autograd.grad(each.square().sum(), (weights, case.hidden)) for each in pair)
    for actual, expected in zip(*grads, strict=True):
        assert_close(actual, expected)


def test_sample_weights_to_the_second_order(backend):
    options = {**OPTIONS["everything"], "sample_weight": True}
    logits, target, options = make_case((4, 3), torch.float64, options, backend.device)
    inputs = (logits.requires_grad_(), options.pop("sample_weight").requires_grad_())

    def loss(values, weights):
        return backend.loss(values, target, sample_weight=weights, **options)

    assert torch.autograd.gradcheck(loss, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, inputs)


@pytest.mark.parametrize("head", [False, True])
@pytest.mark.parametrize("name", ["weighted_tokens", "everything", "probabilities"])
def test_all_statistics_leave_out_padding_and_weights(backend, head, name):
    case = make_head(classes=3, options=OPTIONS[name], device=backend.device)
    hidden, matrix, bias, target, options = case
    logits = F.linear(*case.inputs).transpose(1, 2)
    by_class = target.transpose(1, 2) if target.is_floating_point() else target
    given = {**options, "return_stats": "all", "backend": backend.name}
    if head:
        _, stats = rjm_fast.linear_rjm_loss(hidden, matrix, target, linear_bias=bias, **given)
    else:
        _, stats = rjm_fast.rjm_loss(logits, by_class, **given)

    expected = expect(logits, by_class, **options)
    likeliest = (target.argmax(-1) if target.is_floating_point() else target).cpu()
    counted = likeliest != -100
    assert torch.equal(stats.counted.cpu(), counted)
    assert torch.equal(stats.prediction.cpu(), expected.prediction)
    assert_close(stats.entropy, expected.entropy)
    assert_close(stats.perplexity, expected.nll[counted].mean().exp())
    assert_close(stats.accuracy, (expected.prediction == likeliest)[counted].double().mean())
    assert 0 < stats.accuracy < 1 and not any(value.requires_grad for value in stats)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "name", ["softcap", "logit_scale", "q", "ce_weight", "z_loss", "normalizer"]
)
def test_numbers_at_the_edge_of_the_dtype_are_right_or_refused(backend, dtype, name):
    logits, target, _ = make_case((6, 9), dtype, device=backend.device)
    backend.loss(logits, target)
    for value in (1e-46, 1e-40, 1e-30, 1e30, 1e39):
        try:
            loss, grad = backend.loss_and_grad(logits, target, **{name: value})
        except ValueError as error:
            assert name in str(error) and (dtype is torch.float32 or name == "q")  # noqa: PT017
            continue
        expected = expect(logits, target, **{name: value})
        assert_close(loss, expected.loss.to(dtype), f"loss at {value}")
        assert_close(grad, expected.grad.to(dtype), f"gradient at {value}")
