"""The path of a call on logits: route it, run it, and differentiate it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import pick, row_math
from .._backends.interface import NO_EXTRAS, Backend, Extras, Outputs, Result
from . import compat, dispatch, formula, memory, ops
from .dispatch import FORMULA, OPERATOR
from .loss import Loss, SoftmaxLoss, Tensors
from .options import read_tensors, tensors_among

# Gives the problem of a shard of the classes its divisor, and a backend that spans the ranks.
Join = Callable[[Any, Backend], tuple[Any, Backend]]


class FusedLoss:
    """A loss with its operators and its derivative."""

    def __init__(self, loss: Loss, forward_name: str, backward_name: str) -> None:
        self.loss, self.operators = loss, ops.Operators(loss, forward_name, backward_name)
        self.operators.forward.register_autograd(
            self._differentiate_operator, setup_context=self._save_operator
        )

    def apply(
        self,
        tensors: dict[str, Any],
        options: Any,
        extras: Extras,
        backend_name: str,
        inplace: bool = False,
        join: Join | None = None,
    ) -> Outputs:
        """Compute the loss of the user's tensors under checked options, differentiably."""
        scheduled = tensors_among(options)
        touched = tensors | scheduled if scheduled else tensors
        route = dispatch.forward_route("sharded" if join else "logits", touched, backend_name)
        if route == FORMULA:
            return self.by_formula(tensors, options, extras)
        input, sample_weight = tensors["input"], tensors.get("sample_weight")
        of_input = input.requires_grad and torch.is_grad_enabled()
        if sample_weight is not None and sample_weight.requires_grad and torch.is_grad_enabled():
            extras = Extras(extras.stats, extras.entropy, row_loss=True)
        if route == OPERATOR:
            stored = compat.is_exporting() or compat.is_jit_tracing()
            may_guess = of_input and not (inplace or stored)
            result = self.by_operator(tensors, options, extras, backend_name, may_guess)
            return result.outputs()

        hooked = compat.has_saved_tensor_hooks()
        overwrites = inplace and not hooked and memory.may_overwrite(input)
        if scheduled:
            options = read_tensors(options, input)
        problem, positions = self.loss.check(tensors, options)
        backend = pick(backend_name, input.device)
        if join:
            problem, backend = join(problem, backend)
        if not (of_input or extras.row_loss):
            result, _ = self.loss.run_forward(problem, positions, extras, backend, False, False)
            return result.outputs()

        versions = self._versions(touched, options, hooked) if hooked or scheduled else None
        # Hooks mean that the user wants to save memory, as overwriting does. Shards have no step.
        may_guess = of_input and not (hooked or overwrites or join)
        with_state = hooked or (self.loss.keeps_state and (extras.row_loss or not may_guess))
        call = _Call(self, tuple(tensors), options, backend_name, versions, overwrites)
        run = problem, positions, extras, backend, may_guess, with_state
        outputs = _apply(input, sample_weight, (call, tensors, run))
        return outputs if extras.stats else (outputs, None, None, None)

    def _versions(self, touched: Tensors, options: Any, hooked: bool) -> memory.Versions:
        """Track what autograd does not: all under hooks, and else the options that stay tensors."""
        if not hooked:
            touched = tensors_among(options)
            if self.loss.keeps_state:
                touched.pop("normalizer", None)  # the state has its inverse
        return memory.track_versions(touched)

    def by_formula(self, tensors: Tensors, options: Any, extras: Extras = NO_EXTRAS) -> Outputs:
        options = read_tensors(options, tensors["input"], traced=compat.is_tracing())
        problem, positions = self.loss.check(tensors, options)
        loss, *stats = self.loss.formula(problem, extras)
        nll, prediction, entropy = (x if x is None else x.reshape(positions) for x in stats)
        return loss if options.reduce else loss.reshape(positions), nll, prediction, entropy

    def by_operator(
        self, tensors: Tensors, options: Any, extras: Extras, backend: str, may_guess: bool
    ) -> Result:
        if torch.compiler.is_dynamo_compiling():  # which would wrap the operator's own error
            self.loss.check(tensors, options)
        stats, entropy, row_loss = extras
        return Result(
            *self.operators.forward(
                **self.operators.forward_schema.arguments(tensors, options),
                stats=stats,
                entropy=entropy,
                row_loss=row_loss,
                may_guess=may_guess,
                backend=backend,
            )
        )

    def gradient_by_operator(
        self, tensors: Tensors, options: Any, backend: str, saved: Any, grad_output: Tensor
    ) -> Tensor:
        state, pivots = saved
        return self.operators.backward(
            **self.operators.backward_schema.arguments(tensors, options),
            state=grad_output.new_empty(0) if state is None else state,
            pivots=pivots,
            grad_output=grad_output,
            backend=backend,
        )

    def _save_operator(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        tensors, options, named = self.operators.forward_schema.parse(inputs)
        result = Result(*output)
        touched, hooked = tensors | tensors_among(options), compat.has_saved_tensor_hooks()
        versions = self._versions(touched, options, hooked)
        call = _Call(self, tuple(tensors), options, named["backend"], versions, False)
        _save(ctx, call, tensors, result if named["row_loss"] else result._replace(row_loss=None))
        ctx.guess, ctx.has_row_loss = None, named["row_loss"]
        ctx.mark_non_differentiable(*output[1:])

    def _differentiate_operator(self, ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Any, ...]:
        needed = dict(zip(self.operators.forward_schema.names, ctx.needs_input_grad, strict=False))
        refuse_untraced_gradients(needed, ("input", *(["sample_weight"] * ctx.has_row_loss)))
        grads = _backward(ctx, grad_output, needed["input"], needed.get("sample_weight", False))
        found = dict(zip(("input", "sample_weight"), grads, strict=True))
        return tuple(found.get(name) for name in needed)


def refuse_untraced_gradients(needed: dict[str, bool], traced: tuple[str, ...]) -> None:
    for name, is_needed in needed.items():
        if is_needed is True and name not in traced:
            raise RuntimeError(
                f"this program was traced with a {name} that needed no gradient; trace it again "
                "with requires_grad set on it"
            )


class _Call(NamedTuple):
    """What backward needs besides tensors."""

    fused: FusedLoss
    names: tuple[str, ...]  # of the user's tensors
    options: Any
    backend: str
    versions: memory.Versions | None
    overwrites: bool


def _save(ctx: Any, call: _Call, tensors: Tensors, result: Result) -> None:
    """Save the user's own tensors, and no converted copies: a change in place shows in those."""
    has_pivots = call.fused.loss.keeps_state and tensors["target"].is_floating_point()
    pivots = result.prediction if has_pivots else None
    ctx.save_for_backward(*tensors.values(), result.state, pivots, result.row_loss)
    ctx.call = call


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, sample_weight: Tensor | None, arguments: Any) -> Any:
        call, tensors, run = arguments
        result, ctx.guess = call.fused.loss.run_forward(*run)
        _save(ctx, call, tensors, result)
        if result.nll is None:
            return result.loss
        stats = result.nll, result.prediction, result.entropy
        ctx.mark_non_differentiable(*(each for each in stats if each is not None))
        ctx.set_materialize_grads(False)
        return result.loss, *stats

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return None, None, None
        of_input, of_weights, _unused = ctx.needs_input_grad
        return *_backward(ctx, grad_output, of_input, of_weights), None


