"""Conformance on every form of kernel, which the shared shapes would reach only at great size."""

import pytest
import torch

from rjm_fast._backends.triton import scaling, softmax

from ..conformance import test_contract, test_extremes, test_values
from ..problems import problem_of, run_backward, run_forward, run_step
from ..reference import assert_close, expect
from ..samples import OPTIONS, make_case
from .forms import CASES, describe, each_case

# Forms that combine partials, where masks, NaN and ties each need care of their own.
COMBINING = ["held_peeled", "streamed", "streamed_across", "split_k", "split_k_across"]
combining = pytest.mark.parametrize(
    "shape", [CASES[name].shape for name in COMBINING], ids=COMBINING
)


@each_case
def test_each_form_is_reached_and_right(small, case):
    logits, target, _ = case.make(device=small.device)
    small.check(logits, target, weight=torch.rand(case.shape[1], device=small.device))
    assert describe(small.schedules[0]) == case.form


@combining
@pytest.mark.parametrize("name", ["everything", "everything_probabilities"])
def test_every_option_and_extra_in_place(small, shape, name):
    logits, target, options = make_case(shape, options=OPTIONS[name], device=small.device)
    row_losses = expect(logits, target, **{**options, "reduction": "none"}).loss
    options["sample_weight"] = test_contract.weights_with_zeros(logits)
    expected = expect(logits, target, -2.5, **options)
    problem = test_contract.problem_of(logits, target, **options)
    result = run_step(small.backend, problem, logits, -2.5, test_contract.EVERY_EXTRA)
    assert_close(result.loss, expected.loss)
    assert_close(logits, expected.grad)
    assert_close(result.entropy, expected.entropy)
    assert_close(result.row_loss, row_losses)


@combining
def test_the_single_step_and_backward_give_the_same_bits(small, shape):
    logits, target, _ = make_case(shape, device=small.device)
    weights = test_contract.weights_with_zeros(logits)
    logits.masked_fill_((weights == 0).unsqueeze(1), torch.nan)
    test_contract.check_stages(small, logits, target, sample_weight=weights, q=0.0)


@pytest.mark.parametrize("name", ["streamed", "split_k"])
@pytest.mark.parametrize(("dtype", "q"), [(torch.float32, 1e-50), (torch.float64, 5e-324)], ids=str)
def test_a_subnormal_q_is_not_zero(small, name, dtype, q):
    """Only a masked target tells the two apart. The scale makes their product underflow."""
    logits, target, _ = CASES[name].make(dtype=dtype, device=small.device)
    logits[0, :200], target[0] = -torch.inf, 1
    options = {"label_smoothing": 0.1, "reduction": "none"}
    problem = test_contract.problem_of(logits * 1e20, target, q=q, logit_scale=1e-20, **options)
    losses = run_forward(small.backend, problem).loss
    assert 1e37 < losses[0] < torch.inf
    assert_close(losses[1:], expect(logits[1:], target[1:], q=0, **options).loss)


@combining
def test_the_maximum_among_masks_ties_and_nan(small, shape):
    """Probability targets make the prediction the pivot, so a wrong one spoils the gradient too."""
    logits, _, _ = make_case(shape, device=small.device)
    target = logits.flip(1).softmax(1)
    logits = logits.clamp(max=2.0)
    logits[0, : shape[1] * 2 // 3] = -torch.inf
    poisoned = logits.movedim(1, -1)[(-1,) * (len(shape) - 1)]
    poisoned[1], poisoned[-4], poisoned[-1] = torch.inf, torch.nan, torch.nan
    options = {"reduction": "none", "label_smoothing": 0.1}
    problem, grad = test_contract.problem_of(logits, target, **options), torch.empty_like(logits)
    result = run_step(small.backend, problem, grad, extras=test_contract.EVERY_EXTRA)
    expected = expect(logits, target, **options)
    assert_close(result.loss, expected.loss)
    assert_close(grad, expected.grad)
    assert_close(result.nll, expected.nll)
    assert_close(result.entropy, expected.entropy)
    assert torch.equal(result.prediction.cpu(), expected.prediction)


@pytest.mark.parametrize("name", ["streamed", "split_k"])
def test_ignored_rows_that_are_never_read(small, name):
    shape = CASES[name].shape
    test_extremes.test_an_ignored_row_is_zero_whatever_it_holds(small, shape, "default", torch.nan)


@pytest.mark.parametrize("shape", [(3, 300), (2, 601), (1, 26, 36)], ids=str)
def test_sums_of_a_long_shard(small, shape):
    test_values.test_sums_of_a_shard(small, shape, "everything")


def test_smoothing_that_a_tensor_turns_on_and_off(small):
    logits, target, _ = CASES["narrow"].make(device=small.device)
    for value in (0.0, 0.25, 0.0):
        loss = small.loss(logits, target, label_smoothing=torch.tensor(value))
        assert_close(loss, expect(logits, target, label_smoothing=value).loss)


def test_the_sums_over_rows_loop_and_are_shared_out(small, monkeypatch):
    monkeypatch.setattr(softmax, "_ROWS_PER_COUNTER", 300)
    monkeypatch.setattr(softmax, "_COUNTER_THREADS", 64)
    logits, target, options = make_case((600, 3), options={"weight": True}, device=small.device)
    loss, grad = small.step(logits, target, **options)
    expected = expect(logits, target, **options)
    assert_close(loss, expected.loss)
    assert_close(grad, expected.grad)


def test_the_losses_of_more_tiles_than_one_step_adds(small):
    logits, target, _ = make_case((2600, 100), device=small.device)
    assert_close(small.loss(logits, target), expect(logits, target).loss)
    assert small.schedules[0].grid.tiles > 8 * small.schedules[0].spec.threads


@pytest.mark.parametrize(("guess", "value"), [(1.0, 3.0), (0.0, -0.0), (torch.nan, 3.0)])
def test_a_guess_that_cannot_stand(small, guess, value, monkeypatch):
    monkeypatch.setattr(scaling, "_IDLE_PROGRAMS_PER_PROCESSOR", 1)  # so that programs loop
    logits, target, _ = CASES["streamed"].make(device=small.device)
    problem, grad = problem_of(logits, target), torch.full_like(logits, 7.0)
    state = run_forward(small.backend, problem).state
    grad_output = torch.tensor(value, device=small.device)
    run_backward(small.backend, problem, state, None, grad, grad_output, guess)
    assert_close(grad, expect(logits, target, value).grad)
