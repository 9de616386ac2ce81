"""Runs a checked problem by its route, and differentiates it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import pick, row_math
from .._backends.interface import Backend, Extras, Options, Outputs, Problem, Result
from . import checks, compat, dispatch, formula, guess, memory, ops, schema
from .dispatch import FORMULA, KERNEL, OPERATOR, LaunchPlan, Route


class _Saved(NamedTuple):
    """What backward needs besides tensors."""

    options: Options
    backend: str
    guesses: list[guess.Guessed]  # at most one, handed over once: whoever gets it may change it
    overwrites: bool
    watches: memory.Watches | None
    plan: LaunchPlan | None = None


def watch_unsaved(problem: Problem, hooked: bool, **more: Tensor | None) -> memory.Watches:
    """Watch what autograd does not: everything under hooks, and otherwise the options."""
    tensors = dispatch.tensors_of(problem) | more
    tensors.pop("normalizer", None)  # backward takes it from forward
    if not hooked:
        tensors = {name: value for name, value in tensors.items() if name in Options._fields}
    return memory.watch(tensors)


def _save(ctx: Any, problem: Problem, result: Result, saved: _Saved) -> None:
    logits, target, weight, _, sample_weight = problem
    pivots = None if target.dtype is torch.int64 else result.prediction
    ctx.save_for_backward(
        logits, target, weight, sample_weight, result.state, pivots, result.row_loss
    )
    ctx.loss = saved


def _backward(
    ctx: Any, grad_output: Tensor, of_logits: bool, of_weights: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the logits and of the sample weights, as far as they are wanted."""
    logits, target, weight, sample_weight, state, pivots, row_loss = ctx.saved_tensors
    options, backend, guesses, _, watches, _ = ctx.loss
    if watches:
        compat.untraced(memory.check_unchanged, watches)
    column = dispatch.SHARDED if options.class_total else dispatch.LOGITS
    route = dispatch.backward_route(column, grad_output)
    guessed = guesses.pop() if route == KERNEL and guesses else None
    grad = None
    if guessed is not None and guess.was_right(guessed, grad_output):
        # Whether the call fails must not depend on a guess.
        memory.is_readable("input", logits)
        memory.is_readable("target", target)
        grad = guessed.grad
        if weight is None and sample_weight is None:
            return grad, None
    problem = Problem(logits, target, weight, options, sample_weight)

    if route == FORMULA:
        for name, tensor in dispatch.tensors_of(problem).items():
            memory.check_storage(name, tensor)
        if options.divisor is not None:
            divisor = row_math.inverse_of(state[-1])
            problem = problem._replace(options=options._replace(divisor=divisor))
        return formula.gradients(problem, grad_output, of_logits, of_weights)
    weights_grad = None
    if of_weights:
        weights_grad = formula.sample_weight_gradient(problem, row_loss, state[-1], grad_output)
    if grad is not None:
        checks.recheck(problem)
    elif of_logits and route == OPERATOR:
        grad = ops.gradient_op(
            **schema.flatten(problem),
            state=state,
            pivots=pivots,
            grad_output=grad_output,
            backend=backend,
        )
    elif of_logits:
        saved = (state, pivots, grad_output)
        grad = compat.untraced(_kernel_gradient, problem, ctx.loss, saved, guessed)
    return grad, weights_grad


def _kernel_gradient(
    problem: Problem, context: _Saved, saved: Any, guessed: guess.Guessed | None
) -> Tensor:
    plan = context.plan
    notes = plan.notes if plan is not None and dispatch.still_fits(plan, problem) else None
    if notes is None:
        problem = checks.recheck(problem)
    state, pivots, grad_output = checks.recheck_saved(problem, *saved)
    logits = problem.logits
    backend = pick(context.backend, logits.device)
    if guessed is not None:
        if notes is None:
            like = guessed.grad
            checks.recheck_tensor("input", logits, like.shape, like.dtype, like.device)
        return guess.correct(guessed, problem, backend, state, pivots, grad_output)
    if context.overwrites and not (compat.is_graph_retained() or memory.overlaps_itself(logits)):
        torch.autograd.graph.increment_version(logits)
        grad = logits.detach()
    else:
        grad = backend.new_gradient(logits)
    backend.backward(problem, state, pivots, grad, grad_output)
    return grad


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, sample_weight: Tensor | None, call: Any) -> Any:
        problem, plan, backend, extras, overwrites, hooked = call
        # Hooks mean that the user wants to save memory, as overwriting does.
        wanted = logits.requires_grad and not (overwrites or hooked)
        if wanted and (guessed := guess.prepare(problem, backend)):
            guesses = [guessed]
            result = backend.step(problem, guessed.grad, guessed.grad_output, extras)
        else:
            guesses = []
            result = backend.forward(problem, extras)
        # A plan that can be reused has no tensors among its options.
        watches = watch_unsaved(problem, hooked) if hooked or plan.notes is None else None
        saved = _Saved(problem.options, backend.name, guesses, overwrites, watches, plan)
        _save(ctx, problem, result, saved)
        if not extras.stats:
            return result.loss
        stats = result.nll, result.prediction, result.entropy
        ctx.mark_non_differentiable(*(each for each in stats if each is not None))
        ctx.set_materialize_grads(False)
        return result.loss, *stats

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None
        of_logits, of_weights, _unused = ctx.needs_input_grad
        return *_backward(ctx, grad_output, of_logits, of_weights), None


