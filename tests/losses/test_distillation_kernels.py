"""The distillation kernels of every backend, launched directly and held to float64."""

from typing import NamedTuple

import pytest
import torch

from rjm_fast._backends.interface import Launch
from rjm_fast._base.layout import real_dtype
from rjm_fast._losses.distillation import Distillation
from rjm_fast._losses.loss import Result
from rjm_fast._losses.problem import Problem
from rjm_fast._losses.weighting import Weighting

from ..problems import reweighted, run_backward
from ..reference import assert_close, relative_error
from ..subjects.subject import assert_same
from . import reference
from .layouts import layouts

DIVERGENCES = {
    "forward": {"q": 0.0},
    "amari": {"q": 0.3},
    "jeffries-matusita": {"q": 0.5},
    "reverse": {"q": 1.0},
    "jensen-shannon": {"jsd_beta": 0.3},
}
each_divergence = pytest.mark.parametrize("divergence", DIVERGENCES.values(), ids=DIVERGENCES)
# One for each way that a kernel lies over the data: rows side by side, and a row in several blocks.
SHORT, LONG = (19, 10), (3, 2500)


class Results(NamedTuple):
    loss: torch.Tensor
    grad: torch.Tensor
    row_loss: torch.Tensor
    entropy: torch.Tensor


def problem_of(kernel, z, t, mask=None, sample_weight=None, reduction="mean", **given):
    rows = z[:, 0].numel() if mask is None else int(mask.sum())
    divisor = given.pop("normalizer", float(rows)) if reduction == "mean" else 1.0

    def place(x):
        return x.to(kernel.device) if isinstance(x, torch.Tensor) else x

    loss = Distillation(place(t), **{name: place(value) for name, value in given.items()})
    weighting = Weighting(reduction != "none", *map(place, (divisor, mask, sample_weight)))
    return Problem(loss, place(z), weighting)


def step(kernel, problem, grad_output=0.75, grad=None):
    z = problem.logits
    rows = [z.new_empty(z[:, 0].shape, dtype=real_dtype(z.dtype)) for _ in range(3)]
    loss = rows[0].new_empty(()) if problem.weighting.reduce else rows[0]
    grad = torch.empty_like(z) if grad is None else grad
    if isinstance(grad_output, torch.Tensor):
        grad_output = grad_output.to(loss)
    result = Result(loss, row_loss=rows[1], entropy=rows[2])
    kernel.backend.run(Launch(reweighted(problem, grad_output=grad_output), result, grad))
    return Results(loss.cpu(), grad.cpu(), result.row_loss.cpu(), result.entropy.cpu())


def check(kernel, z, t, grad_output=0.75, **options):
    found = step(kernel, problem_of(kernel, z, t, **options), grad_output)
    loss, grad = reference.distillation_and_gradient(z, t, grad_output, dim=1, **options)
    assert_close(found.loss, loss, "loss")
    assert_close(found.grad, grad, "gradient")
    return found


def models(shape, dtype=torch.float32, teacher_dtype=None):
    return (3 * torch.randn(shape)).to(dtype), (2 * torch.randn(shape)).to(teacher_dtype or dtype)


@each_divergence
@pytest.mark.parametrize("shape", [SHORT, LONG], ids=str)
def test_values(kernel, divergence, shape):
    check(kernel, *models(shape), temperature=1.5, **divergence)


@pytest.mark.parametrize(
    ("dtype", "teacher_dtype", "shape", "divergence"),
    [
        (torch.bfloat16, torch.float16, (2, 2504), {"q": 0.0}),
        (torch.float16, torch.float64, SHORT, {"q": 1.0}),
        (torch.float64, torch.bfloat16, SHORT, {"q": 0.3}),
        (torch.float64, torch.float32, LONG, {"jsd_beta": 0.7}),
    ],
    ids=str,
)
def test_each_model_has_a_dtype_of_its_own(kernel, dtype, teacher_dtype, shape, divergence):
    check(kernel, *models(shape, dtype, teacher_dtype), reduction="sum", **divergence)


@pytest.mark.parametrize("shape", [(35, 13), (2, 13, 37), (2, 2083), (1, 530, 33)], ids=str)
def test_each_model_has_strides_of_its_own(kernel, shape):
    z, t = models(shape)
    students, teachers = layouts(z), layouts(t)
    pairs = [*zip(students, teachers, strict=True), (students[3], t), (z, t[:1].expand(shape))]
    for student, teacher in pairs[:: 1 if z.numel() < 10_000 else 3]:
        check(kernel, student, teacher)


