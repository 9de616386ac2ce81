"""What "auto" does on a GPU whose kernels are wrong or fail. The C++ kernel stands in for them."""

import contextlib
import ctypes
import warnings

import pytest
import torch

import rjm_fast
from rjm_fast import _backends
from rjm_fast._backends import gpu, guarded
from rjm_fast._backends.cpu import CpuBackend
from rjm_fast._backends.gpu import KernelError
from rjm_fast._backends.interface import Stage

from ..linear.cases import make_head, unfused
from ..losses import reference
from ..reference import assert_close, expect
from ..samples import make_case

pytestmark = pytest.mark.filterwarnings("error")


class StandIn(CpuBackend):
    needs_state = True

    def __init__(self, name):
        super().__init__()
        self.name, self.shapes, self.before, self.after = name, [], None, None

    def kernel(self, name):
        run = super().kernel(name)

        def launch_between_hooks(launch):
            self.shapes.append(tuple(launch.problem.logits.shape))
            if self.before:
                self.before(launch)
            run(launch)
            if self.after:
                self.after(launch)

        return run and launch_between_hooks


@pytest.fixture
def backends(monkeypatch):
    first, second = StandIn("cuda"), StandIn("triton")
    monkeypatch.setattr(_backends, "_loaded", {"cuda": first, "triton": second})
    monkeypatch.setattr(_backends, "_picked", {})
    monkeypatch.setitem(_backends.PREFERRED, "cpu", _backends.PREFERRED["cuda"])
    monkeypatch.setattr(_backends, "GUARDED_DEVICES", ("cpu",))
    return first, second


def check_a_step(grad_output=1.0, **options):
    logits, target, _ = make_case((7, 19))
    loss = rjm_fast.rjm_loss(logits.requires_grad_() * 1, target, **options)
    expected = expect(logits, target, grad_output)
    assert_close(loss, expected.loss)
    assert_close(torch.autograd.grad(loss * grad_output, logits)[0], expected.grad)


def failing(error, stage=None):
    def fail(launch):
        if stage in (None, launch.stage):
            raise error

    return fail


def test_the_trial_runs_once_and_draws_no_random_number(backends):
    first, second = backends
    logits, target, _ = make_case((7, 19))
    state = torch.get_rng_state()
    for _ in range(3):
        rjm_fast.rjm_loss(logits, target)
    assert first.shapes == [(5, 1003), *[(7, 19)] * 3] and not second.shapes
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda launch: launch.result.loss.mul_(1.001),
            "its softmax kernel is off by a relative 0.001 ",
        ),
        (
            lambda launch: launch.grad[:, -1].zero_(),
            r"its softmax kernel is off by a relative [\d.]+ ",
        ),
        (
            lambda launch: launch.grad.fill_(torch.nan),
            "its softmax kernel is off by a relative nan ",
        ),
        (failing(KernelError("no cc")), "no cc"),
    ],
)
def test_a_backend_that_fails_its_trial_never_sees_the_users_logits(backends, spoil, cause):
    first, second = backends
    first.after = spoil
    with pytest.warns(
        RuntimeWarning, match=f"'cuda' has failed .* 'triton' first: {cause}"
    ) as seen:
        check_a_step()
    check_a_step()
    assert len(seen) == 1 and first.shapes == [(5, 1003)] and (7, 19) in second.shapes


@pytest.mark.parametrize("loss", [rjm_fast.binary_rjm_loss_with_logits, rjm_fast.distillation_loss])
@pytest.mark.parametrize("wrong", [False, True])
def test_each_loss_has_a_trial_of_its_own(backends, loss, wrong):
    first, _ = backends
    check_a_step()
    first.shapes.clear()
    first.after = wrong and (lambda launch: launch.result.loss.mul_(1.001))
    logits, other = torch.rand(2, 4, 9)
    cause = "its (binary|distillation) kernel is off by a relative 0.001 "
    with pytest.warns(match=cause) if wrong else contextlib.nullcontext():
        assert torch.equal(loss(logits, other), loss(logits, other, backend="cpu"))
    assert first.shapes == [(5, 1003)] + [(4, 9)] * (not wrong)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("stage", [Stage.STEP, Stage.BACKWARD])
