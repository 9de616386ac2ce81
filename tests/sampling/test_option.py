"""What `grad_samples` accepts, when the head makes use of it, and what that costs in memory."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch

import rjm_fast
from rjm_fast import _backends
from rjm_fast._backends import cpu_memory
from rjm_fast._backends.cpu import CpuBackend
from rjm_fast._linear import products

from ..reference import assert_close
from .cases import INPUTS, make_case


@pytest.mark.parametrize("name", ["rjm", "cross entropy", "log prob", "distillation"])
@pytest.mark.parametrize("bad", [0, -1, 2.5, 2048.0, True, "2048", torch.tensor(8), math.inf])
def test_a_bad_value_is_named(name, bad):
    case, error = make_case(name, 2, 2, 9), ValueError if type(bad) is int else TypeError
    with pytest.raises(error, match="grad_samples must be"):
        case.loss(case.layer, grad_samples=bad)
    with pytest.raises(error, match="grad_samples must be"):
        rjm_fast.LinearRJMLoss(2, 9, grad_samples=bad)


def is_sampled(features, classes, samples, dtype=torch.float32, frozen=(), **options):
    case = make_case("cross entropy", 3, features, classes)
    found, exact = (
        case.gradients(dtype, "cpu", frozen, grad_samples=x, **options) for x in (samples, None)
    )
    return not all(map(torch.equal, found, exact))


def test_dense_products_are_taken_where_they_are_cheaper():
    assert is_sampled(64, 4000, np.int64(64)) and is_sampled(64, 4000, 1)
    assert not any(is_sampled(64, *sizes) for sizes in ((10, 8), (4000, 2048), (4000, 2**70)))
    assert not is_sampled(2, 4000, 64)
    # One product is saved in place of two, and each is faster.
    assert is_sampled(64, 4000, 64, torch.bfloat16)
    assert not is_sampled(64, 4000, 64, torch.bfloat16, frozen=INPUTS[1:])


@pytest.mark.parametrize("classes", [9, 3000])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("scratch", [None, 1])
def test_every_call_draws_one_number_for_each_position(classes, mode, scratch):
    case = make_case("rjm", rows=7, classes=classes)
    for samples, count in ((None, 0), (8, 7)):
        with torch.random.fork_rng(devices=[]):
            torch.rand(count, dtype=torch.float64)
            expected = torch.get_rng_state()
        with mode():
            leaves = case.leaves()
            loss = case.loss(leaves, grad_samples=samples, max_scratch_bytes=scratch)
            if loss.requires_grad:
                loss.backward()
        assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["rjm", "by row", "log prob"])
def test_there_is_one_dense_product(name, dtype):
    case, spy = make_case(name), mock.Mock(wraps=products)
    with (
        mock.patch("rjm_fast._linear.layer.products", spy),
        mock.patch("rjm_fast._linear.gradients.products", spy),
    ):
        case.gradients(dtype)
    called = [call[0] for call in spy.method_calls]
    assert [x for x in called if x.startswith(("write", "add"))] == ["write_logits"]


def bytes_used(case, dtype=torch.float32, frozen=(), **options):
    """Return what torch holds after forward, and its peak in both passes less the gradients."""
    leaves = case.leaves(dtype, frozen=frozen)
    case.loss(leaves)  # which makes the case's own copies
    with (
        mock.patch.object(cpu_memory, "REUSED_FROM_BYTES", math.inf),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        loss = case.loss(leaves, **options)
        with torch.profiler.record_function("second pass"):
            gradients = case.backward(loss, leaves)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    used = [*itertools.accumulate(event.nbytes() for event in events)]
    held = used[[event.name() for event in events].index("second pass")]
    return held, max(used) - sum(x.nbytes for x in gradients)


@pytest.mark.usefixtures("always_sampled")
@pytest.mark.parametrize(
    ("rows", "frozen", "expected"),
    [
        (50, (), 40 * 256 * 8),
        (600, (), (600 + 2000) * 32 * 4 + 2000 * 4),
        (50, INPUTS[1:], 50 * 32 * 4),
    ],
    ids=["samples", "products", "frozen"],
)
def test_forward_keeps_the_smaller_of_the_samples_and_their_products(rows, frozen, expected):
    held, _ = bytes_used(make_case("rjm", rows, 32, 2000), frozen=frozen, grad_samples=256)
    assert expected <= held <= expected + 32 * rows  # and a few numbers for each row


@pytest.mark.usefixtures("always_sampled")
@pytest.mark.parametrize("name", ["rjm", "by row"])
@pytest.mark.parametrize(
    ("rows", "dtype"), [(300, torch.float32), (300, torch.float16), (1200, torch.float32)]
)
def test_samples_count_toward_the_scratch(name, rows, dtype):
    """Those of 300 rows take nearly half of it, and those of 1200 cannot be kept."""
    case, limit = make_case(name, rows, 4, 3000), 5 << 20
    _, peak = bytes_used(case, dtype, grad_samples=1024, max_scratch_bytes=limit)
    assert limit / 4 < peak <= limit


@pytest.mark.usefixtures("always_sampled")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_kept_samples_may_go_through_the_layer_in_parts(dtype):
    case, found = make_case("by row", rows=120, classes=400), []
    for limit in (None, 2 * 96 * 200 * (4 + max(dtype.itemsize, 4))):
        torch.manual_seed(1)
        with mock.patch.object(products, "write_logits", wraps=products.write_logits) as spy:
            leaves = case.leaves(dtype)
            loss = case.loss(leaves, grad_samples=200, max_scratch_bytes=limit)
            spy.reset_mock()
            found.append(case.backward(loss, leaves))
        assert not spy.called
    for in_parts, at_once in zip(*found, strict=True):
        torch.testing.assert_close(in_parts, at_once)


def test_a_backend_without_a_sampler_leaves_it_to_auto(monkeypatch):
    bare, case = CpuBackend(), make_case("rjm")
    del bare.kernels["sample"], bare.kernels["sparse_product"]
    monkeypatch.setattr(_backends, "_loaded", {"cuda": bare})
    monkeypatch.setattr(_backends, "_picked", {})
    expected = case.sampled()
    for found, exact in zip(case.gradients(backend="cuda"), expected, strict=True):
        assert_close(found, exact)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrong", [None, "sample", "sparse_product"])
def test_auto_tries_a_gpu_s_kernels_before_it_trusts_them(wrong, monkeypatch):
    suspect, case = CpuBackend(), make_case("rjm")
    sound = dict(suspect.kernels)

    def off_a_little(work):
        sound[wrong](work)
        (work.values if wrong == "sample" else work.out).mul_(1.001)

    suspect.kernels[wrong] = off_a_little
    monkeypatch.setattr(_backends, "_loaded", {"cpu": suspect})
    monkeypatch.setattr(_backends, "_picked", {})
    monkeypatch.setattr(_backends, "GUARDED_DEVICES", ("cpu",))
    expected = case.sampled()
    if wrong:
        with pytest.warns(match=f"its {wrong} kernel is off by a relative 0.001 "):
            found = case.gradients()
    else:
        found = case.gradients()
    for gradient, exact in zip(found, expected, strict=True):
        assert_close(gradient, exact)