def test_a_single_class(kernel):
    found = step(kernel, problem_of(kernel, *models((3, 1)), q=0.5))
    assert not found.loss and not found.grad.any()


@pytest.mark.parametrize(
    ("shape", "divergence"), [(SHORT, {"q": 0.5}), (LONG, {"q": 0.0})], ids=str
)
def test_each_models_scale_and_softcap_with_masked_classes(kernel, divergence, shape):
    z, t = models(shape)
    z[:, 1] = t[:, 1] = -torch.inf
    caps = {"logit_scale": 0.7, "softcap": 4.0, "teacher_logit_scale": 1.3, "teacher_softcap": 9.0}
    found = check(kernel, z, t, temperature=0.8, **caps, **divergence)
    log_p = reference.log_probabilities(z.double(), 1, 0.8, 0.7, 4.0)
    assert_close(found.entropy, -reference.kl(log_p, torch.zeros(())).sum(1), "entropy")
    assert not found.grad[:, 1].any()


@each_divergence
@pytest.mark.parametrize("shape", [SHORT, LONG], ids=str)
def test_classes_that_one_model_masks(kernel, divergence, shape):
    z, t = models(shape)
    holes = torch.rand(shape) < 0.3
    holes[:, 0], holes[:, 1] = True, False
    if divergence.get("q") == 1:  # the loss is infinite, and has no gradient
        found = step(kernel, problem_of(kernel, z, t.masked_fill(holes, -torch.inf), q=1.0))
        assert found.loss == torch.inf
    else:
        check(kernel, z, t.masked_fill(holes, -torch.inf), **divergence)
    check(kernel, z.masked_fill(holes, -torch.inf), t, **divergence)
    lowest = torch.finfo(torch.float32).min
    check(kernel, z.masked_fill(holes, lowest), t.masked_fill(holes, lowest), **divergence)


@each_divergence
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(torch.float32, SHORT), (torch.bfloat16, LONG), (torch.float64, SHORT)],
    ids=str,
)
def test_the_lowest_finite_logit_in_one_model_gives_a_finite_loss(kernel, divergence, dtype, shape):
    masked, other = models(shape, dtype)
    masked[:, 2], other[:, 2] = torch.finfo(dtype).min, 0
    confident = other.clone()
    confident[0, 2] = 14  # most of its mass is on the masked class

    def check_both_ways(other, other_scale=1.0, **options):
        options |= {"reduction": "none", **divergence}
        assert (
            check(kernel, other, masked, logit_scale=other_scale, **options).loss.isfinite().all()
        )
        found = check(kernel, masked, other, teacher_logit_scale=other_scale, **options)
        assert found.loss.isfinite().all()

    check_both_ways(confident)
    check_both_ways(confident, other_scale=0.3)
    if dtype is not torch.float64:  # the log-ratio overflows, and would in the reference too
        check_both_ways(other, temperature=0.8)


@each_divergence
@pytest.mark.parametrize("shape", [SHORT, LONG], ids=str)
def test_confident_models_keep_their_digits(kernel, divergence, shape):
    z, t = torch.randn(2, *shape)
    z[:, 3] += 21
    agreeing, disagreeing = t.clone(), t.clone()
    agreeing[:, 3] += 18
    disagreeing[:, 5] += 22
    for teacher in (agreeing, disagreeing, t):
        found = check(kernel, z, teacher, **divergence)
    log_p = z.double().log_softmax(1)
    assert_close(found.entropy, -(log_p.exp() * log_p).sum(1), "entropy")
    check(kernel, z + 1000, t - 3000, **divergence)


@each_divergence
@pytest.mark.parametrize("shape", [SHORT, LONG], ids=str)
def test_at_and_near_the_teacher(kernel, divergence, shape):
    t = 2 * torch.randn(shape)
    t[1::2, 3:] -= 9  # few classes matter, so that their errors do not average out
    found = step(kernel, problem_of(kernel, t.clone(), t, reduction="none", **divergence))
    assert not found.loss.any() and not found.grad.any()
    check(kernel, t + 0.1 * torch.randn(shape), t, **divergence)
    for distance in (1e-3, 1e-6):
        z, options = t + distance * torch.randn(shape), {"reduction": "none", **divergence}
        found = step(kernel, problem_of(kernel, z, t, **options), 1.0)
        exact, in_torch = (
            reference.distillation_and_gradient(z, t, dtype=dtype, **options)
            for dtype in (torch.float64, torch.float32)
        )
        assert (found.loss >= 0).all() and (found.loss <= 100 * distance**2).all()
        bound = relative_error(in_torch[1], exact[1])
        if (q := divergence.get("q", 1)) < 1:  # written out, the gradient can have more digits
            p, y = z.softmax(1), t.softmax(1)
            overlap = y ** (1 - q) * p**q
            written = (p * overlap.sum(1, keepdim=True) - overlap) / (1 - q) if q else p - y
            bound = min(bound, relative_error(written, exact[1]))
        assert relative_error(found.grad, exact[1]) <= 2 * bound


def test_it_is_continuous_at_the_ends(kernel):
    z, t = models(SHORT)
    for end, near in [(0.0, 1e-300), (0.0, 1e-29), (0.0, 1e-8), (1.0, 1 - 1e-8)]:
        found = step(kernel, problem_of(kernel, z, t, q=near))
        loss, grad = reference.distillation_and_gradient(z, t, 0.75, q=end)
        assert_close(found.loss, loss)
        assert_close(found.grad, grad)
    for q in (0.0, 1e-4, 0.5, 1 - 2**-13, 1.0):
        check(kernel, z, t, q=torch.tensor(q, dtype=torch.float64))
    for beta in (1e-6, 0.5, 1 - 1e-6):
        check(kernel, z, t, jsd_beta=beta)


@pytest.mark.parametrize(
    ("shape", "divergence"),
    [((2, 13, 37), {"q": 0.0}), ((6, 2500), {"q": 0.0}), ((6, 10), {"jsd_beta": 0.9})],
    ids=str,
)
def test_masks_weights_and_a_grad_output_for_each_row(kernel, divergence, shape):
    z, t = models(shape)
    mask, weight = torch.ones_like(z[:, 0], dtype=torch.bool), torch.randn(z[:, 0].shape)
    grad_output = torch.randn(weight.shape)
    mask.view(-1)[[1, 4]], weight.view(-1)[[2, 3]], weight.view(-1)[4] = False, 0, torch.nan
    weight.view(-1)[[0, 5]] = torch.tensor([1.7, -0.4])  # of both signs, but they do not cancel
    z.movedim(1, -1)[~mask] = torch.nan
    rows = reference.distillation(z.double(), t, dim=1, mask=mask, reduction="none", **divergence)
    options = {"mask": mask, "sample_weight": weight, **divergence}
    found = check(kernel, z, t, grad_output, reduction="none", **options)
    assert_close(found.row_loss, rows, "the losses before their weights")
    assert torch.equal(found.entropy == 0, ~mask)

    t.movedim(1, -1)[weight == 0] = torch.inf
    check(kernel, z, t, normalizer=torch.tensor(7.0), **options)
    found = step(kernel, problem_of(kernel, z, t, **options), torch.inf)
    assert not found.grad.movedim(1, -1)[~mask | (weight == 0)].any()
    found = step(kernel, problem_of(kernel, z, t, normalizer=0.0, **options))
    assert found.loss.isnan() and not found.grad.any()


@each_divergence
def test_a_row_without_a_distribution_is_nan_and_no_other(kernel, divergence):
    for classes in (10, 2500):
        z, t = models((7, classes))
        z[0, 4], z[1, 4], z[2] = torch.nan, torch.inf, -torch.inf
        t[3, 4], t[4, 4], t[5] = torch.nan, torch.inf, -torch.inf
        found = step(kernel, problem_of(kernel, z, t, reduction="none", **divergence))
        assert found.loss.isnan().tolist() == [True] * 6 + [False]
        assert found.grad[:6].isnan().any(1).all() and found.grad[6].isfinite().all()


@pytest.mark.parametrize(
    ("shape", "divergence"), [(SHORT, {"q": 0.5}), (LONG, {"q": 0.0})], ids=str
)
def test_every_stage_gives_the_same_bits_also_in_place(kernel, divergence, shape):
    problem = problem_of(kernel, *models(shape), **divergence)
    found, logits = step(kernel, problem, 0.3), problem.logits
    loss, grad, scale = logits.new_empty(()), torch.zeros_like(logits), logits.new_tensor(0.3)
    kernel.backend.run(Launch(problem, Result(loss)))
    assert_same(loss.cpu(), found.loss)
    if kernel.backend.skips_right_guess:
        run_backward(kernel.backend, problem, None, None, grad, scale, guess=float(scale))
        assert not grad.any()
    run_backward(kernel.backend, problem, None, None, grad, scale, guess=0.5)
    assert_same(grad.cpu(), found.grad)
    assert_same(step(kernel, problem, 0.3, grad=logits).grad, found.grad)
