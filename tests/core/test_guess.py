"""The guess of grad_output changes speed alone, and holds one gradient at most."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rjm_fast import rjm_loss, rjm_loss_and_grad
from rjm_fast._backends.interface import Stage
from rjm_fast._base import compat
from rjm_fast._ops import guess

from ..reference import assert_close, expect
from ..samples import DTYPES, LAYOUTS, make_case
from ..subjects.subject import assert_same


@pytest.fixture(params=["host", "device"])
def place(request, monkeypatch):
    """A CPU can also take a GPU's route, on which the kernel judges the guess."""
    if request.param == "device":
        monkeypatch.setattr(guess, "is_on_host", lambda tensor: False)
    return request.param


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_sequence_of_grad_outputs_gives_the_same_bits(backend, place, dtype):
    logits, target, _ = make_case((12, 9), dtype, device=backend.device)
    for scale in (1.0, 0.3, 0.3, 0.3, 0.0, 0.0, 0.3, torch.inf, torch.nan, 512.0, 512.0, 1.0):
        grad = backend.loss_and_grad(logits, target, scale)[1]
        assert_same(grad, backend.step(logits, target, grad_scale=scale)[1])


def test_each_call_keeps_the_value_that_it_guessed(backend, place):
    logits, target, _ = make_case((12, 9), device=backend.device)
    early = [backend.loss(logits.requires_grad_(), target) for _ in range(2)]
    for _ in range(3):
        backend.loss_and_grad(logits, target, 0.3)
    for loss, scale in zip(early, (0.3, 1.0), strict=True):
        assert_close(
            torch.autograd.grad(loss * scale, logits)[0], expect(logits, target, scale).grad
        )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_steady_grad_output_takes_one_visit(backend, dtype, compiled):
    logits, target, _ = make_case((12, 9), dtype, device=backend.device)
    backend.loss(logits, target)
    if not logits.is_cpu or (compiled and backend.name == "torch"):
        pytest.skip("only the host's launches show it")
    torch.compiler.reset()
    loss = torch.compile(rjm_loss, backend="aot_eager") if compiled else rjm_loss
    for scale in (1024.0, 1024.0, 512.0, 512.0, 512.0):
        backend.launches.clear()
        value = loss(logits.requires_grad_(), target, backend=backend.name)
        (grad,) = torch.autograd.grad(value * scale, logits)
        launches = list(backend.launches)
        assert_same(grad, backend.step(logits, target, grad_scale=scale)[1])
    assert launches == [Stage.STEP]


def test_threads_with_scales_of_their_own(place):
    logits, target, _ = make_case((40, 500))

    def train(scale):
        leaf = logits.clone().requires_grad_()
        return [torch.autograd.grad(rjm_loss(leaf, target) * scale, leaf)[0] for _ in range(50)]

    scales = (1.0, 0.3, 7.0, 0.3)
    with ThreadPoolExecutor(len(scales)) as pool:
        for scale, grads in zip(scales, pool.map(train, scales), strict=True):
            assert_same(grads, [rjm_loss_and_grad(logits, target, grad_scale=scale)[1]] * 50)


def test_backward_reads_logits_that_were_laid_out_anew(backend, place):
    logits, target, _ = make_case((12, 9), device=backend.device)
    for scale, layout in ((0.3, "contiguous"), (0.7, "reversed"), (0.2, "stepped")):
        leaf = logits.clone().requires_grad_()
        loss = backend.loss(leaf, target)
        leaf.data = LAYOUTS[layout](logits)
        assert_close(torch.autograd.grad(loss * scale, leaf)[0], expect(logits, target, scale).grad)


def _visits(backend, logits, target, scale):
    backend.launches.clear()
    grad = backend.loss_and_grad(logits, target, scale)[1]
    assert_close(grad, expect(logits, target, scale).grad)
    return list(backend.launches)


def test_a_guess_that_keeps_missing_is_dropped_until_the_value_settles(backend, place):
    logits, target, _ = make_case((12, 200), device=backend.device)
    for step in range(6):
        visits = _visits(backend, logits, target, 0.5 + step)
    assert visits == [Stage.FORWARD, Stage.BACKWARD]
    for _ in range(34):
        visits = _visits(backend, logits, target, 0.25)
    guesses = (logits.is_cpu and place == "host") or backend.backend.skips_right_guess
    assert (visits[0] is Stage.STEP) == guesses
    assert [history.guess for history in guess.histories.values()] == [0.25]


@pytest.mark.parametrize(("warm_up", "guesses"), [([], False), ([1, 1], True), ([1, 8, 8], False)])
def test_a_captured_graph_guesses_only_a_grad_output_that_has_always_been_one(
    monkeypatch, warm_up, guesses
):
    monkeypatch.setattr(guess, "is_on_host", lambda tensor: False)
    logits, target, _ = make_case((12, 9))
    for scale in warm_up:
        (rjm_loss(logits.requires_grad_(), target) * scale).backward()
    monkeypatch.setattr(compat, "is_capturing", lambda tensor: True)
    loss = rjm_loss(logits.requires_grad_(), target)
    assert bool(_held()) is guesses
    assert_close(torch.autograd.grad(loss * 3, logits)[0], expect(logits, target, 3.0).grad)


def _held():
    alive = [each for each in gc.get_objects() if type(each) is guess.Guess]
    return [tuple(grad.shape) for each in alive for grad in each.held]


def test_of_many_losses_only_the_first_of_the_largest_holds_a_gradient():
    cases = [make_case((rows, 9), seed=rows)[:2] for rows in (3, 12, 12, 5, 12)]
    losses = [rjm_loss(logits.requires_grad_(), target) for logits, target in cases]
    assert _held() == [(12, 9)]
    sum(losses).backward()
    assert _held() == []
    for logits, target in cases:
        assert_close(logits.grad, expect(logits, target).grad)


def test_a_loss_that_is_never_differentiated_does_not_block_the_guess(backend):
    logits, target, _ = make_case((12, 9), device=backend.device)
    forgotten = backend.loss(logits.requires_grad_(), target)
    assert [_visits(backend, logits, target, 1.0)[0] for _ in range(2)][1] is Stage.STEP or (
        not logits.is_cpu and backend.name == "torch"
    )
    assert_close(torch.autograd.grad(forgotten, logits)[0], expect(logits, target).grad)
