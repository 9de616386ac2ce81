"""What the conformance suite cannot know to ask: each form, alignment, order and GPU behaviour."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rjm_fast._backends.cuda import CANDIDATES, LaunchTuning
from rjm_fast._backends.fallback import FallbackBackend
from rjm_fast._backends.gpu import KernelError
from rjm_fast._backends.row_math import RowSums, sum_rows
from rjm_fast._losses.loss import Extras

from ..problems import problem_of, run_backward, run_forward, run_step
from ..reference import assert_close, expect
from ..samples import DTYPES, EDGE_SHAPES, LAYOUTS, MAIN_SHAPES, OPTIONS, make_case
from ..subjects.subject import assert_same
from . import emulated
from .emulated import H100, T4, TINY_GPU, TINY_TUNING, Gpu
from .forms import FORMS, form_of

pytestmark = [pytest.mark.ptx, pytest.mark.slow]
forms = pytest.mark.parametrize("form", FORMS)


@pytest.fixture
def tiny(emulate):
    return emulate(TINY_GPU, TINY_TUNING)


def test_the_conformance_shapes_reach_every_form(emulate, tiny):
    reached = set()
    for kernel, shape in itertools.product([emulate(H100), tiny], [*MAIN_SHAPES, *EDGE_SHAPES[2:]]):
        logits = torch.empty(*shape[:2], math.prod(shape[2:]))
        reached.add(form_of(kernel.backend.launch_config(logits), 4))
    assert reached == set(FORMS)


@forms
@pytest.mark.parametrize("name", ["default", "softcap", "everything", "everything_probabilities"])
def test_each_form_in_each_dtype(tiny, form, name):
    for dtype in DTYPES:
        logits, target, options = make_case(FORMS[form], dtype, OPTIONS[name])
        tiny.check(logits, target, grad_output=96.0, **options)
        assert dtype is not torch.float32 or form_of(tiny.backend.config, 4) == form


@forms
@pytest.mark.parametrize("name", ["default", "everything_probabilities"])
def test_neither_thread_order_nor_route_changes_a_bit(tiny, form, name):
    logits, target, options = make_case(FORMS[form], torch.float64, OPTIONS[name])
    options["reduction"] = "mean"
    loss, grad = tiny.step(logits, target, grad_scale=3.0, **options)
    for tiny.backend.order in range(3):
        assert_same(tiny.loss_and_grad(logits, target, 3.0, **options), (loss, grad))
        assert_same(tiny.loss(logits, target, **options), loss)
        own = logits.clone()
        assert_same(tiny.step(own, target, grad_scale=3.0, out=own, **options), (loss, grad))


def _offset_copy(values, offset):
    whole = values.new_full((values.numel() + 16,), torch.nan)
    return whole[offset : offset + values.numel()].view(values.shape).copy_(values)


@pytest.mark.parametrize("shape", [(3, 9), (3, 131), (2, 1203), (40, 7), (1, 5, 43)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_every_alignment_of_logits_and_gradient(emulate, shape, dtype):
    few_classes = 7  # so that rows of one pack or none are wide too
    kernel = emulate(
        Gpu(1, 128, 8 << 10), LaunchTuning(held_bytes=2 << 10, few_classes=few_classes)
    )
    logits, target, _ = make_case(shape, dtype)
    expected = expect(logits, target).grad
    for source, destination in itertools.product(range(16 // dtype.itemsize), repeat=2):
        out = _offset_copy(torch.full_like(logits, torch.nan), destination)
        kernel.step(_offset_copy(logits, source), target, out=out)
        assert_close(out, expected)
        assert out._base.isnan().sum() == 16


@forms
def test_a_gradient_laid_out_unlike_the_logits(tiny, form):
    logits, target, _ = make_case(FORMS[form])
    expected = tiny.step(logits, target)
    for lay_out in LAYOUTS.values():
        out = lay_out(torch.full_like(logits, torch.nan))
        assert_same(tiny.step(logits, target, out=out), expected)


@forms
@pytest.mark.parametrize("name", ["default", "everything", "probabilities"])
def test_rising_logits_move_the_running_maximum_at_every_step(tiny, form, name):
    logits, target, options = make_case(FORMS[form], options=OPTIONS[name])
    logits = logits.sort(1).values
    logits[:, : logits.shape[1] // 3] = -torch.inf
    options.pop("ce_weight", None)  # it would make the loss infinite
    tiny.check(logits, target, **options)


@pytest.mark.parametrize("slope", [1e-7, 3e-6])
def test_the_longest_run_of_a_thread_does_not_drift(emulate, slope):
    """On a ramp each step rescales the sums by the same factor, so the errors add up."""
    tuning = LaunchTuning(most_row_threads=32)
    kernel = emulate(H100._replace(multiprocessors=1), tuning)
    logits = slope * torch.arange(tuning.longest_run * 32 * 4.0).view(1, -1)
    kernel.check(logits, torch.tensor([5]), q=1.0)
    assert (kernel.backend.config.team, kernel.backend.config.splits) == (32, 1)


@forms
@pytest.mark.parametrize(
    ("bad", "smoothing"),
    [(lambda classes: classes, 0.0), (lambda _: -1, 0.1), (lambda _: 2**32 + 1, 0.0)],
)
def test_a_target_out_of_range_makes_only_its_row_nan(tiny, form, bad, smoothing):
    logits, target, options = make_case(FORMS[form], options=OPTIONS["weight"])
    options["label_smoothing"] = smoothing
    tiny.backend.checks_targets = True  # as for tensors on a GPU
    target.view(-1)[-1] = -100
    expected = expect(logits, target, reduction="none", **options)
    counted = options["weight"][target[target >= 0]].sum()
    target.view(-1)[-1] = bad(logits.shape[1])
    is_bad = target == bad(logits.shape[1])
    rows = expected.loss.masked_fill(is_bad, torch.nan)
    grad = expected.grad.masked_fill(is_bad.unsqueeze(1), torch.nan)

    for route in (tiny.step, tiny.loss_and_grad):
        actual_rows, actual_grad = route(logits, target, reduction="none", **options)
        assert_close(actual_rows, rows)
        assert_close(actual_grad, grad)
    mean, mean_grad = tiny.step(logits, target, **options)
    assert mean.isnan()
    assert_close(mean_grad, grad / (counted + 1))


@forms
def test_a_target_that_leaves_its_range_before_backward_makes_only_its_row_nan(tiny, form):
    logits, target, options = make_case(FORMS[form], options=OPTIONS["everything"])
    backend, problem = tiny.backend, problem_of(logits, target, **options)
    backend.checks_targets = True  # as for tensors on a GPU
    expected, grad = torch.empty_like(logits), torch.empty_like(logits)
    state = run_step(backend, problem, expected).state
    for bad in (logits.shape[1], -7, 2**32 + 1):
        target.view(-1)[0] = bad
        run_backward(backend, problem, state, None, grad, 1.0)
        assert_same(grad, expected.masked_fill((target == bad).unsqueeze(1), torch.nan))


@forms
@pytest.mark.parametrize("name", ["default", "softcap", "everything", "everything_probabilities"])
def test_sample_weights_and_extras_in_each_form(tiny, form, name):
    logits, target, options = make_case(FORMS[form], options=OPTIONS[name])
    logits = logits.sort(1).values  # so that the moment is rescaled at every step
    options.pop("reduction", None)
    weights = torch.randn_like(logits[:, 0]).contiguous()
    weights.view(-1)[1::3] = 0
    problem = problem_of(logits, target, sample_weight=weights, **options)
    expected = expect(logits, target, sample_weight=weights, **options)
    grad, again = torch.empty_like(logits), torch.empty_like(logits)
    result = run_step(tiny.backend, problem, grad, extras=Extras(True, True, True))
    assert_close(result.loss, expected.loss)
    assert_close(grad, expected.grad)
    assert_close(result.entropy, expected.entropy)
    assert_close(result.row_loss, expect(logits, target, reduction="none", **options).loss)

    # Without statistics, another copy of the loops runs.
    plain = run_step(tiny.backend, problem, again, extras=Extras(row_loss=True))
    assert_same((plain.loss, plain.row_loss, again), (result.loss, result.row_loss, grad))


@forms
@pytest.mark.parametrize("name", ["default", "probabilities"])
def test_backward_in_place_with_a_grad_output_for_each_row(tiny, form, name):
    logits, target, _ = make_case(FORMS[form], options=OPTIONS[name])
    problem = problem_of(logits, target, reduce=False, divisor=1.0)
    rows, state, _, prediction, *_ = run_forward(tiny.backend, problem)
    grad_output = torch.randn_like(rows)
    expected = expect(logits, target, grad_output, reduction="none")
    run_backward(tiny.backend, problem, state, prediction, logits, grad_output)
    assert_close(logits, expected.grad)


@forms
@pytest.mark.parametrize("name", ["default", "everything", "everything_probabilities"])
def test_sums_of_one_third_of_the_classes(tiny, form, name):
    logits, target, options = make_case(FORMS[form], torch.float64, OPTIONS[name])
    classes, weight = logits.shape[1], options.pop("weight", None)
    options.pop("reduction", None)
    if not target.is_floating_point():
        target = torch.randint_like(target, 3 * classes)
    shard_options = {"class_start": classes, "class_total": 3 * classes}
    problem = problem_of(logits, target, weight, **options, **shard_options)
    sums, prediction = sum_rows(tiny.backend, problem, with_moment=True)
    expected_sums, expected_prediction = sum_rows(FallbackBackend(), problem, with_moment=True)
    assert_same(prediction, expected_prediction)
    for field, plane, expected in zip(RowSums._fields, sums, expected_sums, strict=True):
        if not (field == "tail" and target.is_floating_point()):
            assert_close(plane, expected)


def test_a_mean_over_many_blocks(emulate):
    logits, target, options = make_case((20011, 3), options=OPTIONS["weight"])
    emulate(Gpu(40, 64, 48 << 10), order=1).check(logits, target, **options)


@pytest.mark.parametrize("name", CANDIDATES)
def test_each_candidate_for_the_sweep(emulate, name):
    kernel = emulate(H100._replace(multiprocessors=4), CANDIDATES[name], order=1)
    for shape in [(600, 10), (21, 203), (2, 21, 531), (2, 30011)]:
        logits, target, _ = make_case(shape)
        expected = expect(logits, target)
        loss, grad = kernel.step(logits, target)
        assert_close(loss, expected.loss)
        assert_close(grad, expected.grad)


@pytest.mark.parametrize("gpu", [T4, H100], ids=["T4", "H100"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_full_block_with_all_its_shared_memory(emulate, gpu, dtype):
    kernel = emulate(gpu._replace(multiprocessors=1), order=1)
    logits, target, _ = make_case((1, 128259), dtype)
    kernel.check(logits, target)
    assert (kernel.backend.config.threads, kernel.backend.config.shared_bytes) == gpu[1:]


def test_more_classes_than_the_kernels_count_are_refused(emulate):
    with pytest.raises(ValueError, match=f"take 1 to .* classes, got {2**31}"):
        emulate(H100).backend.launch_config(torch.zeros(1, 1).expand(1, 2**31))


def test_every_failing_runtime_call_is_reported(emulate):
    logits, target, _ = make_case((1, 13000))  # takes more shared memory than the default limit

    def step(failing_call):
        backend = emulate(H100._replace(multiprocessors=1)).backend
        backend.runtime.failing_call = failing_call
        run_step(backend, problem_of(logits, target), torch.empty_like(logits))
        return backend.runtime.calls

    assert step(None) == 11
    for call in range(1, 12):
        with pytest.raises(RuntimeError, match="failed: refused by the fake"):
            step(call)


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (emulated.INVALID_VALUE, KernelError),
        (emulated.OUT_OF_MEMORY, torch.OutOfMemoryError),
        (emulated.DEVICE_ASSERT, RuntimeError),
    ],
)
def test_a_failed_launch_says_whose_fault_it_is(emulate, code, kind):
    backend = emulate(H100).backend
    problem = problem_of(*make_case((5, 7))[:2])
    run_forward(backend, problem)
    backend.runtime.failing_call, backend.runtime.error = backend.runtime.calls + 3, code
    with pytest.raises(RuntimeError, match="launching a kernel failed") as raised:
        run_forward(backend, problem)
    assert raised.type is kind


_threads = st.sampled_from([32, 64, 128, 256])
_drawn_tuning = st.builds(
    LaunchTuning,
    _threads,
    _threads,
    st.sampled_from([1, 3, 14]),
    st.sampled_from([0, 100, 1000, 1 << 20]),
    st.sampled_from([0, 12, 128, 1000]),
    st.sampled_from([0, 2000, 1 << 20]),
    st.sampled_from([1, 16]),
    st.sampled_from([0, 400]),
    st.sampled_from([40, 8192]),
    st.sampled_from([2, 128]),
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    tuning=_drawn_tuning,
    shape=st.tuples(st.integers(1, 40), st.integers(2, 400))
    | st.tuples(st.integers(1, 3), st.integers(2, 60), st.integers(1, 70)),
    layout=st.sampled_from(list(LAYOUTS)),
    name=st.sampled_from(list(OPTIONS)),
    order=st.integers(0, 2),
)
def test_any_tuning(emulate, dtype, tuning, shape, layout, name, order):
    kernel = emulate(Gpu(2, 1024, 48 << 10), tuning, order)
    logits, target, options = make_case(shape, dtype, OPTIONS[name])
    kernel.check(LAYOUTS[layout](logits), target, 96.0, **options)
