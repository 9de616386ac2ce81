"""What the GPU backends share: the current device, and whose fault an error is."""

from __future__ import annotations

import contextlib
import re

import torch

from .._base import compat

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


def address_of(tensor: torch.Tensor | None) -> int:
    """A kernel gets 0 for a tensor that is absent."""
    return 0 if tensor is None else tensor.data_ptr()


def index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a GPU current for a launch, whichever is current for the caller."""
    is_current = device.type != "cuda" or compat.current_cuda_device() == device.index
    return contextlib.nullcontext() if is_current else torch.cuda.device(device.index)
