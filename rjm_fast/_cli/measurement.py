"""Times and weighs loss computations side by side, on any device."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__, _backends
from .._backends import cpu_memory

# Prepares one call, untimed, and returns it.
Trial = Callable[[], Callable[[], object]]

_SHORTEST_TURN_SECONDS = 0.005
_MORE_THAN_ANY_L2_CACHE = 256 << 20  # bytes


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def wall_seconds(call: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def _time_with_events(trial: Trial, device: torch.device, calls: int) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    evictor = torch.empty(_MORE_THAN_ANY_L2_CACHE, dtype=torch.uint8, device=device)
    with torch.cuda.device(device):
        for start, end in events:
            call = trial()
            evictor.zero_()
            start.record()
            call()
            end.record()
    synchronize(device)
    return [start.elapsed_time(end) / 1e3 for start, end in events]


def time_calls(trial: Trial, device: torch.device, calls: int) -> list[float]:
    """Return the seconds of each call in a loop.

    Each is prepared just before it runs, as a model's logits are: `inplace_backward` overwrites
    only logits that were the last thing computed.
    """
    if device.type == "cuda":
        return _time_with_events(trial, device, calls)
    return [wall_seconds(trial(), device) for _ in range(calls)]


def time_interleaved(
    trials: Mapping[str, Trial],
    device: torch.device,
    rounds: int,
    most_repeats: int = 100,
) -> dict[str, float]:
    """Return median seconds a call. Trials take turns, so that a busy moment slows them all."""
    repeats = {}
    for name, trial in trials.items():
        time_calls(trial, device, 1)  # compiles and allocates
        enough = most_repeats > 1 and _SHORTEST_TURN_SECONDS / time_calls(trial, device, 1)[0]
        repeats[name] = min(max(int(enough), 1), most_repeats)
    samples: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            samples[name] += time_calls(trial, device, repeats[name])
    return {name: statistics.median(values) for name, values in samples.items()}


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


def peak_bytes(trial: Trial, device: torch.device) -> int | None:
    """Return the most memory that one call adds, or None where that cannot be read.

    On a CPU it is resident memory, which includes what kernels allocate outside torch.
    """
    call = trial()
    if device.type == "cuda":
        synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    cpu_memory.release()  # a buffer kept from an earlier call would count as free
    try:
        ctypes.CDLL(None).malloc_trim(0)  # freed pages must not count as already resident
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _proc_bytes("self/status", "VmRSS")
    except (AttributeError, IndexError, OSError, TypeError):
        return None
    call()
    return max(_proc_bytes("self/status", "VmHWM") - before, 0)


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def stamp(device: torch.device, backend: str = "auto") -> dict[str, Any]:
    """Describe the hardware and software that a figure was measured on."""
    versions = {"rjm_fast": __version__, "torch": str(torch.__version__)}
    if device.type == "cuda":
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions["triton"] = metadata.version("triton")
    return {
        "date": time.strftime("%Y-%m-%d"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "device_type": device.type,
        "threads": torch.get_num_threads(),
        "cores": os.cpu_count(),
        "backend": _backends.pick(backend, device).describe(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {**versions, "python": platform.python_version()},
    }
