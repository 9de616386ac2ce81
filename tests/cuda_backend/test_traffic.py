"""Counts what the kernels move through global memory, and holds the manual to its tables."""

import math

import pytest
import torch

from buildsys.ninja import CSRC
from rjm_fast._backends.cuda import Settings

from .backend import H100, problem_of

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


def _form(plan):
    name = "tiles" if plan.tiles else "wide rows"
    return name + (", sliced" if plan.slices > 1 else "")


@pytest.mark.parametrize("case", CASES)
def test_the_manual_has_the_counted_traffic(shim, case):
    shape, dtype, multiprocessors = CASES[case]
    backend = shim(H100._replace(multiprocessors=multiprocessors)).backend
    logits = torch.randn(shape).to(dtype)
    problem = problem_of(logits, torch.randint(shape[1], (shape[0], *shape[2:])))
    grad = torch.empty_like(logits)
    state = backend.forward(problem).state
    forward = backend.last
    backend.backward(problem, state, None, grad, 2.0)
    backward = backend.last
    backend.step(problem, grad)
    step = backend.last

    assert (forward.read, backward.read) == (logits.nbytes, logits.nbytes)
    assert (forward.written, backward.written, step.written) == (0, logits.nbytes, logits.nbytes)
    in_packs = (step.read_in_packs + step.written_in_packs) / (step.read + step.written)
    share = math.floor(1000 * in_packs) / 10
    assert (
        f"| {case} | {_form(step)} | {step.read / logits.nbytes:.2f} | 1 | {share:g}% |" in MANUAL
    )


def test_an_unaligned_view_still_moves_packs(shim):
    backend = shim(H100._replace(multiprocessors=1)).backend
    logits = torch.randn(2, 4, 50257).bfloat16()[:, :-1].transpose(1, 2)
    backend.step(problem_of(logits, torch.randint(50257, (2, 3))), torch.empty_like(logits))
    step = backend.last
    assert step.read < 1.001 * logits.nbytes and step.written == logits.nbytes
    assert step.read_in_packs > 0.999 * step.read and step.written_in_packs > 0.999 * step.written


def test_probability_targets_cost_no_further_read_of_the_logits(shim):
    backend = shim(H100).backend
    logits = torch.randn(8, 1000)
    backend.step(problem_of(logits, logits.softmax(1)), torch.empty_like(logits))
    assert (backend.last.read, backend.last.probabilities_read) == (
        logits.nbytes,
        2 * logits.nbytes,
    )


def test_ignored_wide_rows_are_not_read(shim):
    backend = shim(H100).backend
    logits, target = torch.randn(8, 1000), torch.tensor([3, -100] * 4)
    backend.step(problem_of(logits, target), torch.empty_like(logits))
    assert (backend.last.read, backend.last.written) == (logits.nbytes // 2, logits.nbytes)


def test_the_manual_has_the_settings():
    for name, value in Settings()._asdict().items():
        assert f"| `{name}` | {value} |" in MANUAL
