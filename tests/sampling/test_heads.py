"""`grad_samples` through the public heads."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rjm_fast
from rjm_fast import _backends

from ..reference import assert_close, relative_error
from ..subjects.subject import assert_same
from ..syncs import counted_syncs
from .cases import CLASSES, FEATURES, INPUTS, LOSSES, POINTS, ROWS, is_unbiased, make_case

# With so many rows, the samples are larger than the gradients that they give.
MANY_ROWS = {"rows": 700, "features": 2, "classes": 1500}
SMALL_SCRATCH = 5 * CLASSES * 8

pytestmark = pytest.mark.usefixtures("always_sampled")


def check_fixed_draws(case, frozen=(), device="cpu", **options):
    expected = [
        x for name, x in zip(INPUTS, case.sampled(device), strict=True) if name not in frozen
    ]
    found = case.gradients(device=device, frozen=frozen, **options)
    for actual, exact in zip(found, expected, strict=True):
        assert_close(actual, exact)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("scratch", [None, SMALL_SCRATCH, 1])
def test_each_loss_gets_the_samples_of_its_own_gradient(name, scratch):
    check_fixed_draws(make_case(name), max_scratch_bytes=scratch)


@pytest.mark.parametrize("name", ["rjm", "by row", "jensen-shannon"])
def test_each_backend_samples(kernel, name):
    case = make_case(name, rows=4, classes=1100)
    check_fixed_draws(case, device=kernel.device, backend=kernel.name)


def test_each_backend_that_users_can_name_adds_up_chunks(backend):
    case = make_case("rjm", rows=4, features=8, classes=40)
    check_fixed_draws(case, device=backend.device, backend=backend.name, max_scratch_bytes=1)


@pytest.mark.parametrize("name", ["rjm", "by row"])
@pytest.mark.parametrize("frozen", [(), INPUTS[:1], INPUTS[1:], INPUTS[:2], INPUTS[2:]])
@pytest.mark.parametrize("sizes", [{}, MANY_ROWS], ids=["few rows", "many rows"])
def test_whatever_is_frozen_and_whatever_is_kept(name, frozen, sizes):
    check_fixed_draws(make_case(name, **sizes), frozen, max_scratch_bytes=4 << 20)


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_the_exact_heads(name):
    case = make_case(name)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        leaves = case.leaves(dtype)
        assert_close(case.loss(leaves), case.loss(leaves, grad_samples=None).double())


def test_the_statistics_are_the_exact_heads():
    case = make_case("weights")
    leaves = case.leaves(torch.float32)
    (_, found), (_, exact) = (
        case.loss(leaves, grad_samples=points, return_stats="all") for points in (POINTS, None)
    )
    for name in ("nll", "prediction", "entropy", "counted"):
        assert_same(getattr(found, name), getattr(exact, name))


def has_no_bias(case, dtype=torch.float32, **options):
    leaves, exact = case.leaves(dtype), case.through_layer(case.logits_gradient())
    return is_unbiased(lambda: case.backward(case.loss(leaves, **options), leaves), exact)


def slow_after(first, names):
    return [first, *(pytest.param(x, marks=pytest.mark.slow) for x in names if x != first)]


@pytest.mark.parametrize("name", slow_after("cross entropy", LOSSES))
def test_the_mean_of_many_draws_nears_the_exact_gradient(name):
    assert has_no_bias(make_case(name))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", slow_after("cross entropy", ["by row", "distillation"]))
def test_so_it_does_in_16_bits(name, dtype):
    assert has_no_bias(make_case(name), dtype)


def _too_large(sampling, sample):
    sample(sampling)
    sampling.values.mul_(1.03)


def _early_points(sampling, sample):
    sampling.draws = sampling.draws * 0.9
    sample(sampling)


def _without_dust(sampling, sample):
    sampling.grad = sampling.grad * (sampling.grad.abs() > 1e-4)
    sample(sampling)


@pytest.mark.parametrize("fault", [_too_large, _early_points, _without_dust])
def test_a_planted_bias_is_seen(fault, monkeypatch):
    kernels = _backends.load("cpu").kernels
    monkeypatch.setitem(kernels, "sample", lambda work, sound=kernels["sample"]: fault(work, sound))
    assert not has_no_bias(make_case("cross entropy"))


@pytest.mark.parametrize("autocast", [False, True])
def test_float16_flushes_no_small_probability(autocast):
    """Half of the classes have a probability of 1e-8, and the mean divides that by 64 more."""
    bias = torch.zeros(4000).index_fill(0, torch.arange(2000), -10.75)
    hidden, target = torch.zeros(64, 8), torch.full((64,), 3999)
    dtype = torch.float32 if autocast else torch.float16
    bias = bias.to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.float16, autocast):
        loss = rjm_fast.linear_cross_entropy(
            hidden.to(dtype),
            torch.zeros(4000, 8, dtype=dtype),
            target,
            linear_bias=bias,
            grad_samples=100_000,
        )
    (loss * 1024).backward()
    assert bias.grad[:2000].double().sum() / 1024 == pytest.approx(math.exp(-10.75), rel=0.25)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("points", [8, 200])
def test_the_error_is_within_its_bound(name, points):
    """With the identity for hidden states, the weight's gradient is that of the logits."""
    case = make_case(name, features=ROWS)
    case.layer[0].copy_(torch.eye(ROWS))
    exact = case.logits_gradient()
    errors = [case.gradients(grad_samples=points)[1].T - exact for _ in range(16)]
    squared = torch.stack(errors).square().sum(2).mean(0)
    assert squared.any() and (squared <= exact.abs().sum(1) ** 2 / points).all()
    if name in ("cross entropy", "rjm", "by row", "weights", "log prob"):
        assert (squared <= 2 / points * exact.square().sum(1)).all()


