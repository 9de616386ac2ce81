"""Tests of the GPU launch path. `test_launcher.py` runs them in a process with the mock driver."""

import concurrent.futures
import ctypes
import gc

import pytest
import torch

import rjm_fast
from rjm_fast._backends.gpu import KernelError
from rjm_fast._backends.sampling import Sampling, SparseProduct
from rjm_fast._backends.triton import runners
from rjm_fast._backends.triton.reduction import ResetSpec
from rjm_fast._losses.loss import Extras

from ..problems import problem_of, run_step
from . import mock_gpu
from .mock_gpu import GPU, MockTriton, variable

mock_gpu.pretend_gpus()
launched, compiled = mock_gpu.check_launches()

INVALID_VALUE, OUT_OF_MEMORY, DEVICE_ASSERT = 1, 2, 710


@pytest.fixture
def set_variable():
    changed = []
    yield lambda name, value: changed.append(name) or setattr(variable(name), "value", value)
    for name in changed:
        variable(name).value = 0


def step(backend, rows=1000, dtype=torch.float32, row_loss=False, **options):
    logits, target = torch.empty(rows, 24, dtype=dtype), torch.zeros(rows, dtype=torch.int64)
    problem = problem_of(logits, target, logit_scale=1 / 3, **options)
    launched.clear()
    before = variable("launches").value
    run_step(backend, problem, logits, extras=Extras(row_loss=row_loss))
    assert variable("launches").value - before == len(launched) > 0


def test_a_missing_c_compiler_is_a_refusal(monkeypatch, tmp_path):
    """It is first, as Triton builds its helper module once."""
    monkeypatch.setenv("CC", str(tmp_path / "no-such-cc"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    reason = MockTriton().refusal(GPU)
    script = tmp_path / "no-such-cc"  # Triton remembers the compiler's path
    script.write_text('#!/bin/sh\nexec cc "$@"')
    script.chmod(0o755)
    assert "cannot build a kernel" in reason and "no-such-cc" in reason


def test_a_lack_of_memory_is_no_refusal(set_variable):
    backend = MockTriton()
    set_variable("injected_error", OUT_OF_MEMORY)
    with pytest.raises(torch.OutOfMemoryError):
        backend.refusal(GPU)
    set_variable("injected_error", 0)
    assert backend.refusal(GPU) is None


def test_an_old_gpu_is_refused():
    reason = MockTriton().refusal(torch.device("cuda", 0))
    assert "compute capability 8.0 or later, and this GPU has 7.5" in reason


def test_no_size_or_option_value_compiles_anything():
    backend = MockTriton()
    step(backend)
    assert launched == ["count", "held"]
    before = len(compiled)
    for rows in (1, 2, 16, 17, 4096, 100_001):
        step(backend, rows)
    for value in (1, 0.25, 0.0, 1e-50, torch.tensor(0.3)):
        step(backend, q=value, ce_weight=value, ignore_index=2**40, divisor=value)
    step(backend, sample_weight=torch.ones(1000), row_loss=True)
    assert len(compiled) == before


def test_the_tensors_device_and_its_current_stream():
    """Backward runs in one of autograd's threads, which starts with no context."""
    logits = torch.empty(1000, 24, requires_grad=True)
    loss = rjm_fast.rjm_loss(logits, torch.zeros(1000, dtype=torch.int64), backend="triton")
    assert torch.cuda.current_device() == 0
    mock_gpu.streams[GPU.index] += 2
    launched.clear()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit((loss * 3).backward).result()
    assert launched
    with torch.cuda.device(GPU):
        step(MockTriton())


def test_no_kernel_is_ever_unloaded(set_variable):
    """Not one that spills, in mid-capture, nor one that only a captured graph still holds."""
    set_variable("capturing", 1), set_variable("spilled_bytes", 8)
    step(MockTriton(), 3, torch.float64)
    gc.collect()
    assert [metadata.maxnreg for metadata in compiled[-2:]] == [None, 255]
    assert variable("unloads").value == 0


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (INVALID_VALUE, KernelError),
        (OUT_OF_MEMORY, torch.OutOfMemoryError),
        (DEVICE_ASSERT, RuntimeError),
    ],
)
def test_a_failed_launch_says_whose_fault_it_is(set_variable, code, kind):
    backend = MockTriton()
    step(backend)
    set_variable("injected_error", code)
    with pytest.raises(RuntimeError, match="Triton Error") as raised:
        step(backend)
    assert raised.type is kind


def test_the_mock_refuses_what_a_driver_would(set_variable):
    set_variable("argument_count", 0)  # it would copy as many as the last kernel had
    spec = ResetSpec("fp32")
    compiled_kernel = runners.compile_kernel("reset", spec, runners._target_of(GPU.index))

    def zeros(types):
        return tuple(map(zeros, types)) if isinstance(types, tuple) else 0

    def launch(stream):
        run(1, 1, 1, stream, *fixed, None, None, None, zeros(spec.argument_types()), spec)

    def refused():
        return pytest.raises(RuntimeError, match="invalid resource handle")

    with torch.cuda.device(GPU):
        run = compiled_kernel.run
        fixed = compiled_kernel.function, compiled_kernel.packed_metadata
        launch(mock_gpu.streams[1])
        with refused():
            launch(mock_gpu.streams[0])
        with torch.cuda.device(0), refused():
            launch(mock_gpu.streams[0])
        mock_gpu.driver().cuModuleUnload(ctypes.c_void_p(compiled_kernel.module))
        compiled_kernel.module = None
        with refused():
            launch(mock_gpu.streams[1])


def test_the_sampled_gradient():
    backend, grad = MockTriton(), torch.empty(300, 24)
    ids, values = torch.zeros(300, 8, dtype=torch.int32), torch.zeros(300, 8)
    launched.clear()
    backend.run(Sampling(grad, torch.empty(300, dtype=torch.float64), ids, values))
    backend.run(SparseProduct(ids, values, grad, torch.empty(24, 24), True, False))
    assert launched == ["sample", "sum_bags"]


def test_the_binary_and_distillation_losses():
    """Their arguments nest more deeply, and Triton's launcher must take them."""
    logits, other = torch.empty(2, 300, 24).unbind()
    launched.clear()
    rjm_fast.binary_rjm_loss_with_logits(logits, other, pos_weight=other[0], backend="triton")
    rjm_fast.distillation_loss(logits, other, backend="triton")
    assert launched == ["reset", "binary", "reset", "distillation"]
    before = len(compiled)
    for rows in (1, 17, 299):
        leaf, mask = logits[:rows].requires_grad_(), torch.ones(rows, dtype=torch.bool)
        options = {"mask": mask, "temperature": rows, "backend": "triton"}
        (2 * rjm_fast.distillation_loss(leaf, other[:rows], **options)).backward()
    assert len(compiled) == before
