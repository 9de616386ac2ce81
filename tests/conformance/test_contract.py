"""What a backend owes that the public functions hide: extras, guesses and the limit q = 0."""

import math

import pytest
import torch

from rjm_fast._base.layout import real_dtype
from rjm_fast._losses.loss import Extras

from .. import problems
from ..problems import run_backward, run_forward, run_step
from ..reference import assert_close, expect
from ..samples import MAIN_SHAPES, OPTIONS, make_case
from ..subjects.subject import assert_same

EVERY_EXTRA = Extras(stats=True, entropy=True, row_loss=True)


def case(kernel, shape, options=None, dtype=torch.float32):
    shape = shape if len(shape) == 2 else (*shape[:2], math.prod(shape[2:]))
    return make_case(shape, dtype, options, kernel.device)


def problem_of(logits, target, weight=None, sample_weight=None, reduction="mean", **given):
    reduce, divisor = reduction != "none", None if reduction == "mean" else 1.0
    return problems.problem_of(logits, target, weight, sample_weight, reduce, divisor, **given)


def check_stages(kernel, logits, target, **options):
    """Hold the single step to float64, and the other stages to its bits."""
    problem = problem_of(logits, target, **options)
    expected = expect(logits, target, 24.0, **options)
    grad, again = torch.full_like(logits, torch.nan), torch.full_like(logits, torch.nan)
    step = run_step(kernel.backend, problem, grad, 24.0)
    assert_close(step.loss, expected.loss, "loss")
    assert_close(grad, expected.grad, "gradient")

    result = run_forward(kernel.backend, problem)
    run_backward(kernel.backend, problem, result.state, result.prediction, again, 24.0)
    assert_same(result.loss, step.loss)
    assert_same(again, grad)
    return problem, expected


def weights_with_zeros(logits):
    """Return sample weights of both signs, and some zeros."""
    rows = logits[:, 0]
    weights = torch.rand(rows.shape, dtype=real_dtype(logits.dtype)).to(logits.device) + 0.5
    weights.view(-1)[3::7] *= -0.25
    weights.view(-1)[1::4] = 0
    return weights


@pytest.mark.parametrize("shape", [*MAIN_SHAPES, (2, 40001)], ids=str)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("default", torch.bfloat16),
        ("everything", torch.float32),
        ("everything_probabilities", torch.float64),
    ],
    ids=str,
)
def test_sample_weights_and_every_extra(kernel, shape, name, dtype):
    logits, target, options = case(kernel, shape, OPTIONS[name], dtype)
    weights = weights_with_zeros(logits)
    problem, expected = check_stages(kernel, logits, target, sample_weight=weights, **options)
    grad = torch.full_like(logits, torch.nan)
    result = run_step(kernel.backend, problem, grad, 24.0, EVERY_EXTRA)
    assert_close(result.loss, expected.loss, "loss")
    assert_close(grad, expected.grad, "gradient")
    assert_close(result.nll, expected.nll, "nll")
    assert_close(result.entropy, expected.entropy, "entropy")
    assert torch.equal(result.prediction.cpu(), expected.prediction)
    unweighted = expect(logits, target, **{**options, "reduction": "none"})
    assert_close(result.row_loss, unweighted.loss, "row loss")


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
@pytest.mark.parametrize("name", ["default", "none", "probabilities"])
def test_a_row_of_weight_zero_is_masked_whatever_it_holds(kernel, shape, name):
    logits, target, options = case(kernel, shape, OPTIONS[name])
    weights = weights_with_zeros(logits)
    logits.masked_fill_((weights == 0).unsqueeze(1), torch.nan)
    if not target.is_floating_point():
        weights[target == -100] = torch.nan
    _, expected = check_stages(kernel, logits, target, sample_weight=weights, **options)
    assert expected.loss.isfinite().all() and expected.grad.isfinite().all()


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
def test_entropy_of_confident_rows_with_masked_classes(kernel, shape):
    logits, target, _ = case(kernel, shape)
    logits[:, 1], logits[:, 2] = -torch.inf, torch.finfo(torch.float32).min
    logits[1:, -1] += 27
    target[target >= 0] = shape[1] - 1
    target.view(-1)[0] = 1
    result = run_forward(kernel.backend, problem_of(logits, target), EVERY_EXTRA)
    expected = expect(logits, target).entropy
    assert_close(result.entropy[:1], expected[:1], "with a masked target")
    assert_close(result.entropy[1:], expected[1:], "confident")


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
@pytest.mark.parametrize("name", ["default", "smoothing", "everything_probabilities"])
@pytest.mark.parametrize("q", [0.0, 1e-44, 1e-30])
def test_q_down_to_zero(kernel, shape, name, q):
    logits, target, options = case(kernel, shape, OPTIONS[name])
    value = torch.tensor(q, device=kernel.device) if name == "smoothing" else q
    check_stages(kernel, logits, target, **{**options, "q": value})


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
@pytest.mark.parametrize("q", [0.0, 1e-30])
def test_a_masked_target_near_q_zero(kernel, shape, q):
    logits, target, _ = case(kernel, shape)
    target.view(-1)[0], logits[:, 1] = 1, -torch.inf
    _, expected = check_stages(kernel, logits, target, q=q, reduction="none")
    assert expected.loss.view(-1)[0] == (1 / (2 * q) if q else torch.inf)


@pytest.mark.parametrize("shape", [*MAIN_SHAPES, (2, 40001)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_guess_changes_no_bit(kernel, shape, dtype):
    logits, target, _ = case(kernel, shape, dtype=dtype)
    problem = problem_of(logits, target)
    grad_output, wrong = torch.tensor(0.3, device=kernel.device), 1.75
    right, missed = torch.empty_like(logits), torch.empty_like(logits)
    run_step(kernel.backend, problem, right, grad_output)
    state = run_step(kernel.backend, problem, missed, wrong).state
    run_backward(kernel.backend, problem, state, None, missed, grad_output, wrong)
    assert_same(missed, right)

    if kernel.name != "torch":  # which cannot branch on a device's value
        kept = torch.full_like(logits, 5)
        run_backward(kernel.backend, problem, state, None, kept, grad_output.fill_(wrong), wrong)
        assert (kept == 5).all()


@pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)
def test_backward_stays_in_bounds_if_the_targets_have_changed(kernel, shape):
    logits, target, options = case(kernel, shape, OPTIONS["everything"])
    problem, expected = problem_of(logits, target, **options), expect(logits, target, **options)
    state, grad = run_forward(kernel.backend, problem).state, torch.empty_like(logits)
    target.view(-1)[:2] = torch.tensor([2**31 + shape[1], -7])
    if kernel.device == "cpu":
        with pytest.raises(IndexError, match="out of bounds"):
            run_backward(kernel.backend, problem, state, None, grad, 1.0)
    else:
        run_backward(kernel.backend, problem, state, None, grad, 1.0)
        assert_close(grad[-1], expected.grad[-1])