_apply = compat.direct_apply(_KernelFunction)


def _backward(
    ctx: Any, grad_output: Tensor, of_input: bool, of_weights: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the input and of the sample weights, as far as they are wanted."""
    fused, names, options, backend, versions, _ = ctx.call
    *given, state, pivots, row_loss = ctx.saved_tensors
    tensors = dict(zip(names, given, strict=True))
    if versions:
        compat.untraced(memory.check_versions, versions)
    caller: Any = "sharded" if getattr(options, "class_total", 0) else "logits"
    route = dispatch.backward_route(caller, grad_output)

    if route == FORMULA:
        if isinstance(options.divisor, Tensor) and state is not None and fused.loss.keeps_state:
            options = options._replace(divisor=row_math.inverse_of(state[-1]))
        return _formula_gradients(fused, tensors, options, grad_output, of_input, of_weights)
    grad = weights_grad = None
    if of_weights:  # first, since the input may be overwritten
        if fused.loss.keeps_state:
            inverse = state[-1]
        else:
            placed = read_tensors(options, tensors["input"], traced=True)
            inverse = row_math.inverse_of(formula.divisor_of(fused.loss.check(tensors, placed)[0]))
        weights = tensors["sample_weight"]
        weights_grad = formula.sample_weight_gradient(weights, row_loss, inverse, grad_output)
    if of_input and route == OPERATOR:
        grad = fused.gradient_by_operator(tensors, options, backend, (state, pivots), grad_output)
    elif of_input and torch.compiler.is_dynamo_compiling():  # compiled autograd, over shards
        grad = compat.untraced(_kernel_gradient, ctx, tensors, (state, pivots), grad_output)
    elif of_input:
        grad = _kernel_gradient(ctx, tensors, (state, pivots), grad_output)
    return grad, weights_grad


def _kernel_gradient(ctx: Any, tensors: Tensors, saved: Any, grad_output: Tensor) -> Tensor:
    fused, _, options, backend, _, overwrites = ctx.call
    input, guessed, written = tensors["input"], ctx.guess, None
    memory.require_readable(tensors)  # whether the call fails must not depend on a guess
    if guessed is not None:
        grad, is_right = guessed.take(grad_output)
        if is_right:
            return fused.loss.as_input(grad, input, options)
        written = None if grad is None else (grad, guessed.grad_output)
    if tensors_among(options):  # an operator has saved them unread
        options = read_tensors(options, input)
    overwrite = overwrites and not compat.is_graph_retained()
    chosen = pick(backend, input.device)
    return fused.loss.run_backward(tensors, options, chosen, saved, grad_output, written, overwrite)


def _formula_gradients(
    fused: FusedLoss,
    tensors: dict[str, Tensor],
    options: Any,
    grad_output: Tensor,
    of_input: bool,
    of_weights: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Return gradients that are themselves differentiable."""
    for name, tensor in tensors.items():
        memory.check_storage(name, tensor)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views of their own, or this inner pass would run the hooks on the caller's tensors.
        wanted = [name for name, on in (("input", of_input), ("sample_weight", of_weights)) if on]
        views = {name: tensors[name][...] for name in wanted}
        loss = fused.by_formula(tensors | views, options)[0]
    found = torch.autograd.grad(loss, list(views.values()), grad_output, create_graph=create_graph)
    return found[0] if of_input else None, found[-1] if of_weights else None


SOFTMAX = FusedLoss(SoftmaxLoss(), "loss_v2", "gradient_v2")
