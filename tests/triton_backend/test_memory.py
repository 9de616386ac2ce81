"""What the interpreted kernels touch: bounds, races, traffic and launches."""

import mmap

import pytest
import torch

from ..reference import assert_close, expect
from ..subjects.subject import assert_same
from ..subjects.triton import needs_interpreter
from . import forms
from .forms import CASES, each_case
from .watch import Watch

pytestmark = needs_interpreter


@pytest.fixture
def kernel(monkeypatch):
    driver = forms.drive(forms.INTERPRETED, monkeypatch)
    # As on a GPU, where nothing checks the targets beforehand.
    monkeypatch.setattr(driver.backend, "takes_unchecked_targets", True)
    return driver


@pytest.fixture
def watch(monkeypatch):
    return Watch(monkeypatch)


@each_case
def test_traffic_and_launches(kernel, watch, case):
    logits, target, _ = case.make()
    target = target.clamp(min=0)
    is_target = torch.zeros_like(logits, dtype=torch.long).scatter(1, target.unsqueeze(1), 1)
    leaf = logits.requires_grad_()
    loss = kernel.loss(leaf, target)
    reads = watch.counts(watch.reads, logits)
    assert torch.equal(reads[is_target == 0].unique(), torch.tensor([case.reads]))
    assert (reads[is_target == 1] > case.reads).all()

    watch.reads.clear()
    (grad,) = torch.autograd.grad(2 * loss, leaf)
    assert (watch.counts(watch.reads, logits) == 1).all()
    assert (watch.counts(watch.writes, grad) == 2).all()  # the guess, and its correction
    assert len(watch.kernels) <= 4


def test_a_small_batch_is_one_launch(kernel, watch):
    kernel.step(torch.randn(20, 6), torch.randint(6, (20,)))
    assert watch.kernels == ["rjm_held"]


def test_long_ignored_rows_are_not_read(kernel, watch):
    logits, target, _ = CASES["streamed"].make()
    kernel.step(logits, target)
    reads = watch.counts(watch.reads, logits)
    assert reads[target != -100].all() and not reads[target == -100].any()
    assert (target == -100).any()


@each_case
def test_targets_out_of_range_in_place(kernel, watch, case):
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
    assert watch.kernels


def test_only_a_bad_target_s_row_has_a_nan_loss(kernel, watch):
    logits, target, _ = CASES["held"].make()
    good = kernel.loss(logits, target, reduction="none")
    target[3] = 100
    good[3] = torch.nan
    assert_same(kernel.loss(logits, target, reduction="none"), good)


@pytest.mark.parametrize("name", ["held_peeled", "split", "split_across"])
def test_probabilities_and_weights_stay_in_bounds(kernel, watch, name):
    logits, target, options = CASES[name].make("everything_probabilities", torch.bfloat16)
    kernel.step(logits, target, out=logits, **options)
    assert (watch.counts(watch.writes, logits) == 1).all()


def test_the_watch_sees_a_missing_barrier(kernel, watch, monkeypatch):
    monkeypatch.setattr(type(watch._builder), "create_barrier", lambda _: None)
    logits, target, _ = CASES["held"].make()
    with pytest.raises(Exception, match="no barrier between"):
        kernel.step(logits, target, out=logits)


def test_the_watch_sees_a_read_past_the_end(kernel, watch, monkeypatch):
    from rjm_fast._backends.triton import launches

    inputs = launches._inputs
    monkeypatch.setattr(launches, "_inputs", lambda *given: inputs(*given)._replace(classes=104))
    logits, target, _ = CASES["held"].make()
    with pytest.raises(Exception, match="reads outside its tensors"):
        kernel.loss(logits, target)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((3, 100), (2**30 + 8, 1)),
        ((3, 301), (2**30 + 1, 1)),
        ((2, 301), (1, 2**23)),
        ((1, 20, 36), (0, 2**27, 1)),
        ((1, 6, 3), (0, 1, 2**30 + 2)),
    ],
    ids=str,
)
def test_offsets_beyond_32_bits(kernel, shape, strides):
    """Each stride fits in 32 bits, and its products do not. Untouched pages take no memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    assert span > 2**31
    memory = torch.frombuffer(mmap.mmap(-1, 2 * span), dtype=torch.bfloat16)
    logits = memory.as_strided(shape, strides).copy_(torch.randn(shape))
    target = torch.full((shape[0], *shape[2:]), shape[1] - 1)
    expected = expect(logits.contiguous(), target)
    loss, grad = kernel.step(logits, target, out=logits)
    assert_close(loss, expected.loss)
    assert_close(grad, expected.grad)
