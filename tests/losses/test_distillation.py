"""`distillation_loss` as users call it, and the formula behind its higher derivatives."""

import functools

import pytest
import torch
import torch.nn.functional as F

from rjm_fast import distillation_loss, rjm_loss

from ..reference import assert_close
from . import reference
from .test_distillation_kernels import each_divergence, models


def check(function, z, t, **options):
    """Hold a function with the public signature to float64."""
    exact, slope = reference.distillation_and_gradient(z, t, 0.75, **options)
    leaf = z.detach().requires_grad_()
    loss = function(leaf, t, **options)
    assert loss.dtype is torch.promote_types(z.dtype, torch.float32)
    assert_close(loss, exact, "loss")
    assert_close(torch.autograd.grad(0.75 * loss.sum(), leaf)[0], slope, "gradient")


def by_formula(z, t, **options):
    return torch.func.vmap(lambda each: distillation_loss(each, t, **options))(z[None])[0]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((9,), -1), ((9, 4), 0), ((2, 5, 9), -1), ((2, 9, 3, 4), 1), ((2, 3, 9, 4), 2)],
    ids=str,
)
def test_every_class_dimension_and_reduction(backend, reduction, shape, dim):
    function = functools.partial(distillation_loss, backend=backend.name)
    with torch.device(backend.device):
        z, t = models(shape)
        weight = torch.randn_like(z.select(dim, 0))
    options = {"q": 0.5, "dim": dim, "reduction": reduction, "temperature": 2}
    check(function, z, t, **options)
    check(function, z, t, mask=weight > weight.mean() - 0.1, sample_weight=weight.half(), **options)


def test_the_familiar_losses_are_members():
    z, t = models((6, 11), torch.float64)
    log_p, log_y = z.log_softmax(1), t.log_softmax(1)
    kl = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
    assert_close(distillation_loss(z, t), kl(log_p, log_y))
    assert_close(distillation_loss(z, t, q=1), kl(log_y, log_p))
    hellinger = ((log_p / 2).exp() - (log_y / 2).exp()).square().sum(1).mean()
    assert_close(distillation_loss(z, t, q=0.5), 2 * hellinger)
    labels = t.argmax(1)
    one_hot = F.one_hot(labels, 11).log()
    assert_close(distillation_loss(z, one_hot, q=0.5), 4 * rjm_loss(z, labels))


