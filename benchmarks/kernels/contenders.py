"""rjm_fast and its peers, each as one forward and backward pass through autograd."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import rjm_fast
from rjm_fast._measure import Trial

from .cases import Case

Loss = Callable[[Tensor, Tensor], Tensor]

COPY = "copy"
OURS = "rjm_fast"  # followed by the backend's name


def rjm_formula(logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """What one would write without this package, in the logits' own dtype."""
    log_p = logits.log_softmax(1)
    loss = 1 - (log_p.gather(1, target.unsqueeze(1)) / 2).exp().mean()
    if label_smoothing:
        loss = (1 - label_smoothing) * loss + label_smoothing * (1 - (log_p / 2).exp().mean())
    return loss


def _gpu_libraries(case: Case) -> dict[str, Loss]:
    """Return the fused cross entropies that are installed and take this case."""
    losses: dict[str, Loss] = {}
    if len(case.shape) != 2:
        return losses
    with contextlib.suppress(ImportError):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        losses["Liger"] = LigerCrossEntropyLoss(label_smoothing=case.label_smoothing)
    with contextlib.suppress(ImportError):
        from quack.cross_entropy import cross_entropy

        if not case.label_smoothing:
            losses["quack"] = functools.partial(cross_entropy, inplace_backward=case.inplace)
    return losses


def losses_for(case: Case, device: torch.device, compiled: bool = True) -> dict[str, Loss]:
    smoothing = case.label_smoothing
    losses: dict[str, Loss] = {
        "cross entropy": lambda x, t: F.cross_entropy(x, t, label_smoothing=smoothing),
        "RJM formula": lambda x, t: rjm_formula(x, t, smoothing),
    }
    if compiled:
        torch.compiler.reset()
        losses |= {f"compiled {n}": torch.compile(f, dynamic=False) for n, f in losses.items()}
    if device.type == "cuda":
        losses |= _gpu_libraries(case)
    for backend in kernel_backends(device):
        losses[f"{OURS} {backend}"] = rjm_fast.RJMLoss(
            label_smoothing=smoothing, inplace_backward=case.inplace, backend=backend
        )
    return losses


def kernel_backends(device: torch.device) -> list[str]:
    """Return the kernels for this device, or the fallback if it has none."""
    suited = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}.get(device.type, ())
    return [name for name in rjm_fast.available_backends() if name in suited] or ["torch"]


def trials_for(case: Case, device: torch.device, losses: dict[str, Loss]) -> dict[str, Trial]:
    """Give every loss the same random data, and add a plain copy of the logits."""
    torch.manual_seed(0)
    leaf = torch.randn(case.shape, dtype=case.torch_dtype, device=device, requires_grad=True)
    target = torch.randint(case.shape[1], case.shape[:1] + case.shape[2:], device=device)
    source, destination = leaf.detach(), torch.zeros_like(leaf)

    def prepare(name: str) -> Callable[[], object]:
        # Liger always overwrites its input.
        logits = leaf.clone() if case.inplace or name == "Liger" else leaf

        def call() -> object:
            loss = losses[name](logits, target)
            return torch.autograd.grad(loss if case.upstream == 1 else loss * case.upstream, logits)

        return call

    trials: dict[str, Trial] = {name: functools.partial(prepare, name) for name in losses}
    trials[COPY] = lambda: lambda: destination.copy_(source)
    return trials
