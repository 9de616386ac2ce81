"""Counts what the kernels move through global memory, and holds the manual to its tables."""

import math

import pytest
import torch

from buildsys.ninja import CSRC
from rjm_fast._losses.loss import Extras

from ..problems import problem_of, run_backward, run_forward, run_step
from ..ptx.emulator import Traffic
from .emulated import H100

pytestmark = [pytest.mark.ptx, pytest.mark.slow]
MANUAL = (CSRC.parent / "docs/cuda.md").read_text()

# A few rows on one multiprocessor are laid out as many are on 132.
CASES = {
    "`(N, 10)` float32": ((512, 10), torch.float32, 1),
    "`(N, 21, 64, 64)` bfloat16": ((1, 21, 4096), torch.bfloat16, 1),
    "`(N, 150, 33, 33)` float32": ((2, 150, 1089), torch.float32, 1),
    "`(N, 4000, 8, 8)` float32": ((1, 4000, 64), torch.float32, 1),
    "`(N, 1000)` float32": ((16, 1000), torch.float32, 1),
    "`(N, 50257)` bfloat16": ((8, 50257), torch.bfloat16, 1),
    "`(N, 128256)` bfloat16": ((1, 128256), torch.bfloat16, 1),
    "`(N, 128256)` float32": ((1, 128256), torch.float32, 1),
    "`(2, 128256)` float32": ((2, 128256), torch.float32, H100.multiprocessors),
}


def _traffic(backend):
    return Traffic(*map(sum, zip(backend.traffic("logits"), backend.traffic("grad"), strict=True)))


def _form(config):
    name = "tiles" if config.tiles else "wide rows"
    return name + (", split-K" if config.splits > 1 else "")


@pytest.mark.parametrize("case", CASES)
def test_the_manual_has_the_counted_traffic(emulate, case):
    shape, dtype, multiprocessors = CASES[case]
    backend = emulate(H100._replace(multiprocessors=multiprocessors)).backend
    logits = torch.randn(shape).to(dtype)
    problem = problem_of(logits, torch.randint(shape[1], (shape[0], *shape[2:])))
    grad = torch.empty_like(logits)
    state = run_forward(backend, problem).state
    assert backend.traffic("logits").read == logits.nbytes
    run_backward(backend, problem, state, None, grad, 2.0)
    assert backend.traffic("logits").read == backend.traffic("grad").written == logits.nbytes
    run_step(backend, problem, grad)
    step, config = _traffic(backend), backend.config

    assert step.written == logits.nbytes
    in_packs = (step.read_in_vectors + step.written_in_vectors) / (step.read + step.written)
    share = math.floor(1000 * in_packs) / 10
    assert (
        f"| {case} | {_form(config)} | {step.read / logits.nbytes:.2f} | 1 | {share:g}% |" in MANUAL
    )


def test_an_unaligned_view_still_moves_packs(emulate):
    backend = emulate(H100._replace(multiprocessors=1)).backend
    logits = torch.randn(2, 4, 50257).bfloat16()[:, :-1].transpose(1, 2)
    run_step(backend, problem_of(logits, torch.randint(50257, (2, 3))), torch.empty_like(logits))
    step = _traffic(backend)
    assert step.read < 1.001 * logits.nbytes and step.written == logits.nbytes
    assert min(step.read_in_vectors, step.written_in_vectors) > 0.999 * logits.nbytes


def test_probability_targets_cost_no_further_read_of_the_logits(emulate):
    backend = emulate(H100).backend
    logits = torch.randn(8, 1000)
    run_step(backend, problem_of(logits, logits.softmax(1)), torch.empty_like(logits))
    assert backend.traffic("logits").read == logits.nbytes
    assert backend.traffic("target").read == 2 * logits.nbytes


@pytest.mark.parametrize(
    ("extras", "rows_read"),
    [(Extras(), 2), (Extras(row_loss=True), 4), (Extras(stats=True, entropy=True), 8)],
)
def test_masked_wide_rows_are_read_only_for_extras(emulate, extras, rows_read):
    backend = emulate(H100).backend
    logits, target = torch.randn(8, 1000), torch.tensor([3, -100] * 4)
    problem = problem_of(logits, target, sample_weight=torch.tensor([0.5] * 4 + [0.0] * 4))
    run_step(backend, problem, torch.empty_like(logits), extras=extras)
    assert _traffic(backend)[:2] == (rows_read * 4000, logits.nbytes)


@pytest.mark.parametrize("shape", [(512, 10), (1, 21, 512), (4, 5000)], ids=str)
def test_a_steady_grad_output_takes_one_read_and_one_write(emulate, shape):
    backend = emulate(H100._replace(multiprocessors=1)).backend
    logits, target = torch.randn(shape), torch.randint(shape[1], (shape[0], *shape[2:]))
    problem = problem_of(logits, target, sample_weight=torch.rand(target.shape) + 0.5)
    grad, guess, passes = torch.empty_like(logits), 1.0, []
    for grad_output in torch.tensor([1.0, 1.0000001, 0.25, 0.25, -65536.0, -65536.0, 0.0, 0.0]):
        state, step = run_step(backend, problem, grad, guess).state, _traffic(backend)
        launches = len(backend.runs)
        run_backward(backend, problem, state, None, grad, grad_output, guess)
        guess, backward = float(grad_output), _traffic(backend)
        assert launches + len(backend.runs) == 3
        assert step.read + backward.read == step.written + backward.written
        passes.append((step.read + backward.read) / logits.nbytes)
    assert passes == [1, 2, 2, 1, 2, 1, 2, 2]  # a guess of 0 may have the other sign
