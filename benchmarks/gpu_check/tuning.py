"""Times a backend's single step under each candidate launch setting, and names the best."""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rjm_fast
from rjm_fast import _backends
from rjm_fast._backends import cpu, cuda, triton
from rjm_fast._backends.interface import Backend
from rjm_fast._cli.measurement import Trial

from ..harness import results, turns
from ..harness.arguments import usable_device
from ..harness.results import Run
from ..kernels import tables, trials
from ..kernels.cases import COPY, DISTILLATION, GPU, JSD, KL, LOSS, OURS, Case

_SCHEDULE = turns.Schedule(rounds=3, span=0.005, apart=False, weighed=False)
_REFERENCE_LOGITS = 1 << 26  # at a time
# In float32, as a head gives them. Memory bounds the first, and arithmetic the second.
_DISTILLATION_CASES = [Case(DISTILLATION, (2048, 128256), options=(x,)) for x in (KL, JSD)]

Candidates = dict[str, Callable[[], Backend]]
Step = Callable[[], object]


def candidates(backend: str) -> Candidates:
    if backend == "cpu":
        sets = cpu.CpuBackend().instruction_sets
        return {f"cpu {name}": functools.partial(cpu.CpuBackend, name) for name in sets}
    if backend == "cuda":
        return {
            f"cuda {n}": functools.partial(cuda.CudaBackend, x) for n, x in cuda.CANDIDATES.items()
        }
    others = {
        "triton": triton.tuning.CANDIDATES,
        "triton-distillation": triton.tuning.DISTILLATION_CANDIDATES,
    }
    settings = {"default": triton.tuning.DEFAULT, **others[backend]}
    return {f"triton {n}": functools.partial(triton.TritonBackend, x) for n, x in settings.items()}


def _check(grad: Tensor, logits: Tensor, target: Tensor) -> None:
    """Entry by entry: on wide rows a norm sees only the targets' entries."""
    rows, limits = max(_REFERENCE_LOGITS // logits[0].numel(), 1), torch.finfo(grad.dtype)
    for ours, part, classes in zip(*(x.split(rows) for x in (grad, logits, target)), strict=True):
        leaf = part.double().requires_grad_()
        loss = -(leaf.log_softmax(1).gather(1, classes.unsqueeze(1)) / 2).exp().sum()
        (exact,) = torch.autograd.grad(loss, leaf)
        if not torch.allclose(ours.double(), exact, max(2 * limits.eps, 1e-4), limits.tiny):
            raise ValueError("its gradient differs from float64's")


def _checked_step(logits: Tensor, target: Tensor, grad: Tensor, backend: str) -> Step:
    # The sum's gradient, since that of a mean over millions of rows underflows in 16 bits.
    step = functools.partial(
        rjm_fast.rjm_loss_and_grad, logits, target, out=grad, reduction="sum", backend=backend
    )
    grad.fill_(torch.nan)
    _check(step()[1], logits, target)
    return step


def _checked_distillation(logits: Tensor, teacher: Tensor, backend: str, **options: Any) -> Step:
    def gradient(student: Tensor, teacher: Tensor, backend: str) -> Tensor:
        leaf = student.detach().requires_grad_()
        loss = rjm_fast.distillation_loss(
            leaf, teacher, reduction="sum", backend=backend, **options
        )
        return torch.autograd.grad(loss, leaf)[0]

    grad, rows = gradient(logits, teacher, backend), max(_REFERENCE_LOGITS // logits.shape[1], 1)
    for ours, part, theirs in zip(*(x.split(rows) for x in (grad, logits, teacher)), strict=True):
        exact = gradient(part.double(), theirs, "torch")
        if not ((ours - exact).norm(dim=1) <= 1e-4 * exact.norm(dim=1)).all():
            raise ValueError("its gradient differs from float64's")
    grad.fill_(torch.nan)  # the next candidate may be given this memory
    return functools.partial(gradient, logits, teacher, backend)


def measure(case: Case, device: torch.device, backends: Candidates) -> list[Run]:
    """Only a candidate whose whole gradient is right is timed."""
    tensors, options = trials.draw(case, device, case.shape[0])
    logits, target = (x.detach() for x in tensors)
    grad = torch.empty_like(logits)

    def trial(name: str) -> Trial:
        if case.job == DISTILLATION:
            step = _checked_distillation(logits, target, name, **options)
        else:
            step = _checked_step(logits, target, grad, name)
        return lambda: step

    _backends.LOADERS.update(backends)
    makers: dict[str, turns.Maker] = {f"{OURS} {x}": functools.partial(trial, x) for x in backends}
    makers[COPY] = lambda: lambda: lambda: grad.copy_(logits)
    found = turns.compare(makers, device, _SCHEDULE)
    trials.forget()
    return [{"group": "tuning", "case": case.label, "contender": x, **found[x]} for x in found]


def ranking(runs: list[Run]) -> str:
    """By the geometric mean of the time in copies. One that failed in any case is left out."""
    copies: dict[str, list[float]] = {}
    for row in tables.rows_of(runs):
        copies.setdefault(row.run["contender"], []).append(1 / row.speed_over(COPY))
    failed = {run["contender"] for run in runs if "not_timed" in run}
    means = sorted((statistics.geometric_mean(x), n) for n, x in copies.items() if n not in failed)
    return "; ".join(f"{name.removeprefix(f'{OURS} ')} {mean:.2f}" for mean, name in means)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check.tuning", description=__doc__)
    parser.add_argument("backend", choices=("cuda", "triton", "triton-distillation", "cpu"))
    parser.add_argument("--device", type=usable_device, default="cuda")
    parser.add_argument("--json", type=Path, required=True)
    options = parser.parse_args()
    found = results.new("kernels", {"tuning": options.backend}, options.device)
    cases = [x for x in GPU["logits"][:3] + GPU["shapes"] if x.job == LOSS and not x.options]
    for case in _DISTILLATION_CASES if options.backend == "triton-distillation" else cases:
        sized = case.quick() if options.device.type == "cpu" else case
        found["runs"] += measure(sized, options.device, candidates(options.backend))
        results.write(found, options.json)
        print(f"best first, in copies: {ranking(found['runs'])}")
    if any("not_timed" in run for run in found["runs"]):
        raise SystemExit(tables.not_timed(found["runs"]))


if __name__ == "__main__":
    main()
