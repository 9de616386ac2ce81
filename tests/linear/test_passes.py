"""Each thing that forward may keep gives the right gradients, and the smaller one is kept."""

import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from rjm_fast import linear_cross_entropy
from rjm_fast._backends import cpu_memory
from rjm_fast._backends.cpu import CpuBackend
from rjm_fast._functional.calls import LINEAR_RJM
from rjm_fast._linear import visit

from ..reference import assert_close
from ..samples import OPTIONS
from .cases import (
    assert_as_good_as_unfused,
    assert_right,
    default_call,
    fused,
    gradients,
    make_head,
    unfused,
)

# Rows, features and classes, by what forward keeps of them.
SHAPES = {"gradients": (40, 4, 50), "few rows": (7, 16, 50), "few classes": (40, 16, 6)}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
ROUTES = {"eager": contextlib.nullcontext, "operator": lambda: FlopCounterMode(display=False)}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def head_of(shape, with_bias=True, **more):
    case = make_head(shape[:1], *shape[1:], **more)
    if not with_bias:
        case.bias.detach().zero_()
    return case


def whole(case, with_bias=True, **options):
    return fused(case if with_bias else case._replace(bias=None), max_scratch_bytes=None, **options)


@every_shape
@every_route
@pytest.mark.parametrize("with_bias", [False, True])
def test_values_and_the_count_of_products(skips, products, shape, route, with_bias):
    for name in ("default", "none", "weighted_tokens", "everything_probabilities"):
        case = head_of(shape, with_bias, options=OPTIONS[name])
        grad_output = torch.linspace(-1, 2, shape[0]) if name == "none" else 0.3
        exact_loss, exact_grads, nll, logits = unfused(case, grad_output)
        products.clear()
        with route():
            loss, stats = whole(case, with_bias, return_stats=name != "default" or "all")
            of_forward = len(products)
            grads = torch.autograd.grad((loss * grad_output).sum(), case.inputs[: 2 + with_bias])
        in_backward = 3 * loss.dim() if shape == SHAPES["gradients"] else 2
        assert len(products) - of_forward == in_backward
        assert torch.equal(stats.prediction, logits.argmax(-1))
        for actual, exact in zip(
            (loss, stats.nll, *grads), (exact_loss, nll, *exact_grads), strict=False
        ):
            assert_close(actual, exact, name)


@every_shape
def test_forward_and_backward_may_take_different_routes(skips, shape):
    case = head_of(shape)
    with ROUTES["operator"]():
        first = whole(case)
    second = whole(case)
    assert_right(first, case)
    with ROUTES["operator"]():
        assert_right(second, case)


@every_shape
@pytest.mark.parametrize("scratch", [None, 2000])
def test_rows_without_a_gradient_may_hold_nan(skips, shape, scratch):
    case = head_of(shape, False, options=OPTIONS["weighted_tokens"])
    silent = (case.target == -100) | (case.options["sample_weight"] == 0)
    hidden = case.hidden.detach().masked_fill(silent[:, None], torch.nan).requires_grad_()
    for grad_output in (1.0, 0.3):
        loss = fused(case._replace(hidden=hidden, bias=None), max_scratch_bytes=scratch)
        grads = torch.autograd.grad(loss * grad_output, (hidden, case.matrix))
        exact_loss, exact_grads, *_ = unfused(case, grad_output)
        for actual, exact in zip((loss, *grads), (exact_loss, *exact_grads), strict=False):
            assert_close(actual, exact)


def _gradients_by(route, function, inputs, grad_output):
    if route == "formula":
        return torch.func.vjp(function, *inputs)[1](grad_output)
    if route == "checkpoint":
        return torch.autograd.grad(
            checkpoint(function, *inputs, use_reentrant=False), inputs, grad_output
        )
    with ROUTES[route]():
        return torch.autograd.grad(function(*inputs), inputs, grad_output)


@every_shape
@pytest.mark.parametrize("route", [*ROUTES, "checkpoint", "formula"])
def test_rows_without_a_gradient_add_zero_for_an_infinite_grad_output(skips, shape, route):
    case, infinity = head_of(shape, options=OPTIONS["weighted_tokens"]), torch.tensor(torch.inf)
    target, weights = case.target, case.options["sample_weight"]
    silent, frozen = (target == -100) | (weights == 0), case.matrix.detach()

    def found(grad_output, inputs=case.inputs, target=target, **options):
        def loss(hidden, matrix=frozen, bias=None):
            return linear_cross_entropy(hidden, matrix, target, linear_bias=bias, **options)

        return _gradients_by(route, loss, inputs, grad_output)

    for options in (
        {"target": torch.full_like(target, -100), "reduction": "sum"},
        {"sample_weight": torch.zeros_like(weights)},
        {"normalizer": 0},
        {"weight": torch.zeros(shape[2])},
    ):
        assert not any(grad.any() for grad in found(infinity, **options)), options

    of_hidden, of_matrix = found(infinity, case.inputs[:2], sample_weight=weights)
    assert not of_hidden[silent].any() and not of_hidden[~silent].isfinite().any()
    assert not of_matrix.isfinite().any()  # which is how a GradScaler learns of an overflow

    options = {"sample_weight": weights, "reduction": "none"}
    for inputs in (case.inputs[:1], case.inputs[:2], case.inputs):
        by_row = [torch.full_like(weights, 0.3).masked_fill(silent, x) for x in (torch.inf, 0)]
        for pair in zip(*(found(each, inputs, **options) for each in by_row), strict=True):
            assert torch.equal(*pair)


