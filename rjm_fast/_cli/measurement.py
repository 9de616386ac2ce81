"""Times and weighs loss computations side by side, on any device."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__, _backends
from .._backends import cpu_memory

# Prepares one call, untimed, and returns it. A model's logits are new at each step, and
# `inplace_backward` overwrites only logits that were the last thing computed.
Trial = Callable[[], Callable[[], object]]

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_CLEAR_REFS = Path("/proc/self/clear_refs")
_TURN_SECONDS = 0.005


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


def time_loop(trial: Trial, device: torch.device, seconds: float) -> float:
    """Call it for this long, and at least once, and return the median time of a call."""
    end, times = clock(device) + seconds, [time_call(trial, device)]
    while clock(device) < end:
        times.append(time_call(trial, device))
    return statistics.median(times)


def time_interleaved(
    trials: Mapping[str, Trial], device: torch.device, rounds: int
) -> dict[str, float]:
    """Return median seconds a call. Trials take turns, so that a busy moment slows them all."""
    for trial in trials.values():
        time_call(trial, device)  # compiles and allocates
    turns: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            turns[name].append(time_loop(trial, device, _TURN_SECONDS))
    return {name: statistics.median(times) for name, times in turns.items()}


def _proc_bytes(file: str, field: str) -> int:
    return int(Path("/proc", file).read_text().split(f"{field}:")[1].split()[0]) * 1024


def available_bytes(device: torch.device) -> int | None:
    """Return how much more memory the device can give, or None where that cannot be read."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return None
    with contextlib.suppress(IndexError, OSError):
        return _proc_bytes("meminfo", "MemAvailable")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # freed pages must not count
    return _proc_bytes("self/status", "VmRSS")


def weigh(trial: Trial, device: torch.device) -> dict[str, float]:
    """Return one call's `seconds`, and what it adds to memory where that can be read.

    `peak_bytes` is the most at any moment, `held_bytes` what stays while its result is alive, and
    `result_bytes` the size of the tensors that it returns. On a CPU this is resident memory, so it
    includes what kernels allocate outside torch.
    """
    call, on_gpu = trial(), device.type == "cuda"
    on_linux = device.type == "cpu" and HAS_GLIBC and os.access(_CLEAR_REFS, os.W_OK)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    elif on_linux:
        cpu_memory.release()  # a buffer kept from an earlier call would count as free
        before = _resident_bytes()
        _CLEAR_REFS.write_text("5")  # resets the high-water mark
    start = clock(device)
    result = call()
    seconds = clock(device) - start
    if on_gpu:
        peak, held = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
    elif on_linux:
        peak, held = _proc_bytes("self/status", "VmHWM"), _resident_bytes()
    else:
        return {"seconds": seconds}
    tensors = result if isinstance(result, tuple) else (result,)
    return {
        "seconds": seconds,
        "peak_bytes": max(peak - before, 0),
        "held_bytes": max(held - before, 0),
        "result_bytes": sum(each.nbytes for each in tensors if isinstance(each, torch.Tensor)),
    }


def processor(field: str = "model name") -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(rf"^{field}\s*: (.*)", info.read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def stamp(
    device: torch.device, backend: str = "auto", libraries: Iterable[str] = ()
) -> dict[str, Any]:
    """Describe the hardware and software that a figure was measured on."""
    versions = {"rjm_fast": __version__, "torch": str(torch.__version__)}
    versions["python"] = platform.python_version()
    for name in (*libraries, *["triton"] * (device.type == "cuda")):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "date": time.strftime("%Y-%m-%d"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor(),
        "device_type": device.type,
        "threads": torch.get_num_threads(),
        "cores": os.cpu_count(),
        "backend": _backends.pick(backend, device).describe(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }
