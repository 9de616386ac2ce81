"""What only a GPU can show. The conformance suite runs on one too, under the same marker."""

import pytest
import torch

import rjm_fast
from rjm_fast import _backends

from .huge import HUGE_SHAPES, check_the_last_rows
from .linear.cases import assert_as_good_as_unfused, make_head, unfused
from .reference import assert_close, expect
from .samples import MAIN_SHAPES, OPTIONS, make_case
from .subjects import SUBJECTS
from .syncs import sync_debug_mode

pytestmark = pytest.mark.gpu
on_each_gpu_backend = pytest.mark.parametrize(
    "backend", [each.param() for each in SUBJECTS if each.device == "cuda"], indirect=True
)
SHAPES = [*MAIN_SHAPES, (2, 300_007)]


# Only our own warnings: a backend that is given up, or the fallback.
@pytest.mark.filterwarnings("error:rjm_fast")
def test_auto_passes_its_trial_even_where_syncs_are_errors(monkeypatch):
    monkeypatch.setattr(_backends, "_picked", {})
    logits, target, _ = make_case((5, 1003), device="cuda")
    with sync_debug_mode("error"):
        losses = [rjm_fast.rjm_loss(logits, target) for _ in range(2)]
    for loss in losses:
        assert_close(loss, expect(logits, target).loss)
    expected = next(name for name in ("cuda", "triton") if name in rjm_fast.available_backends())
    assert _backends.name_behind_auto(logits.device) == expected


@on_each_gpu_backend
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.hardware
def test_a_cuda_graph_replays_with_other_data_masks_and_schedules(backend, shape):
    logits, target, _ = make_case(shape, device="cuda")
    q, grad_output = torch.tensor(0.5, device="cuda"), torch.tensor(1.0, device="cuda")

    def step():
        return backend.loss_and_grad(logits, target, grad_output, q=q)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss, grad = step()

    for seed, (new_q, new_grad_output) in enumerate([(0.25, 3.0), (0.75, 1.0)], 1):
        new_logits, new_target, _ = make_case(shape, device="cuda", seed=seed)
        new_target.view(-1)[seed - 1] = -100
        logits.copy_(new_logits), target.copy_(new_target)
        q.fill_(new_q), grad_output.fill_(new_grad_output)
        graph.replay()
        expected = expect(logits, target, new_grad_output, q=new_q)
        assert_close(loss, expected.loss)
        assert_close(grad, expected.grad)


@on_each_gpu_backend
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.hardware
def test_both_passes_follow_a_side_stream(backend, shape):
    values, target, _ = make_case(shape, device="cuda")
    backend.loss_and_grad(
        values, target, 3.0
    )  # compiling must not give the stream time to catch up
    logits, grad_output = torch.zeros_like(values), torch.zeros((), device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on another stream would run during these waits, and read zeros.
        torch.cuda._sleep(100_000_000)
        loss = backend.loss(logits.copy_(values).requires_grad_(), target)
        torch.cuda._sleep(100_000_000)
        (grad,) = torch.autograd.grad(loss, logits, grad_output.fill_(3.0))
    torch.cuda.synchronize()
    assert_close(loss, expect(values, target).loss)
    assert_close(grad, expect(values, target, 3.0).grad)


@on_each_gpu_backend
def test_both_passes_follow_the_tensors_device(backend):
    """The last GPU is not the current one, if there are several."""
    logits, target, _ = make_case((5, 1003), device=f"cuda:{torch.cuda.device_count() - 1}")
    backend.check(logits, target)
    assert torch.cuda.current_device() == 0


@on_each_gpu_backend
@pytest.mark.parametrize("name", ["default", "none", "everything", "everything_probabilities"])
def test_nothing_syncs(backend, name):
    logits, target, options = make_case((5, 1003), options=OPTIONS[name], device="cuda")
    head = make_head(options=OPTIONS[name], device="cuda")
    options_of_head = {"linear_bias": head.bias, "backend": backend.name, "skip_ignored": False}
    if "reduction" not in options:
        options["normalizer"] = head.options["normalizer"] = torch.tensor(7, device="cuda")

    def work():
        loss = rjm_fast.linear_rjm_loss(*head[:2], head.target, **options_of_head, **head.options)
        of_head = torch.autograd.grad((loss * 3).sum(), head.inputs)
        return backend.loss_and_grad(logits, target, 3.0, **options)[1], of_head

    work()
    with sync_debug_mode("error"):
        grad, of_head = work()
    assert_close(grad, expect(logits, target, 3.0, **options).grad)
    assert_close(of_head[1], unfused(head, 3.0)[1][1])


@on_each_gpu_backend
@pytest.mark.parametrize("shape", [*SHAPES, (300_000, 10)], ids=str)
@pytest.mark.hardware
def test_at_most_three_launches(backend, shape):
    logits, target, _ = make_case(shape, device="cuda")
    one = torch.ones((), device="cuda")

    def step():
        torch.autograd.grad(backend.loss(logits.requires_grad_(), target), logits, one)
        torch.cuda.synchronize()

    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    on_device = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [event.name for event in on_device if not event.name.startswith("Memcpy DtoH")]
    assert 1 <= len(kernels) <= 3, kernels


@on_each_gpu_backend
def test_the_head_skips_ignored_rows_when_asked(backend):
    case = make_head(device="cuda")
    options = {"skip_ignored": True, "max_scratch_bytes": 2000, "backend": backend.name}
    loss = rjm_fast.linear_rjm_loss(*case[:2], case.target, linear_bias=case.bias, **options)
    for grad, exact in zip(torch.autograd.grad(loss, case.inputs), unfused(case)[1], strict=True):
        assert_close(grad, exact)


@on_each_gpu_backend
@pytest.mark.parametrize("shape", HUGE_SHAPES, ids=str)
@pytest.mark.hardware
def test_more_than_2_to_the_31_elements(backend, shape):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    check_the_last_rows(backend.step, shape, "cuda")
    torch.cuda.empty_cache()


@on_each_gpu_backend
def test_the_heads_weight_gradient_accumulates_in_float32(backend):
    case = make_head((1024,), 16, 64, torch.bfloat16, device="cuda")
    options = {"max_scratch_bytes": 1, "backend": backend.name}  # a row at a time
    loss = rjm_fast.linear_rjm_loss(*case[:2], case.target, linear_bias=case.bias, **options)
    grads = torch.autograd.grad(loss * 257, case.inputs)  # 257 is no bfloat16 number
    assert_as_good_as_unfused(grads, case, 257.0, torch.bfloat16)