@every_shape
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
def test_bfloat16_is_as_good_as_unfused(shape, autocast, with_bias):
    shape = [4 * size for size in shape]
    case = head_of(shape, with_bias, dtype=torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = whole(case, with_bias)
    inputs = case.inputs[: 2 + with_bias]
    grads = torch.autograd.grad(loss * 257, inputs)  # 257 is no bfloat16 number
    assert [grad.dtype for grad in grads] == [tensor.dtype for tensor in inputs]
    assert_as_good_as_unfused(grads, case, 257.0, torch.bfloat16)


def test_the_kept_logits_may_be_written_in_several_chunks(monkeypatch, skips):
    monkeypatch.setattr(visit, "chunk_rows", lambda _: 2)
    case = head_of((7, 16, 16_400))  # wide enough to be padded
    assert_right(whole(case), case)


@pytest.fixture
def held(monkeypatch):
    """Returns the bytes of the head's large buffers that are alive."""
    storages, empty = [], CpuBackend.empty

    def recording(*arguments):
        fresh = empty(*arguments)
        reference = torch.multiprocessing.reductions.StorageWeakRef(fresh.untyped_storage())
        storages.append((reference, fresh.nbytes))
        return fresh

    monkeypatch.setattr(CpuBackend, "empty", recording)
    return lambda: sum(size for storage, size in storages if not storage.expired())


@every_shape
@every_route
@pytest.mark.parametrize("scratch", [None, 500])
def test_summed_heads_hold_no_more_than_their_logits(held, shape, route, scratch):
    case, (rows, features, classes) = head_of(shape), shape
    with route():
        loss = sum(fused(case, max_scratch_bytes=scratch) for _ in range(5))
    assert held() <= 5 * 4 * min(rows * classes, (rows + classes) * features)
    assert held() or scratch
    for grad, exact in zip(gradients(loss, case), unfused(case, 5.0)[1], strict=True):
        assert_close(grad, exact)


def test_backward_frees_what_was_kept(held):
    case = head_of(SHAPES["few rows"])
    loss = whole(case)
    assert held()
    torch.autograd.grad(loss, case.inputs)
    assert not held()


def chunk_rows(features, classes, device, dtype=torch.float32):
    tensors = {
        "input": torch.empty((), dtype=dtype, device=device).expand(1, features),
        "linear_weight": torch.empty((), dtype=dtype, device=device).expand(classes, features),
        "target": torch.zeros(1, dtype=torch.int64, device=device),
    }
    return visit.chunk_rows(LINEAR_RJM.form.head(default_call(), tensors))


def test_default_chunks_have_enough_rows_to_pay_for_reading_the_weight():
    for features in (768, 8192):
        assert 2048 <= chunk_rows(features, 128256, "meta", torch.bfloat16) <= 2**30 / (2 * 128256)
    assert chunk_rows(128, 2_000_000, "cpu") == 128
    assert chunk_rows(32, 2_000_000, "cpu") == 32  # no larger than the weight


def extra_bytes(case):
    """The most that torch has allocated at once, less the gradients."""
    with (
        mock.patch.object(cpu_memory, "REUSED_FROM_BYTES", math.inf),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        torch.autograd.grad(fused(case, max_scratch_bytes=16 << 20), case.inputs)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    peak = max(itertools.accumulate(each.nbytes() for each in events))
    return peak - sum(x.nbytes for x in case.inputs)


@pytest.mark.parametrize("rows", [512, 2048])
def test_peak_memory_is_the_scratch_and_the_gradients(rows):
    assert 8 << 20 < extra_bytes(make_head((rows,), 8, 20_000)) <= 16 << 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_probabilities_are_converted_a_chunk_at_a_time(dtype):
    target = torch.full((2, 257, 20_000), 1 / 20_000, dtype=dtype)[:, :-1]
    assert extra_bytes(make_head((2, 256), 8, 20_000)._replace(target=target)) <= 16 << 20


def test_all_chunks_gather_their_probabilities_into_one_buffer():
    """One for each chunk would be freed in time, and still fragment the heap."""
    target = torch.full((2, 65, 1000), 1 / 1000)[:, :-1]
    case = make_head((2, 64), 8, 1000)._replace(target=target)
    with torch.profiler.profile(profile_memory=True) as profile:
        fused(case, max_scratch_bytes=16 * 8500)
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events()]
    assert sizes.count(16 * 1000 * 4) == 2  # the other is for the logits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_sliced_probabilities_of_any_dtype(skips, dtype):
    case = make_head((2, 3, 4), options={"probabilities": True, "sample_weight": True})
    padded = torch.cat([case.target, case.target], 1).to(dtype)
    case = case._replace(target=padded[:, :3])
    for scratch in (None, 3000):
        assert_right(fused(case, max_scratch_bytes=scratch), case)
