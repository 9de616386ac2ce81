"""The path of a call on logits: plan it, run it, and differentiate it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._backends import host, pick, resolve_name, row_math
from .._backends.interface import NO_EXTRAS, Backend, Extras, Outputs, Result
from . import compat, dispatch, formula, memory, ops
from .dispatch import FORMULA, KERNEL, OPERATOR
from .loss import Loss, SoftmaxLoss, Tensors
from .options import read_tensors, tensors_among
from .plan import CallPlan, Saved

# Gives the problem of a shard of the classes its divisor, and a backend that spans the ranks.
Join = Callable[[Any, Backend], tuple[Any, Backend]]

plans: dict[Hashable, CallPlan] = {}  # by the structure of the calls that have passed their checks
_MOST_PLANS = 256


class FusedLoss:
    """A loss with its operators and its derivative."""

    def __init__(self, loss: Loss, forward_name: str, backward_name: str) -> None:
        self.loss, self.name = loss, forward_name
        self.operators = ops.Operators(loss, forward_name, backward_name)
        self.operators.forward.register_autograd(
            self._differentiate_operator, setup_context=self._save_operator
        )

    def apply(
        self,
        tensors: dict[str, Any],
        options: Any,
        extras: Extras,
        backend: str,
        inplace: bool = False,
        join: Join | None = None,
    ) -> Outputs:
        """Compute the loss of the user's tensors under checked options, differentiably."""
        input, key, plan = tensors["input"], None, None
        overwrites = inplace and memory.may_overwrite(input)
        if join is None and compat.is_plain_eager():
            context = torch.is_grad_enabled(), compat.has_saved_tensor_hooks(), overwrites
            key = host.structure(
                self.name, tensors, options, extras, resolve_name(backend), context
            )
            plan = plans.get(key)
        is_new = plan is None
        if plan is None:
            touched = tensors | tensors_among(options)
            route = dispatch.forward_route("sharded" if join else "logits", touched, backend)
            if route == FORMULA:
                return self.by_formula(tensors, options, extras)
            extras, of_input = _with_row_loss(extras, tensors), _needs_gradient(input)
            if route == OPERATOR:
                stored = compat.is_exporting() or compat.is_jit_tracing()
                may_guess = of_input and not (inplace or stored)
                return self.by_operator(tensors, options, extras, backend, may_guess).outputs()
            plan = self._plan(pick(backend, input.device), options, extras, of_input, overwrites)

        versions = None
        if plan.tracks_versions:
            given, options = tensors | tensors_among(options), read_tensors(options, input)
            versions = self._versions(given, options)
        # An option that was a tensor has only now got its value.
        convert = self.loss.check if is_new or plan.tracks_versions else self.loss.convert
        problem, positions = convert(tensors, options)
        if is_new and key is not None:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plans[key] = plan
        if plan.differentiated and not overwrites and memory.keeps_more_than_itself(input):
            copied = tensors | {"input": input.clone()}
            return self.apply(copied, options, extras, backend, join=join)
        if join is not None:  # shards have no single step
            problem, spanning = join(problem, plan.backend)
            plan = dataclasses.replace(plan, backend=spanning, may_guess=False, with_state=True)
        if not plan.differentiated:
            return plan.forward(problem, positions)[0].outputs()
        call = self, plan, backend, options, versions
        outputs = _apply(input, tensors.get("sample_weight"), (call, tensors, problem, positions))
        return outputs if extras.stats or extras.entropy else (outputs, None, None, None)

    def _plan(
        self, backend: Backend, options: Any, extras: Extras, of_input: bool, overwrites: bool
    ) -> CallPlan:
        hooked, keeps_state = compat.has_saved_tensor_hooks(), self.loss.keeps_state
        return CallPlan(
            self.loss,
            backend,
            extras,
            differentiated=of_input or extras.row_loss,
            # One value a row does not repeat. Hooks and overwriting are there to save memory.
            may_guess=of_input and options.reduce and not (hooked or overwrites),
            with_state=hooked or (keeps_state and (extras.row_loss or backend.needs_state)),
            overwrites=overwrites,
            tracks_versions=hooked or bool(tensors_among(options)),
        )

    def _versions(self, given: Tensors, options: Any) -> memory.Versions:
        """Track what autograd does not: all under hooks, and else the options that stay tensors."""
        if not compat.has_saved_tensor_hooks():
            given = tensors_among(options)
            if self.loss.keeps_state:
                given.pop("normalizer", None)  # the state has its inverse
        return memory.track_versions(given)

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
        self,
        tensors: Tensors,
        options: Any,
        backend: str,
        saved: Saved,
        grad_output: Tensor,
        **more: Tensor | None,
    ) -> Tensor:
        state, pivots = saved
        return self.operators.backward(
            **self.operators.backward_schema.arguments(tensors, options),
            state=grad_output.new_empty(0) if state is None else state,
            pivots=pivots,
            grad_output=grad_output,
            backend=backend,
            **more,
        )

    def _save_operator(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        tensors, options, named = self.operators.forward_schema.parse(inputs)
        versions = self._versions(tensors | tensors_among(options), options)
        ctx.has_row_loss = named["row_loss"]
        result = Result(*output[:-1], output[-1] if ctx.has_row_loss else None)  # type: ignore[call-arg]
        _save(ctx, (self, None, named["backend"], options, versions), tensors, result, None)
        self.mark_statistics(ctx, Result(*output))

    def mark_statistics(self, ctx: Any, outputs: Result) -> None:
        """Tell autograd which outputs have no gradient, and that an unused one needs no zeros."""
        if self.loss.differentiable_entropy:
            outputs = outputs._replace(entropy=None)
        ctx.mark_non_differentiable(*(each for each in outputs[1:] if each is not None))
        ctx.set_materialize_grads(False)

    def _differentiate_operator(self, ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
        needed = dict(zip(self.operators.forward_schema.names, ctx.needs_input_grad, strict=False))
        refuse_untraced_gradients(needed, ("input", "sample_weight")[: 1 + ctx.has_row_loss])
        given, of_weights = Result(*grad_outputs), needed.get("sample_weight", False)
        of_entropy = given.entropy if self.loss.differentiable_entropy else None
        grads = _backward(ctx, given.loss, of_entropy, needed["input"], of_weights)
        found = dict(zip(("input", "sample_weight"), grads, strict=True))
        return tuple(found.get(name) for name in needed)


def _needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _with_row_loss(extras: Extras, tensors: Tensors) -> Extras:
    """Also ask for the rows' own losses, if the sample weights' gradient needs them."""
    return Extras(extras.stats, extras.entropy, _needs_gradient(tensors.get("sample_weight")))


def refuse_untraced_gradients(needed: dict[str, bool], traced: tuple[str, ...]) -> None:
    for name, is_needed in needed.items():
        if is_needed is True and name not in traced:
            raise RuntimeError(
                f"this program was traced with a {name} that needed no gradient; trace it again "
                "with requires_grad set on it"
            )


def _save(ctx: Any, call: Any, tensors: Tensors, result: Result, guess: Any) -> None:
    """Save the user's own tensors, and no converted copies: a change in place shows in those."""
    _, state, _, pivots, _, row_loss = result
    if pivots is not None:  # they go with a state, for probability targets
        has_state = state is not None and call[0].loss.keeps_state
        pivots = pivots if has_state and tensors["target"].is_floating_point() else None
    ctx.save_for_backward(*tensors.values(), state, pivots, row_loss)
    ctx.call = call, tuple(tensors), guess


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, sample_weight: Tensor | None, arguments: Any) -> Any:
        call, tensors, problem, positions = arguments
        result, guess = call[1].forward(problem, positions)
        _save(ctx, call, tensors, result, guess)
        if result.nll is None and result.entropy is None:
            return result.loss
        call[0].mark_statistics(ctx, result._replace(state=None, row_loss=None))
        return result.outputs()

    @staticmethod
    def backward(
        ctx: Any, grad_output: Tensor | None, *of_stats: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        of_input, of_weights, _unused = ctx.needs_input_grad
        of_entropy = of_stats[-1] if of_stats else None
        grad, weights_grad = _backward(ctx, grad_output, of_entropy, of_input, of_weights)
        return grad, weights_grad, None


_apply = compat.direct_apply(_KernelFunction)


def _backward(
    ctx: Any,
    grad_output: Tensor | None,
    of_entropy: Tensor | None,
    of_input: bool,
    of_weights: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the input and of the sample weights, as far as they are wanted."""
    if grad_output is None:
        if of_entropy is None:
            return None, None
        grad_output = torch.zeros_like(of_entropy)
    (fused, plan, backend, options, versions), names, guess = ctx.call
    *given, state, pivots, row_loss = ctx.saved_tensors
    input, written = given[0], None
    if versions:
        compat.untraced(memory.check_versions, versions)
    is_sharded = getattr(options, "class_total", 0)
    route = dispatch.backward_route("sharded" if is_sharded else "logits", grad_output)
    if of_entropy is not None and dispatch.backward_route("logits", of_entropy) == FORMULA:
        route = FORMULA
    if guess is not None and route == KERNEL:
        grad, is_right = guess.take(grad_output)
        if is_right and not of_weights:
            if not host.are_readable(*given):  # whether the call fails must not depend on a guess
                memory.require_readable(dict(zip(names, given, strict=True)))
            return fused.loss.as_input(grad, input, options), None
        written = None if grad is None else (grad, guess.grad_output)

    tensors = dict(zip(names, given, strict=True))
    if route == FORMULA:
        if isinstance(options.divisor, Tensor) and state is not None and fused.loss.keeps_state:
            options = options._replace(divisor=row_math.inverse_of(state[-1]))
        grad_outputs = grad_output, of_entropy
        return _formula_gradients(fused, tensors, options, grad_outputs, of_input, of_weights)
    grad = weights_grad = None
    if of_weights:
        if fused.loss.keeps_state:
            inverse = state[-1]
        else:
            placed = read_tensors(options, input, traced=True)
            inverse = row_math.inverse_of(formula.divisor_of(fused.loss.check(tensors, placed)[0]))
        weights = tensors["sample_weight"]
        weights_grad = formula.sample_weight_gradient(weights, row_loss, inverse, grad_output)
    if of_input and route == OPERATOR:
        more = {"entropy_grad_output": of_entropy} if fused.loss.differentiable_entropy else {}
        grad = fused.gradient_by_operator(
            tensors, options, backend, (state, pivots), grad_output, **more
        )
    elif of_input:
        if plan is None:  # forward took the operator
            plan = CallPlan(fused.loss, pick(backend, input.device))
            options = read_tensors(options, input)
        overwrite = plan.overwrites and not compat.is_graph_retained()
        arguments = tensors, options, (state, pivots), grad_output, written, overwrite, of_entropy
        # Shards take the kernel's route under compiled autograd too.
        grad = (
            compat.untraced(plan.backward, *arguments) if is_sharded else plan.backward(*arguments)
        )
    return grad, weights_grad


def _formula_gradients(
    fused: FusedLoss,
    tensors: dict[str, Tensor],
    options: Any,
    grad_outputs: tuple[Tensor, Tensor | None],  # of the loss and of the entropy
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
        count = 1 if grad_outputs[1] is None else 2
        loss, _, _, entropy = fused.by_formula(tensors | views, options, Extras(entropy=count == 2))
    outputs: Any = (loss, entropy)[:count]
    found = torch.autograd.grad(
        outputs, list(views.values()), grad_outputs[:count], create_graph=create_graph
    )
    return found[0] if of_input else None, found[-1] if of_weights else None


SOFTMAX = FusedLoss(SoftmaxLoss(), "loss_v2", "gradient_v2")
