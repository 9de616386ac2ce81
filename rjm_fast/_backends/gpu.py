"""What the GPU backends share: the current device, and whose fault an error is."""

from __future__ import annotations

import re

import torch

from .._core import compat
from .interface import Launch, Launcher

# The driver's words for errors that say nothing about our kernels. Triton gives no error code.
_NOT_OURS = re.compile(
    # They pass: a lack of memory, and the state of a graph capture, the process or the device.
    "out of memory|captur|initialization error|re-initialize|shutting down|busy"
    # Some kernel has faulted while it ran, and now every call in the process reports that.
    "|assert triggered|illegal|misaligned|address space|program counter|hardware|uncorrectable"
    "|launch failure|timed out"
)


class KernelError(RuntimeError):
    """One of our kernels cannot be compiled, loaded or launched, or gives wrong results."""


def classified(error: Exception) -> Exception:
    """Return what to raise for an error from the driver: a `KernelError` only if it is ours."""
    if "out of memory" in str(error):
        return torch.OutOfMemoryError(str(error))  # which callers catch to try a smaller batch
    return (RuntimeError if _NOT_OURS.search(str(error)) else KernelError)(str(error))


def index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def on_device(index: int, launcher: Launcher) -> Launcher:
    """Return a launcher that runs with this GPU current, whichever is current for its caller."""

    def launch_on_device(launch: Launch) -> None:
        if compat.current_cuda_device() == index:
            return launcher(launch)
        with torch.cuda.device(index):
            return launcher(launch)

    return launch_on_device
