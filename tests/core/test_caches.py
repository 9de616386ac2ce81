"""The plan cache and the guess of grad_output change speed alone."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rjm_fast import linear_rjm_loss, rjm_loss, rjm_loss_and_grad
from rjm_fast._backends.interface import Stage
from rjm_fast._core import guess

from ..reference import assert_close, expect
from ..samples import DTYPES, LAYOUTS, make_case
from ..subjects.subject import assert_same


@pytest.mark.parametrize(
    ("valid", "equal"),
    [({"ignore_index": -100}, -100.0), ({"ignore_index": 1}, True), ({"z_loss": 1}, True)],
    ids=str,
)
def test_a_warm_cache_refuses_what_a_cold_one_does(valid, equal):
    logits, target = torch.randn(8, 20), torch.arange(8)
    (name,) = valid
    for function in (rjm_loss, lambda x, t, **given: linear_rjm_loss(x, logits, t, **given)):
        for _ in range(2):
            with pytest.raises(TypeError, match=f"{name} must be"):
                function(logits, target, **{name: equal})
            function(logits, target, **valid)


def test_calls_that_differ_in_one_thing_share_no_plan(backend):
    logits, target, _ = make_case((6, 6), device=backend.device)
    variants = [{}, {"q": 0.25}, {"ce_weight": 0.25}, {"reduction": "sum"}, {"normalizer": 3}]
    for _, options, layout in itertools.product(range(2), variants, ("contiguous", "reversed")):
        backend.check(LAYOUTS[layout](logits), target, **options)
    backend.check(logits.double(), target)
    backend.check(logits, target.int())


def test_the_caches_stay_small():
    for classes in range(2, 400):
        rjm_loss(torch.ones(1, classes, requires_grad=True), torch.tensor([0]))
    assert 0 < len(guess.histories) <= 256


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


def test_backward_drops_the_plan_of_logits_that_were_laid_out_anew(backend, place):
    logits, target, _ = make_case((12, 9), device=backend.device)
    for scale, layout in ((0.3, "contiguous"), (0.7, "reversed"), (0.2, "stepped")):
        leaf = logits.clone().requires_grad_()
        loss = backend.loss(leaf, target)
        leaf.data = LAYOUTS[layout](logits)
        assert_close(torch.autograd.grad(loss * scale, leaf)[0], expect(logits, target, scale).grad)
