"""Whole gradients of the GPU kernels at real widths, with the real launch settings.

A GPU takes enough rows to fill it. The emulator takes a few on one processor, which are laid out
as many are on 132.
"""

import functools
import math
import mmap
from unittest import mock

import pytest
import torch

from .cuda_backend.emulated import H100, EmulatedCuda
from .problems import problem_of, run_step
from .reference import assert_close, expect
from .samples import OPTIONS, make_case
from .subjects import SUBJECTS
from .subjects.subject import EMULATED, Subject
from .subjects.triton import needs_triton
from .triton_backend.emulated import EmulatedTriton

_ON_ONE_PROCESSOR = [
    Subject(
        "cuda-ptx-real",
        make=functools.partial(EmulatedCuda, H100._replace(multiprocessors=1), order=1),
        marks=EMULATED,
    ),
    Subject(
        "triton-ptx-real",
        make=functools.partial(EmulatedTriton, processors=1, order=1),
        marks=(*EMULATED, needs_triton),
    ),
]
_ON_A_GPU = [subject for subject in SUBJECTS if subject.device == "cuda"]
_AS_THEY_ARE = [s for s in SUBJECTS if s.label in ("cuda-ptx", "triton-ptx")]


def on(subjects):
    return pytest.mark.parametrize("kernel", [each.param() for each in subjects], indirect=True)


# The shape in the emulator, how often a GPU repeats its rows, the dtype and the options.
CASES = [
    ((2, 32000), 1100, torch.bfloat16, "default"),
    ((3, 50257), 100, torch.bfloat16, "default"),
    ((2, 128256), 150, torch.bfloat16, "default"),
    ((2, 262144), 150, torch.bfloat16, "default"),
    ((2, 32000), 150, torch.float16, "softcap"),
    ((3, 50257), 100, torch.float32, "smoothing"),
    ((2, 128256), 150, torch.float32, "default"),
    ((2, 32000), 150, torch.float32, "everything_probabilities"),
    ((4, 16000), 100, torch.float32, "default"),
    ((5000, 10), 200, torch.float32, "default"),
    ((1, 21, 64, 64), 32, torch.bfloat16, "default"),
    ((2, 150, 33, 33), 8, torch.float32, "weight"),
    ((1, 1500, 8, 8), 300, torch.float32, "default"),
]


@on([*_ON_ONE_PROCESSOR, *_ON_A_GPU])
@pytest.mark.parametrize(("shape", "repeats", "dtype", "name"), CASES, ids=str)
def test_a_large_batch(kernel, shape, repeats, dtype, name):
    repeats = repeats if kernel.device == "cuda" else 1
    logits, target, options = make_case(shape, dtype, OPTIONS[name], kernel.device)
    options["reduction"], scale = "sum", 64.0
    expected = expect(logits, target, scale, **options)
    logits, target = (torch.cat([x] * repeats) for x in (logits, target))
    step = kernel.step(logits, target, grad_scale=scale, **options)
    for loss, grad in (step, kernel.loss_and_grad(logits, target, scale, **options)):
        assert_close(loss, repeats * expected.loss)
        copies = grad.unflatten(0, (repeats, -1))
        assert_close(copies[0], expected.grad)
        torch.testing.assert_close(copies, copies[:1].expand_as(copies), rtol=2**-7, atol=1e-30)


@on([*_AS_THEY_ARE, *_ON_A_GPU])
@pytest.mark.parametrize("shape", [(2, 262144), (1, 1_000_003)], ids=str)
def test_rows_too_few_to_fill_the_gpu(kernel, shape):
    logits, target, _ = make_case(shape, device=kernel.device)
    expected, (loss, grad) = expect(logits, target), kernel.step(logits, target)
    assert_close(loss, expected.loss)
    assert_close(grad, expected.grad)


@pytest.mark.ptx
@pytest.mark.slow
@pytest.mark.parametrize(("shape", "repeats", "dtype", "_"), CASES, ids=str)
def test_the_emulator_gets_the_cuda_plan_of_the_large_batch(shape, repeats, dtype, _):
    def plan(backend, rows):
        logits = torch.empty(rows, shape[1], math.prod(shape[2:]), dtype=dtype)
        config = backend.launch_config(logits)
        return config.tiles, config.threads, config.team, config.splits, config.held

    assert plan(_ON_ONE_PROCESSOR[0].make(), shape[0]) == plan(EmulatedCuda(), shape[0] * repeats)


@pytest.mark.ptx
@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(("shape", "repeats", "dtype", "_"), CASES, ids=str)
def test_the_emulator_gets_the_triton_plan_of_the_large_batch(
    monkeypatch, shape, repeats, dtype, _
):
    def plan(backend, rows):
        kernels = []
        monkeypatch.setattr(backend, "load", lambda *x: kernels.append(x) or (lambda *_: None))
        logits = torch.empty(rows, shape[1], math.prod(shape[2:]), dtype=dtype)
        target = torch.empty(rows, logits.shape[2], dtype=torch.int64)
        backend.checks_targets = True
        with mock.patch.object(backend, "memory_of"):  # nothing runs, so nothing is written
            run_step(backend, problem_of(logits, target, reduce=False, divisor=1.0), logits)
        return kernels

    few = plan(_ON_ONE_PROCESSOR[1].make(), shape[0])
    assert few == plan(EmulatedTriton(), shape[0] * repeats) != []


@on(_ON_ONE_PROCESSOR)
@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((3, 301), (2**30 + 1, 1)),
        ((3, 20001), (2**30 + 8, 1)),
        ((3, 301), (2**30 + 1, 2)),
        ((2, 301), (1, 2**23)),
        ((301, 21), (2**23, 1)),
        ((1, 20, 36), (0, 2**27, 1)),
        ((1, 6, 3), (0, 1, 2**30 + 2)),
        ((3, 21, 64), (2**30 + 8, 64, 1)),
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