def test_later_failures_end_at_the_fallback(backends, stage, inplace):
    check_a_step()
    for backend in backends:
        backend.before = failing(KernelError("cannot launch"), stage if not inplace else None)
    with pytest.warns(RuntimeWarning, match="cannot launch") as seen:
        check_a_step(3.0, inplace_backward=inplace)
    assert len(seen) == 2 and "'torch' first" in str(seen[1].message)
    check_a_step(5.0)


def test_the_head_changes_backends_between_two_chunks(backends):
    first, second = backends
    first.before = lambda _: len(first.shapes) > 2 and failing(KernelError("late"))(_)
    case = make_head()
    with pytest.warns(RuntimeWarning, match="late"):
        loss = rjm_fast.linear_rjm_loss(
            *case[:2], case.target, linear_bias=case.bias, max_scratch_bytes=1
        )
    for grad, exact in zip(torch.autograd.grad(loss, case.inputs), unfused(case)[1], strict=True):
        assert_close(grad, exact)
    assert len(second.shapes) > 1


def test_a_named_backend_raises_and_has_no_trial(backends):
    first, _ = backends
    first.before = failing(KernelError("cannot launch"))
    with pytest.raises(RuntimeError, match="cannot launch"):
        check_a_step(backend="cuda")
    assert first.shapes == [(7, 19)]


@pytest.mark.parametrize("in_trial", [True, False])
@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("called a synchronizing CUDA operation"), ValueError()],
    ids=repr,
)
def test_no_other_error_costs_a_backend_its_place(backends, error, in_trial):
    first, second = backends
    if not in_trial:
        check_a_step()
    first.before = failing(error)
    with pytest.raises(type(error)):
        check_a_step()
    first.before = None
    check_a_step()
    assert not second.shapes and (5, 1003) in first.shapes


@pytest.mark.skipif(not torch.version.cuda, reason="needs the CUDA runtime that torch comes with")
def test_whose_fault_each_of_cudas_errors_is():
    describe = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}").cudaGetErrorString
    describe.restype = ctypes.c_char_p

    def kinds(*codes):
        return {type(gpu.classified(RuntimeError(describe(code).decode()))) for code in codes}

    assert kinds(2) == {torch.OutOfMemoryError}
    sticky = 214, 220, 700, 702, 710, *range(714, 720)
    assert kinds(3, 4, 46, *sticky, *range(900, 909)) == {RuntimeError}
    assert kinds(1, 9, 35, 98, 200, 209, 218, 222, 400, 701) == {KernelError}


def test_a_loss_without_a_kernel_goes_to_the_next_backend_alone(backends):
    first, second = backends
    del first.kernels["binary"]
    logits, target = torch.rand(2, 4, 9)
    loss = rjm_fast.binary_rjm_loss_with_logits(logits, target)
    assert_close(loss, reference.binary(logits, target)[0].mean())
    check_a_step()
    assert second.shapes == [(5, 1003), (4, 9)] and (7, 19) in first.shapes


def test_the_trial_makes_no_blocking_read(backends, monkeypatch):
    """Those are what `set_sync_debug_mode("error")` refuses."""
    logits, target, _ = make_case((7, 19))
    for name in ("item", "__float__", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, None)
    rjm_fast.rjm_loss(logits, target)
    assert backends[0].shapes == [(5, 1003), (7, 19)]


def test_a_capture_takes_the_fallback_until_the_trial_has_run(backends, monkeypatch):
    first, _ = backends
    for capturing, launched in [(True, False), (False, True), (True, True)]:
        first.shapes.clear()
        monkeypatch.setattr(guarded, "_is_being_recorded", lambda _, answer=capturing: answer)
        check_a_step()
        assert bool(first.shapes) == launched
    assert (5, 1003) not in first.shapes


@pytest.mark.parametrize("trace", ["compile", "export", "jit"])
def test_the_trial_stays_out_of_a_trace(backends, trace):
    logits, target, _ = make_case((7, 19))
    loss = rjm_fast.RJMLoss()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if trace == "compile":
            traced = torch.compile(loss, backend="aot_eager", fullgraph=True)
        elif trace == "export":
            traced = torch.export.export(loss, (logits, target)).module()
        else:
            traced = torch.jit.trace(loss, (logits, target), check_trace=False)
        assert "1003" not in str(getattr(traced, "graph", ""))
        assert_close(traced(logits * 2, target), expect(logits * 2, target).loss)
    assert backends[0].shapes[0] == (5, 1003) and not backends[1].shapes
