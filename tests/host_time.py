"""Prints the host's time for a forward and backward on each GPU backend, with no GPU.

    python -m tests.host_time [cuda] [triton]

A step is `rjm_loss` with `backend="auto"`, autograd, and the CUDA module or Triton's own launcher,
down to a driver whose launches do nothing. It takes turns with eager cross entropy at 64 x 6 on the
CPU, which is nearly all host time too.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import rjm_fast
from rjm_fast import _backends
from rjm_fast._backends import guarded
from rjm_fast._backends.cuda import CudaBackend

from .cuda_backend import emulated
from .triton_backend import mock_gpu

_STEPS, _TURNS = 50, 20
_VOCABULARY = 50257


class MockCuda(mock_gpu.OnMockGpu, CudaBackend):
    def __init__(self):
        module, _ = emulated.fake_module()
        with (
            mock.patch("rjm_fast._backends.cuda.import_extension", return_value=module),
            mock.patch.object(CudaBackend, "_why_off", return_value=None),
        ):
            super().__init__()


BACKENDS = {"cuda": MockCuda, "triton": mock_gpu.MockTriton}


def batch(rows, classes, dtype):
    """No kernel runs, so no page is touched."""
    logits = torch.empty(rows, classes, dtype=dtype, requires_grad=True)
    return logits, torch.zeros(rows, dtype=torch.int64)


def stepper(loss, batches, options=lambda _: {}):
    turn = itertools.count()

    def step():
        number = next(turn)
        logits, target = batches[number % len(batches)]
        loss(logits, target, **options(number)).backward()
        logits.grad = None

    return step


def cases():
    memory, targets = batch(3000, _VOCABULARY, torch.bfloat16)

    def first(rows):
        return memory.detach()[:rows].requires_grad_(), targets[:rows]

    wide, loss = [first(512)], rjm_fast.rjm_loss
    return {
        "64 x 6": stepper(loss, [batch(64, 6, torch.float32)]),
        f"512 x {_VOCABULARY}": stepper(loss, wide),
        "a normalizer and q that change": stepper(
            loss, wide, lambda n: {"normalizer": 1.0 + n, "q": 0.5 - n * 1e-6}
        ),
        "100 row counts in turn": stepper(loss, [first(512 + n) for n in range(100)]),
        "a row count never seen": stepper(loss, [first(rows) for rows in range(700, 3000)]),
    }


def microseconds(step):
    start = time.thread_time()
    for _ in range(_STEPS):
        step()
    return (time.thread_time() - start) / _STEPS * 1e6


def measure(name):
    backend, cpu = BACKENDS[name](), torch.device("cpu")
    auto = _backends._picked["auto", cpu] = guarded.GuardedBackend(cpu, lambda: iter([backend]))
    auto._proven["softmax"] = backend  # it could not pass its trial
    theirs = stepper(
        F.cross_entropy, [(torch.randn(64, 6).requires_grad_(), batch(64, 6, None)[1])]
    )
    for label, ours in cases().items():
        microseconds(ours), microseconds(theirs)
        turns = [(microseconds(ours), microseconds(theirs)) for _ in range(_TURNS)]
        ratio = statistics.median(mine / other for mine, other in turns)
        mine, other = map(statistics.median, zip(*turns, strict=True))
        print(f"{name:<8}{label:<32}{mine:>6.0f}{other:>8.0f}{ratio:>7.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=list(BACKENDS), help="default: both")
    names = parser.parse_args().backends
    if "TRITON_LIBCUDA_PATH" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            # As a GPU's allocator would, this one keeps the gradient's memory.
            warm = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
            environment = os.environ | mock_gpu.build_driver(Path(folder)) | warm
            command = [sys.executable, "-m", __spec__.name, *names]
            sys.exit(subprocess.run(command, env=environment).returncode)
    mock_gpu.pretend_gpus()
    mock_gpu.driver().set_device(mock_gpu.GPU.index)
    torch.Tensor.is_cpu = False  # so that nothing is decided from a tensor's values
    print(f"{'microseconds':<40}{'ours':>6}{'torch':>8}{'ratio':>7}")
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
