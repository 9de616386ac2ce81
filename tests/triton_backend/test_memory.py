"""What the compiled kernels touch: their traffic and launches, and their bounds on bad targets."""

import pytest
import torch

from rjm_fast._losses.loss import Extras

from ..problems import problem_of, run_backward, run_forward, run_step
from ..reference import assert_close, expect
from ..subjects.subject import assert_same
from . import forms
from .forms import CASES, each_case

pytestmark = list(forms.EMULATED.marks)


@pytest.fixture
def kernel(monkeypatch):
    driver = forms.drive(forms.EMULATED, monkeypatch)
    # As on a GPU, where nothing checks the targets beforehand.
    monkeypatch.setattr(driver.backend, "checks_targets", True)
    return driver


@each_case
def test_traffic_and_launches(kernel, case):
    """With sample weights and a grad_output other than 1: neither may cost a pass."""
    backend, (logits, target, _) = kernel.backend, case.make()
    problem = problem_of(logits, target.clamp(min=0), sample_weight=torch.rand(target.shape) + 1)
    grad = torch.empty_like(logits)
    guess, (steady, changed) = 0.25, torch.tensor([0.25, 1024.0])
    state = run_step(backend, problem, grad, guess).state
    assert_passes(backend, logits, case.reads, 1)
    assert len(backend.runs) <= 2
    for grad_output, passes in [(steady, 0), (changed, 1)]:
        run_backward(backend, problem, state, None, grad, grad_output, guess)
        assert_passes(backend, logits, passes, passes)
        assert len(backend.runs) == 1


def assert_passes(backend, logits, reads, writes):
    # The target's logit and a row's edges go singly, and several threads read each.
    traffic = backend.traffic("logits")
    assert round((traffic.read_in_vectors or traffic.read) / logits.nbytes) == reads
    assert backend.traffic("grad").written == writes * logits.nbytes


def test_a_small_batch_is_one_launch(kernel):
    kernel.step(torch.randn(20, 6), torch.randint(6, (20,)))
    assert [run.name for run in kernel.backend.runs] == ["held"]


@pytest.mark.parametrize(("name", "masked"), [("streamed", [1, 2]), ("split_k", [1])])
def test_long_masked_rows_are_read_only_for_an_extra(kernel, name, masked):
    logits, target, _ = CASES[name].make()  # row 2 is ignored
    weights, grad = torch.ones(target.shape), torch.full_like(logits, torch.nan)
    weights[1] = 0
    problem = problem_of(logits, target, sample_weight=weights)
    run_step(kernel.backend, problem, grad)
    assert round(kernel.backend.traffic("logits").read_in_vectors / logits[0].nbytes) == 2
    assert not grad[masked].any()
    row_loss = run_forward(kernel.backend, problem, Extras(row_loss=True)).row_loss
    assert_close(row_loss, expect(logits, target, reduction="none").loss)


@each_case
def test_targets_out_of_range_in_place(kernel, case):
    logits, target, options = case.make("weight")
    bad = torch.zeros_like(target, dtype=torch.bool)
    values = [case.shape[1], 2**32 + 1, -1, -(2**63), 2**63 - 1][: target.numel() - 1]
    bad.view(-1)[1 : 1 + len(values)] = True
    counted = ~bad & (target != -100)
    # Each counts with weight 1.
    divisor = options["weight"][target[counted]].sum() + bad.sum()
    expected = expect(logits, target.masked_fill(bad, -100), normalizer=divisor, **options).grad
    target[bad] = torch.tensor(values)

    loss, grad = kernel.step(logits, target, out=logits, **options)
    assert loss.isnan()
    assert_close(grad, expected.masked_fill(bad.unsqueeze(1), torch.nan))


def test_only_a_bad_target_s_row_has_a_nan_loss(kernel):
    """A sample weight of 0 does not hide it."""
    logits, target, _ = CASES["held"].make()
    weights = torch.ones(target.shape)
    weights[4] = 0
    problem = problem_of(logits, target, sample_weight=weights, reduce=False, divisor=1.0)
    good = run_forward(kernel.backend, problem).loss
    target[3:5], good[3:5] = 100, torch.nan
    assert_same(run_forward(kernel.backend, problem).loss, good)


@pytest.mark.parametrize("name", ["held_peeled", "held_across", "streamed"])
def test_backward_after_the_targets_have_left_their_range(kernel, name):
    logits, target, options = CASES[name].make("everything")
    problem, grad = problem_of(logits, target, **options), torch.empty_like(logits)
    state = run_forward(kernel.backend, problem).state
    expected = expect(logits, target, **options).grad
    target.view(-1)[:2] = torch.tensor([2**32 + 1, -7])
    run_backward(kernel.backend, problem, state, None, grad, 1.0)
    bad = (target == 2**32 + 1) | (target == -7)
    assert_close(grad, expected.masked_fill(bad.unsqueeze(1), torch.nan))