def test_a_seed_repeats_the_bits_on_any_number_of_threads():
    case, threads, found = make_case("by row", rows=200), torch.get_num_threads(), []
    try:
        for seed, count in ((1, 1), (1, 3), (2, 1)):
            torch.manual_seed(seed)
            torch.set_num_threads(count)
            found.append(case.gradients(torch.float32))
    finally:
        torch.set_num_threads(threads)
    for first, again, other in zip(*found, strict=True):
        assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("name", ["rjm", "entropy"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_anew_in_each_step(name, reentrant):
    case = make_case(name)
    for _ in range(2):
        expected, leaves = case.sampled(), case.leaves()
        loss = checkpoint(lambda *given: case.loss(given), *leaves, use_reentrant=reentrant)
        loss.backward(case.grad_output)
        for leaf, exact in zip(leaves, expected, strict=True):
            assert_close(leaf.grad, exact)


@pytest.mark.parametrize("name", ["rjm", "by row", "entropy"])
def test_a_retained_graph_gives_the_same_samples_again(name):
    case = make_case(name)
    expected, leaves = case.sampled(), case.leaves()
    loss = case.loss(leaves)
    for retain in (True, True, False):
        for found, exact in zip(
            case.backward(loss, leaves, retain_graph=retain), expected, strict=True
        ):
            assert_close(found, exact)


@pytest.mark.parametrize("name", ["rjm", "by row"])
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_an_ignored_row_may_hold_anything(name, skip_ignored):
    case = make_case(name)
    expected = case.sampled()
    case.layer[0][1] = torch.nan
    if name == "by row":
        case.grad_output[6] = torch.inf
    for found, exact in zip(case.gradients(skip_ignored=skip_ignored), expected, strict=True):
        assert_close(found, exact)


@pytest.mark.parametrize("name", ["rjm", "by row", "distillation"])
@pytest.mark.parametrize("broken", ["input", "grad_output"])
def test_a_row_that_is_not_finite_reaches_every_gradient(name, broken):
    case = make_case(name)
    (case.layer[0] if broken == "input" else case.grad_output).view(-1)[0] = torch.inf
    assert not any(x.isfinite().all() for x in case.gradients(torch.float32))


@pytest.mark.parametrize("overflows", [None, "logits", "gradient"])
def test_a_grad_scaler_skips_the_step_that_overflowed(overflows):
    body, head = (
        torch.nn.Linear(4, FEATURES),
        rjm_fast.LinearRJMLoss(FEATURES, CLASSES, q=0, grad_samples=POINTS),
    )
    parameters = [*body.parameters(), *head.parameters()]
    if overflows == "logits":
        torch.nn.init.constant_(parameters[2], 6e4)
    before, optimizer = [x.detach().clone() for x in parameters], torch.optim.SGD(parameters, 0.1)
    scaler = torch.amp.GradScaler("cpu", 2.0**40 if overflows == "gradient" else 2.0**10)
    with torch.autocast("cpu", torch.float16):
        loss = head(body(torch.randn(ROWS, 4)), torch.randint(CLASSES, (ROWS,)))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert {*map(torch.equal, parameters, before)} == {overflows is not None}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    case = make_case("cross entropy")
    leaves, exact = case.leaves(torch.float32), case.through_layer(case.logits_gradient())

    def estimate():
        with torch.autocast("cpu", dtype):
            loss = case.loss(leaves)
        return case.backward(loss, leaves)

    assert {x.dtype for x in estimate()} == {torch.float32}
    assert is_unbiased(estimate, exact)


def test_the_derivatives_that_build_the_logits_stay_exact():
    case = make_case("rjm")
    exact, leaves = case.through_layer(case.logits_gradient()), case.layer
    assert relative_error(case.gradients()[0], exact[0]) > 0.01
    by_func = torch.func.grad(lambda given: case.loss(given) * case.grad_output)(case.layer)
    scaled = lambda weight: case.loss((leaves[0], weight, leaves[2])) * case.grad_output  # noqa: E731
    (batched,) = torch.func.vmap(torch.func.grad(scaled))(case.layer[1][None])
    for found, expected in zip((*by_func, batched), (*exact, exact[1]), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("name", slow_after("by row", ["rjm", "entropy", "distillation"]))
def test_compiled_in_one_graph(name):
    case = make_case(name)
    loss = torch.compile(case.loss, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        expected, leaves = case.sampled(), case.leaves()
        for found, exact in zip(case.backward(loss(leaves), leaves), expected, strict=True):
            assert_close(found, exact)
    torch.compiler.reset()


@pytest.mark.slow
def test_inductor_draws_anew_in_each_call():
    case = make_case("by row")
    loss, leaves = torch.compile(case.loss, fullgraph=True), case.leaves(torch.float32)
    exact = case.through_layer(case.logits_gradient())
    assert is_unbiased(lambda: case.backward(loss(leaves), leaves), exact)
    torch.compiler.reset()


def test_an_exported_program_draws_for_any_batch():
    head, batch = rjm_fast.LinearRJMLoss(8, 500, q=0.1, grad_samples=POINTS), torch.export.Dim("n")
    example = torch.randn(4, 8, requires_grad=True), torch.randint(500, (4,))
    program = torch.export.export(head, example, dynamic_shapes=({0: batch}, {0: batch})).module()
    hidden, target, found = torch.randn(9, 8, requires_grad=True), torch.randint(500, (9,)), []
    for module, seed in ((head, 1), (program, 1), (program, 2)):
        torch.manual_seed(seed)
        found += torch.autograd.grad(module(hidden, target), hidden)
    assert_close(found[1], found[0].double())
    assert relative_error(found[2], found[0]) > 0.01


@pytest.mark.parametrize("shape", [(0,), (), (2, 3)])
def test_any_shape_of_positions(shape):
    hidden, weight = (torch.randn(*size, 8, requires_grad=True) for size in (shape, (300,)))
    target, found = torch.randint(300, shape), []
    for given in ((hidden, target), (hidden.reshape(-1, 8), target.flatten())):
        torch.manual_seed(1)
        loss = rjm_fast.linear_cross_entropy(
            given[0], weight, given[1], grad_samples=4, reduction="sum"
        )
        found.append(torch.autograd.grad(loss, (hidden, weight)))
    assert_same(*found)
    assert found[0][1].any(1).sum() <= 4 * target.numel()


def test_a_batch_that_is_all_ignored_gives_zeros():
    hidden, weight = (torch.randn(size, 8, requires_grad=True) for size in (400, 3000))
    rjm_fast.linear_cross_entropy(
        hidden, weight, torch.full((400,), -100), grad_samples=4
    ).backward()
    assert not hidden.grad.any() and not weight.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", ["rjm", "by row", "distillation"])
def test_on_a_gpu_only_skip_ignored_waits(name, backend):
    case = make_case(name)
    check_fixed_draws(case, device="cuda", backend=backend)  # which also runs the first trials
    leaves, grad_output = case.leaves(device="cuda"), case.grad_output.cuda()
    for skips in (False, True):
        with counted_syncs() as syncs:
            case.loss(leaves, skip_ignored=skips, backend=backend).backward(grad_output)
        assert len(syncs) == skips
