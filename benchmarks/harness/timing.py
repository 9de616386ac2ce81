"""The one timer, and the one scale for memory."""

from __future__ import annotations

import ctypes
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

from rjm_fast._backends import cpu_memory

# Prepares one call, untimed, and returns it. A model's logits are new at each step, and
# `inplace_backward` overwrites only logits that were the last thing computed.
Trial = Callable[[], Callable[[], object]]

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_PROCESS = Path("/proc/self")


def clock(device: torch.device) -> float:
    """Return the time once the device is idle, so that a difference includes the host's work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def time_call(trial: Trial, device: torch.device) -> float:
    call = trial()
    start = clock(device)
    call()
    return clock(device) - start


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", (_PROCESS / "status").read_text())
    return int(kibibytes) * 1024


def _resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def weigh(trial: Trial, device: torch.device) -> dict[str, float]:
    """Return one call's `seconds`, and what it adds to memory where that can be read.

    `peak_bytes` is the most at any moment, `held_bytes` what stays while its result is alive, and
    `result_bytes` the size of the tensors that it returns. On a CPU this is resident memory, so it
    includes what kernels allocate outside torch. Buffers that rjm_fast keeps for reuse are freed
    first, so that they count as this call's.
    """
    call, on_gpu = trial(), device.type == "cuda"
    on_linux = device.type == "cpu" and HAS_GLIBC and (_PROCESS / "clear_refs").exists()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    elif on_linux:
        cpu_memory.release()
        before = _resident_bytes()
        (_PROCESS / "clear_refs").write_text("5")  # resets the high-water mark
    start = clock(device)
    result = call()
    seconds = clock(device) - start
    if on_gpu:
        peak, held = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
    elif on_linux:
        peak, held = _status_bytes("VmHWM"), _resident_bytes()
    else:
        return {"seconds": seconds}
    tensors = result if isinstance(result, tuple) else (result,)
    return {
        "seconds": seconds,
        "peak_bytes": max(peak - before, 0),
        "held_bytes": max(held - before, 0),
        "result_bytes": sum(each.nbytes for each in tensors if isinstance(each, torch.Tensor)),
    }