@each_divergence
def test_training_ends_at_the_teacher(divergence):
    t, z = torch.randn(1, 5, dtype=torch.float64), torch.zeros(1, 5, dtype=torch.float64)
    optimizer = torch.optim.LBFGS([z.requires_grad_()], max_iter=60, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = distillation_loss(z, t, **divergence)
        loss.backward()
        return loss

    optimizer.step(closure)
    assert (z.softmax(1) - t.softmax(1)).abs().max() < 1e-3


def test_the_weights_get_gradients_and_the_teacher_none(backend):
    with torch.device(backend.device):
        z, t = (x.requires_grad_() for x in models((6, 11)))
        weight = torch.tensor([1.0, 0, -2, 3, 1, 1], requires_grad=True)
        options = {"mask": torch.arange(6) != 4, "jsd_beta": 0.5}
    distillation_loss(z, t, sample_weight=weight, backend=backend.name, **options).backward()
    rows = reference.distillation(z.detach().cpu().double(), t, reduction="none", **options)
    assert_close(weight.grad, rows / 5)
    assert t.grad is None and not distillation_loss(z.detach(), t).requires_grad


def test_a_teacher_that_ran_in_inference_mode():
    with torch.inference_mode():
        t = torch.randn(4, 7)
    check(distillation_loss, torch.randn(4, 7), t)


@pytest.mark.parametrize("function", [distillation_loss, by_formula])
def test_with_nothing_to_count_the_mean_is_nan_and_the_gradient_zero(function):
    z, t = (x.requires_grad_() for x in models((3, 4)))
    for options in ({"mask": torch.zeros(3, dtype=torch.bool)}, {"normalizer": 0}):
        loss = function(z, t, **options)
        assert loss.isnan() and not torch.autograd.grad(loss, z)[0].any()
    assert function(z[:0], t[:0]).isnan() and function(z[:0], t[:0], reduction="sum") == 0
    assert function(z[:0, :0], t[:0, :0], reduction="none").shape == (0,)


@each_divergence
def test_the_formula_holds_in_the_hard_cases(divergence):
    z, t = models((6, 10))
    z[:, 1] = t[:, 1] = -torch.inf
    mask, weight = torch.arange(6) != 2, torch.tensor([1.0, 2, torch.nan, 0, -1, 1])
    z[2], t[3] = torch.nan, torch.nan
    check(by_formula, z, t, mask=mask, sample_weight=weight, temperature=0.7, **divergence)
    z, t = torch.randn(2, 6, 10)
    check(by_formula, z.index_fill(1, torch.tensor(0), -torch.inf), t, **divergence)
    if divergence.get("q") != 1:
        check(by_formula, z, t.index_fill(1, torch.tensor(0), -torch.inf), **divergence)
    for student_peak, teacher_peak in ((3, 3), (3, 5)):
        peaks = (F.one_hot(torch.tensor(at), 10) for at in (student_peak, teacher_peak))
        check(by_formula, z + 21 * next(peaks), t + 18 * next(peaks), **divergence)
    assert (by_formula(t + 1e-7 * z, t, reduction="none", **divergence) >= 0).all()


@each_divergence
def test_second_derivatives_also_at_the_teacher(divergence):
    z, t = models((2, 5), torch.float64)
    weight = torch.tensor([0.0, 2.0], dtype=torch.float64)
    for point in (z, t):
        hessian, exact = (
            torch.autograd.functional.hessian(
                lambda z, w, f=f: f(z, t, sample_weight=w, **divergence), (point, weight)
            )
            for f in (distillation_loss, reference.distillation)
        )
        assert_close(hessian[0][0], exact[0][0])
        torch.testing.assert_close(hessian[0][1], exact[0][1], rtol=1e-10, atol=1e-14)
    function = functools.partial(distillation_loss, teacher_logits=t, **divergence)
    slope = reference.distillation_and_gradient(z, t, **divergence)[1]
    assert_close(torch.func.jvp(function, (z,), (t,))[1], (slope * t).sum())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"teacher_logits": torch.ones(4, 5)}, ValueError, "teacher_logits .* has 5 and input 3"),
        ({"teacher_logits": torch.ones(2, 3)}, ValueError, r"input's shape, \(4, 3\), got \(2, 3"),
        ({"teacher_logits": torch.ones(4, 3).long()}, TypeError, "teacher_logits must be float"),
        ({"teacher_logits": None}, TypeError, "teacher_logits must be a tensor"),
        ({"teacher_logits": torch.ones(4, 3, device="meta")}, ValueError, "on input's device"),
        ({"input": torch.ones(())}, ValueError, "input must have a dimension of classes"),
        ({"input": torch.ones(2, 4, 3)}, ValueError, "dim must say which of input's 3"),
        ({"dim": 2}, ValueError, "dim must be from -2 to 1"),
        ({"dim": 1.0}, TypeError, "dim must be an integer"),
        ({"q": 1.5}, ValueError, r"q must be in \[0, 1\]"),
        ({"q": torch.tensor(-1.0)}, ValueError, r"q must be in \[0, 1\]"),
        ({"q": 0.5, "jsd_beta": 0.5}, ValueError, "q and jsd_beta each choose"),
        ({"jsd_beta": 1}, ValueError, "jsd_beta must be above 0 and below 1.*q=1"),
        ({"jsd_beta": "0.5"}, TypeError, "jsd_beta must be a number"),
        ({"jsd_beta": torch.tensor(1.0)}, ValueError, "jsd_beta must be above 0 and below 1"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": 1e-40}, ValueError, "temperature must be between"),
        ({"mask": torch.ones(4).long()}, TypeError, "mask must be boolean"),
        ({"mask": torch.ones(4, 3).bool()}, ValueError, r"mask must have .* shape \(4,\)"),
        ({"sample_weight": torch.ones(3)}, ValueError, "sample_weight must have one value"),
        ({"normalizer": 2, "reduction": "sum"}, ValueError, "normalizer needs reduction='mean'"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"input": torch.ones(4, 3), "teacher_logits": torch.ones(4, 3), **changes}
    with pytest.raises(error, match=message):
        distillation_loss(**arguments)


def test_jsd_beta_may_be_a_tensor():
    z, t = torch.randn(2, 5, 7)
    loss = distillation_loss(z, t, jsd_beta=torch.tensor(0.25))
    assert_close(loss, reference.distillation(z.double(), t, dim=1, jsd_beta=0.25))