_apply = compat.direct_apply(FusedLoss)


def refuse_untraced_gradients(needed: dict[str, bool], has_row_loss: bool) -> None:
    for name in ("target", "weight", *(() if has_row_loss else ("sample_weight",))):
        if needed[name]:
            raise RuntimeError(
                f"this program was traced with a {name} that needed no gradient; trace it again "
                "with requires_grad set on it"
            )


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    named = ops.LOSS.bind(inputs)
    problem, result = schema.unflatten(named), Result(*output)
    result = result if named["row_loss"] else result._replace(row_loss=None)
    watches = watch_unsaved(problem, compat.has_saved_tensor_hooks())
    _save(ctx, problem, result, _Saved(problem.options, named["backend"], [], False, watches))
    ctx.has_row_loss = named["row_loss"]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate_operator(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    needed = dict(zip(ops.LOSS.names, ctx.needs_input_grad, strict=False))
    refuse_untraced_gradients(needed, ctx.has_row_loss)
    grad, weights_grad = _backward(ctx, grad_output, needed["input"], needed["sample_weight"])
    return tuple({"input": grad, "sample_weight": weights_grad}.get(name) for name in needed)


ops.loss_op.register_autograd(_differentiate_operator, setup_context=_save_operator)


def with_row_loss(extras: Extras, problem: Problem) -> Extras:
    """Also ask for the rows' own losses, if they are needed for the sample weights' gradient."""
    weights = problem.sample_weight
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        return Extras(extras.stats, extras.entropy, True)
    return extras


def _by_operator(problem: Problem, extras: Extras, backend: str, may_guess: bool) -> Result:
    stats, entropy, row_loss = extras
    return Result(
        *ops.loss_op(
            **schema.flatten(problem),
            stats=stats,
            entropy=entropy,
            row_loss=row_loss,
            may_guess=may_guess,
            backend=backend,
        )
    )


def _outputs(result: Result) -> Outputs:
    return result.loss, result.nll, result.prediction, result.entropy


def loss(problem: Problem, plan: LaunchPlan, route: Route, backend: Backend | None) -> Outputs:
    """Compute the loss, differentiably. `backend` replaces the one that the plan names."""
    if route == FORMULA:
        return formula.evaluate(problem, plan.extras)
    logits, name = problem.logits, plan.values["backend"]
    extras = plan.extras if problem.sample_weight is None else with_row_loss(plan.extras, problem)
    of_logits = logits.requires_grad and torch.is_grad_enabled()
    inplace = plan.values["inplace_backward"]
    if route == OPERATOR:
        may_guess = of_logits and not (inplace or compat.is_exporting() or compat.is_jit_tracing())
        return _outputs(_by_operator(problem, extras, name, may_guess))
    backend = backend or pick(name, logits.device)
    if not (of_logits or extras.row_loss):
        return _outputs(backend.forward(problem, extras))
    hooked = compat.has_saved_tensor_hooks()
    overwrites = inplace and not hooked and memory.may_overwrite(logits)
    call = (problem, plan, backend, extras, overwrites, hooked)
    outputs = _apply(logits, problem.sample_weight, call)
    return outputs if extras.stats else (outputs, None, None, None)


def loss_and_grad(
    problem: Problem,
    plan: LaunchPlan,
    route: Route,
    backend: Backend | None,
    scale: float | Tensor,
    out: Tensor | None,
) -> tuple[Outputs, Tensor]:
    """Do the single step, without autograd. The gradient is in `out` only if that comes back."""
    logits, name = problem.logits, plan.values["backend"]
    if route == FORMULA:
        return formula.loss_and_grad(problem, plan.extras, scale)
    if route == OPERATOR:
        result = _by_operator(problem, plan.extras, name, False)
        return _outputs(result), ops.gradient_op(
            **schema.flatten(problem),
            state=result.state,
            pivots=None if problem.target.dtype is torch.int64 else result.prediction,
            grad_output=schema.as_tensor(scale, logits),
            backend=name,
        )
    backend = backend or pick(name, logits.device)
    grad = backend.new_gradient(logits) if out is None else out
    return _outputs(backend.step(problem, grad, scale, plan.extras)), grad
