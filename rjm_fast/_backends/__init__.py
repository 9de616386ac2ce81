"""The one place that loads and picks backends."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Iterator

import torch

from . import composed
from .fallback import FallbackBackend
from .guarded import GuardedBackend
from .interface import Backend, BackendUnavailableError


def _lazy(module: str, class_name: str) -> Callable[[], Backend]:
    return lambda: getattr(importlib.import_module(module, __name__), class_name)()


# Each is imported on first use, so that CPU users never load Triton or CUDA.
LOADERS: dict[str, Callable[[], Backend]] = {
    "cpu": _lazy(".cpu", "CpuBackend"),
    "triton": _lazy(".triton", "TritonBackend"),
    "cuda": _lazy(".cuda", "CudaBackend"),
    "torch": FallbackBackend,
}
# CUDA keeps a long row in shared memory, and so reads it once where Triton reads it twice.
PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
# Where kernels depend on the user's driver and compiler, so that "auto" tries them out first.
GUARDED_DEVICES = ("cuda",)

_loaded: dict[str, Backend | str] = {}
_picked: dict[tuple[str, torch.device], Backend] = {}  # by the option's value and the device


def load(name: str) -> Backend | str:
    """Return the backend, or why this machine cannot run it."""
    if name not in _loaded:
        try:
            _loaded[name] = LOADERS[name]()
        except BackendUnavailableError as error:
            _loaded[name] = str(error)
    return _loaded[name]


def available_backends() -> list[str]:
    """List the backends that can run on this machine.

    ``rjm-fast info`` says why the others cannot.

    Returns:
        Values for the option ``backend``, with the fallback, ``"torch"``, last.

    Example:
        >>> "torch" in available_backends()
        True
    """
    return [name for name in LOADERS if isinstance(load(name), Backend)]


def check_name(name: object, source: str = "backend") -> None:
    if not isinstance(name, str) or (name != "auto" and name not in LOADERS):
        accepted = ", ".join(repr(known) for known in ("auto", *LOADERS))
        raise ValueError(f"{source} must be one of {accepted}, got {name!r}")


def resolve_name(name: str) -> str:
    return (os.environ.get("RJM_FAST_BACKEND") or name) if name == "auto" else name


def pick(name: str, device: torch.device, kernel: str = "softmax") -> Backend:
    """Return the backend that `name` means for `device`. One that is named never falls back."""
    resolved = resolve_name(name)
    backend = _picked.get((resolved, device))
    if backend is None:
        check_name(resolved, "RJM_FAST_BACKEND" if name == "auto" else "backend")
        backend = _pick_best(device) if resolved == "auto" else _pick_named(resolved, device)
        _picked[resolved, device] = backend
    if resolved != "auto" or backend.kernel(kernel) or kernel in composed.KERNELS:
        return backend
    return pick("torch", device)


def _try(name: str, device: torch.device) -> Backend | str:
    backend = load(name)
    return backend if isinstance(backend, str) else backend.refusal(device) or backend


def _pick_named(name: str, device: torch.device) -> Backend:
    backend = _try(name, device)
    if isinstance(backend, str):
        raise BackendUnavailableError(f"backend {name!r} cannot run on {device}: {backend}")
    return backend


def _pick_best(device: torch.device) -> Backend:
    if device.type in GUARDED_DEVICES:
        return GuardedBackend(device, lambda: _candidates(device))
    return next(_candidates(device))


def _candidates(device: torch.device) -> Iterator[Backend]:
    """Yield the backends that can run on `device`, best first, and load each only when asked."""
    names, reasons = PREFERRED.get(device.type, ()), []
    for name in names:
        backend = _try(name, device)
        if isinstance(backend, Backend):
            yield backend
        else:
            reasons.append(f"{name}: {backend}")
    if names and len(reasons) == len(names):
        warnings.warn(
            f"rjm_fast is using its slower PyTorch fallback on {device} ({'; '.join(reasons)}). "
            "Pass backend='torch' to silence this.",
            RuntimeWarning,
            stacklevel=2,
        )
    yield _pick_named("torch", device)


def name_behind_auto(device: torch.device) -> str:
    backend = pick("auto", device)
    return (backend.current if isinstance(backend, GuardedBackend) else backend).name
