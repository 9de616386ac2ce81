"""Prints the host's microseconds for a step of the Triton backend, with the launches stubbed.

    python -m tests.triton_backend.host_time

It is the public function, autograd and Triton's own launcher, down to a mock of the driver.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch

import rjm_fast
from rjm_fast._backends.triton import TritonBackend

from . import mock_gpu

_STEPS = 100


def measure():
    mock_gpu.pretend_gpus()
    mock_gpu.current.append(1)
    torch.Tensor.is_cpu = False  # so that nothing is decided from a tensor's values
    TritonBackend.refusal = lambda *_: None
    TritonBackend.launch = lambda backend, launch: backend._queue(1).submit(launch)
    logits = torch.empty(512, 50257, dtype=torch.bfloat16, requires_grad=True)
    target = torch.zeros(512, dtype=torch.int64)

    def step():
        rjm_fast.rjm_loss(logits, target, backend="triton").backward()
        logits.grad = None

    return (
        min(timeit.repeat(step, timer=time.process_time, number=_STEPS, repeat=25)) / _STEPS * 1e6
    )


if __name__ == "__main__":
    if "TRITON_LIBCUDA_PATH" in os.environ:
        print(f"{measure():.0f}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            # As a GPU's allocator would, this one keeps the gradient's memory.
            warm = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
            environment = os.environ | mock_gpu.build_driver(Path(folder)) | warm
            subprocess.run([sys.executable, "-m", __spec__.name], env=environment, check=True)
