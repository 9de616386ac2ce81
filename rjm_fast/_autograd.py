"""Runs a checked problem by the route that its context allows: kernel, operator or formula."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch import Tensor

from . import _backends, _context, _formula, _ops
from ._backends.interface import Backend, Options, Problem, check_target_range
from ._backends.native import BackendUnavailableError

Outputs = tuple[Tensor, "Tensor | None", "Tensor | None"]  # loss, nll, prediction


class _Plan(enum.Enum):
    GUESS = enum.auto()  # forward also writes the gradient for an upstream value of 1
    DEFER = enum.auto()  # backward allocates and writes it
    OVERWRITE = enum.auto()  # backward writes it over the logits


class _KernelLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, job: tuple[Problem, Backend, _Plan, bool]
    ) -> Tensor | Outputs:
        problem, backend, plan, with_stats = job
        _, target, weight, options = problem
        if plan is _Plan.GUESS:
            guess = backend.new_gradient(logits)
            loss, state, nll, prediction = backend.step(problem, guess, 1.0, with_stats)
            ctx.job = options, backend, plan, [guess]
        else:
            loss, state, nll, prediction = backend.forward(problem, with_stats)
            ctx.job = options, backend, plan, []
        # Backward reads these two again, so autograd must notice if they change.
        q = None if type(options.q) is float else options.q
        ce_weight = None if type(options.ce_weight) is float else options.ce_weight
        pivots = None if target.dtype is torch.int64 else prediction
        ctx.save_for_backward(logits, target, weight, state, pivots, q, ce_weight)
        if not with_stats:
            return loss
        ctx.mark_non_differentiable(nll, prediction)
        ctx.set_materialize_grads(False)
        return loss, nll, prediction

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, None]:
        if upstream is None:
            return None, None
        logits, target, weight, state, pivots, _q, _ce_weight = ctx.saved_tensors
        options, backend, plan, guesses = ctx.job
        plain = _context.is_plain_backward(upstream)
        # The guess is handed over once and forgotten: whoever gets it may change it.
        if plain and guesses and upstream.is_cpu and upstream.item() == 1:
            return guesses.pop(), None

        # Saved-tensor hooks may hand tensors back with other strides.
        problem = Problem(logits, target, weight, options).packed()
        if not plain:
            return _ops.traceable_gradient(problem, state, pivots, upstream, backend.name), None
        guessed = bool(guesses)
        if guessed:
            grad = guesses.pop()
        elif plan is _Plan.OVERWRITE:
            torch.autograd.graph.increment_version(logits)
            grad = logits.detach()
        else:
            grad = backend.new_gradient(logits)
        backend.backward(problem, state, pivots, grad, upstream.contiguous(), guessed)
        return grad, None


def kernels_can_read(problem: Problem, backend: str, tracing: bool, *more: object) -> bool:
    """Whether the tensors are ordinary ones. If not, a named kernel raises."""
    logits, target, weight, options = problem
    for value in (logits, target, weight, options.q, options.ce_weight, options.divisor, *more):
        if value is None or type(value) is float or not isinstance(value, Tensor):
            continue
        if _context.is_wrapper(value) if tracing else not _context.has_memory(value):
            name = backend if tracing else _backends.resolve_name(backend)
            if name not in ("auto", "torch"):
                raise BackendUnavailableError(
                    f"backend {name!r} cannot read a {type(value).__name__} on {value.device} "
                    "that has no memory of its own; use backend='auto' or 'torch'"
                )
            return False
    return True


def by_formula(problem: Problem, with_stats: bool) -> Outputs:
    logits, target, _, options = problem
    readable = target.is_cpu and not _context.is_tracing() and _context.has_memory(target)
    if readable and target.dtype is torch.int64:
        check_target_range(target, logits.shape[1], options.ignore_index)
    loss, nll = _formula.evaluate(problem, with_stats)
    return loss, nll, logits.argmax(1) if with_stats else None


def guess_pays(logits: Tensor, options: Options) -> bool:
    # Float16 comes with a GradScaler, and hooks mean that the user wants to save memory.
    return options.reduce and logits.dtype is not torch.float16 and not _context.has_saving_hooks()


def loss(problem: Problem, backend: str, with_stats: bool, inplace: bool) -> Outputs:
    logits, target, weight, options = problem
    tracing, recording = _context.is_tracing(), torch.is_grad_enabled()
    beyond_logits = target.requires_grad or (weight is not None and weight.requires_grad)
    if (
        _context.is_transforming()
        or (recording and beyond_logits)
        or not kernels_can_read(problem, backend, tracing)
        or (tracing and backend == "torch")
    ):
        return by_formula(problem, with_stats)
    if tracing:
        value, _, nll, prediction = _ops.loss_op(*_ops.flatten(problem), with_stats, backend)
        return value, nll, prediction

    kernel = _backends.pick(backend, logits.device)
    if not (recording and logits.requires_grad):
        value, _, nll, prediction = kernel.forward(problem, with_stats)
        return value, nll, prediction
    if inplace and _context.may_overwrite(logits):
        plan = _Plan.OVERWRITE
    else:
        plan = _Plan.GUESS if guess_pays(logits, options) else _Plan.DEFER
    outputs = _KernelLoss.apply(logits, (problem, kernel, plan, with_stats))
    return outputs if with_stats else (outputs, None, None)


def loss_and_grad(
    problem: Problem, backend: str, with_stats: bool, scale: float | Tensor, out: Tensor | None
) -> tuple[Outputs, Tensor]:
    """Do the single step. The gradient is in `out` only if that is what comes back."""
    logits = problem.logits
    tracing = _context.is_tracing()
    if not kernels_can_read(problem, backend, tracing, scale, out):

        def scaled_loss(values: Tensor) -> tuple[Tensor, Outputs]:
            outputs = by_formula(problem._replace(logits=values), with_stats)
            return outputs[0].sum() * scale, outputs if with_stats else outputs[:1] * 3

        grad, outputs = torch.func.grad(scaled_loss, has_aux=True)(logits)
        return outputs, grad
    if tracing:
        arguments = _ops.flatten(problem)
        value, state, nll, prediction = _ops.loss_op(*arguments, with_stats, backend)
        upstream = _ops.as_tensor(scale, logits)
        grad = _ops.gradient_op(*arguments, state, prediction, upstream, backend)
        return (value, nll, prediction), grad
    kernel = _backends.pick(backend, logits.device)
    grad = kernel.new_gradient(logits) if out is None else out
    value, _, nll, prediction = kernel.step(problem, grad, scale, with_stats)
    return (value, nll, prediction), grad
