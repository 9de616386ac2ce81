"""The one router: which way a call goes, from its tensors and from what is watching it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Final, Literal, NamedTuple

import torch
from torch import Tensor

from .. import _backends
from .._backends.interface import BackendUnavailableError
from .._base import checks, compat, storage

Route = Literal["kernel", "operator", "formula", "refused"]
KERNEL: Final = "kernel"  # a backend, called directly
OPERATOR: Final = "operator"  # a backend, behind a registered operator that tracers can record
FORMULA: Final = "formula"  # ordinary torch operations, which autograd differentiates
REFUSED: Final = "refused"

Caller = Literal["logits", "head", "sharded", "step"]  # "step" is rjm_loss_and_grad


class ForwardRoutes(NamedTuple):
    logits: Route
    logits_on_torch: Route  # with backend="torch"
    head: Route
    head_on_torch: Route
    sharded: Route
    step: Route


class BackwardRoutes(NamedTuple):
    logits: Route
    head: Route
    sharded: Route


# docs/architecture.md has the same two tables. KERNEL and OPERATOR save the same tensors for
# backward, so a checkpoint may take one and its recomputation the other.
# fmt: off
FORWARD_ROUTES = {
    "eager":             ForwardRoutes(KERNEL,   KERNEL,   KERNEL,   KERNEL,   KERNEL,  KERNEL),
    "dispatch mode":     ForwardRoutes(OPERATOR, OPERATOR, OPERATOR, OPERATOR, KERNEL,  OPERATOR),
    "torch.compile":     ForwardRoutes(OPERATOR, FORMULA,  OPERATOR, OPERATOR, KERNEL,  OPERATOR),
    "export":            ForwardRoutes(OPERATOR, FORMULA,  OPERATOR, FORMULA,  REFUSED, OPERATOR),
    "torch.jit.trace":   ForwardRoutes(OPERATOR, FORMULA,  FORMULA,  FORMULA,  REFUSED, OPERATOR),
    "other derivatives": ForwardRoutes(FORMULA,  FORMULA,  FORMULA,  FORMULA,  REFUSED, FORMULA),
    "no memory":         ForwardRoutes(FORMULA,  FORMULA,  FORMULA,  FORMULA,  REFUSED, FORMULA),
}
BACKWARD_ROUTES = {
    "eager":             BackwardRoutes(KERNEL,   KERNEL,   KERNEL),
    "traced":            BackwardRoutes(OPERATOR, OPERATOR, KERNEL),
    "other derivatives": BackwardRoutes(FORMULA,  REFUSED,  REFUSED),
}
# fmt: on


def _refuse(caller: Caller) -> RuntimeError:
    if caller == "sharded":
        return RuntimeError(
            "with the classes sharded among ranks, only first derivatives of ordinary tensors are "
            "available: no create_graph, torch.func, forward mode, export, or gradients for target "
            "and weight"
        )
    return RuntimeError(
        "a fused head has no second derivative, and its backward takes no batched or dual "
        "grad_output (create_graph, is_grads_batched); for those, call the loss on "
        "F.linear(input, linear_weight)"
    )


def forward_route(
    caller: Caller, tensors: Mapping[str, Tensor], backend: str, differentiable: Collection[str]
) -> Route:
    """Check that all that a forward pass touches are dense tensors, and choose its route.

    Kernels give the gradients of the `differentiable` ones. Those of others need the formula.
    """
    tracing = compat.is_tracing()
    symbolic = tracing and (torch.compiler.is_dynamo_compiling() or compat.is_jit_tracing())
    opaque, beyond_kernels = None, False
    for name, tensor in tensors.items():
        if symbolic or not storage.is_readable(name, tensor):
            checks.check_tensor(name, tensor)
            if not tracing or caller == "sharded" or compat.is_wrapper(tensor):
                opaque = tensor
        if tensor.requires_grad and name not in differentiable:
            beyond_kernels = torch.is_grad_enabled()
    if backend != "auto":
        _backends.check_name(backend)

    if beyond_kernels or compat.is_transformed(tensors.values()):
        context = "other derivatives"
    elif opaque is not None:
        _refuse_named_backend(backend if tracing else _backends.resolve_name(backend), opaque)
        context = "no memory"
    elif not tracing:
        context = "eager"
    elif compat.is_jit_tracing():
        context = "torch.jit.trace"
    elif compat.is_exporting():
        context = "export"
    else:
        context = "torch.compile" if symbolic else "dispatch mode"
    on_torch = backend == "torch" and caller in ("logits", "head")
    route = getattr(FORWARD_ROUTES[context], f"{caller}_on_torch" if on_torch else caller)
    if route == REFUSED:
        raise _refuse(caller)
    return route


def _refuse_named_backend(name: str, opaque: Tensor) -> None:
    if name not in ("auto", "torch"):
        raise BackendUnavailableError(
            f"backend {name!r} cannot read a {type(opaque).__name__} on {opaque.device} that has "
            "no memory of its own; use backend='auto' or 'torch'"
        )


def backward_route(caller: Caller, grad_outputs: Collection[Tensor]) -> Route:
    if torch.is_grad_enabled() or compat.is_transformed(grad_outputs):
        context = "other derivatives"
    elif compat.is_tracing():
        context = "other derivatives" if any(map(compat.is_wrapper, grad_outputs)) else "traced"
    else:
        context = "eager"
        for grad_output in grad_outputs:
            if not storage.is_readable("grad_output", grad_output):
                context = "other derivatives"
    route = getattr(BACKWARD_ROUTES[context], caller)
    if route == REFUSED:
        raise _refuse(caller)
    return route
