"""The path of every call: choose its route, run it, save for backward, and differentiate it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import compat, storage
from .._base.checks import Tensors
from .._losses.loss import Extras, Result
from . import routes
from .form import Backward, Call, Form, Gradients, Kept
from .operators import Operators
from .options import keep_tensors, read_tensors, tensors_among
from .routes import FORMULA, KERNEL, OPERATOR


class Fused:
    """One form of a loss, with its derivatives and its operators."""

    def __init__(self, form: Form) -> None:
        self.form, self.operators = form, Operators(form)
        self.differentiable = (*form.inputs, "sample_weight")
        for operator in (self.operators.forward.plain, self.operators.forward.syncing):
            operator.register_autograd(self._operator_backward, setup_context=self._operator_save)

    def __call__(self, call: Call, tensors: dict[str, Tensor]) -> Result:
        """Compute the loss of the user's tensors, differentiably."""
        form, scheduled = self.form, tensors_among(call.options)
        given = tensors | scheduled if scheduled else tensors
        caller: routes.Caller = form.caller if call.shard is None else "sharded"
        route = routes.forward_route(caller, given, call.backend, self.differentiable)
        if torch.is_grad_enabled():
            call.wanted = [name for name, tensor in tensors.items() if tensor.requires_grad]
            if "sample_weight" in call.wanted:
                call.extras = Extras(call.extras.stats, call.extras.entropy, row_loss=True)
        if scheduled and route == KERNEL:
            call.options = read_tensors(call.options, tensors["input"].device)
        form.settle(call, tensors, route)

        if route == FORMULA:
            result = self.by_formula(call, tensors)
        elif route == OPERATOR:
            result = self.operators.call_forward(call, tensors)
        elif not call.wanted:
            result, _ = form.forward(call, tensors, by_operator=False)
        else:
            if scheduled:
                call.options = _copied(call.options)
            inputs = [tensors[name] for name in call.wanted]
            outputs = _KernelFunction.apply(_Arguments(self, call, tensors, given), *inputs)
            result = Result(*outputs) if type(outputs) is tuple else Result(outputs)
        return form.in_shape(result, call, tensors)

    def by_formula(self, call: Call, tensors: Tensors) -> Result:
        input = tensors["input"]
        if compat.is_tracing():
            options = keep_tensors(call.options, input)
        else:
            options = read_tensors(call.options, input.device)
        return self.form.formula(Call(options, call.backend, call.extras), tensors)

    def save(
        self, ctx: Any, call: Call, tensors: Tensors, given: Tensors, result: Result, kept: Kept
    ) -> None:
        """Save the user's own tensors, and no converted copies: a change in place shows in those.

        Both routes save the same, so a checkpoint may take one and its recomputation the other.
        `given` also has the options that the user gave as tensors.
        """
        pivots = self.form.pivots(call, tensors, result)
        ctx.save_for_backward(*tensors.values(), result.state, pivots, result.row_loss)
        ctx.set_materialize_grads(False)  # an output that went unused costs backward nothing
        # Hooks switch off autograd's own check.
        versions = storage.track_versions(given) if compat.has_saved_tensor_hooks() else {}
        assert result.loss is not None
        ctx.saved_call = _SavedCall(call, tuple(tensors), versions, kept, result.loss.shape)

    def mark_constants(self, ctx: Any, result: Result, *others: Tensor) -> None:
        """Tell autograd which outputs have no gradient."""
        result = result._replace(loss=None)
        if self.form.loss.entropy_has_gradient:
            result = result._replace(entropy=None)
        ctx.mark_non_differentiable(*(x for x in (*result, *others) if x is not None))

    def backward(
        self, ctx: Any, wanted: Sequence[str], grad_outputs: Result, forward_route: routes.Route
    ) -> Gradients:
        """Return the gradients of the wanted tensors. Any that is missing is zero."""
        form, grad_output = self.form, grad_outputs.loss
        call, names, versions, kept, loss_shape = ctx.saved_call
        grad_entropy = grad_outputs.entropy if form.loss.entropy_has_gradient else None
        if grad_output is None:
            if grad_entropy is None:
                return {}
            grad_output = grad_entropy.new_zeros(loss_shape)
        *saved, state, pivots, row_loss = ctx.saved_tensors
        tensors = dict(zip(names, saved, strict=True))
        if versions:
            compat.untraced(storage.check_versions, versions)
        given = (grad_output,) if grad_entropy is None else (grad_output, grad_entropy)
        route = routes.backward_route(form.caller if call.shard is None else "sharded", given)
        if route == FORMULA:
            return self._formula_gradients(call, tensors, wanted, given)
        if route == KERNEL and forward_route == OPERATOR:  # which left the options as tensors
            call.options = read_tensors(call.options, tensors["input"].device)

        backward = Backward(wanted, grad_output, grad_entropy, state, pivots, kept)
        try:
            if call.shard is not None:  # which takes the kernel's route under compiled autograd too
                return compat.untraced(self._gradients, call, tensors, backward, row_loss, route)
            return self._gradients(call, tensors, backward, row_loss, route)
        except (TypeError, ValueError) as error:
            # Forward passed the same checks. Hooks or a write to `.data` have changed a tensor.
            raise RuntimeError(f"a tensor must still be as forward saw it: {error}") from error

    def _gradients(
        self,
        call: Call,
        tensors: Tensors,
        backward: Backward,
        row_loss: Tensor,
        route: routes.Route,
    ) -> Gradients:
        form, found = self.form, {}
        if route == KERNEL:
            storage.require_readable(tensors)
        if "sample_weight" in backward.wanted:
            found["sample_weight"] = self._weights_gradient(call, tensors, backward, row_loss)
        if route == OPERATOR:
            found |= form.finish_in_graph(call, tensors, backward)
        if found:
            backward = backward._replace(wanted=[x for x in backward.wanted if x not in found])
        if not backward.wanted:
            return found
        if route == OPERATOR:
            return found | self.operators.call_backward(call, tensors, backward)
        return found | form.backward(call, tensors, backward, by_operator=False)

    def _weights_gradient(
        self, call: Call, tensors: Tensors, backward: Backward, row_loss: Tensor
    ) -> Tensor:
        traceable = dataclasses.replace(call, options=keep_tensors(call.options, row_loss))
        problem, weights = self.form.problem(traceable, tensors), tensors["sample_weight"]
        gradient = problem.sample_weight_gradient(row_loss, backward.grad_output)
        return gradient.reshape(weights.shape).to(weights.dtype)

    def _formula_gradients(
        self,
        call: Call,
        tensors: dict[str, Tensor],
        wanted: Sequence[str],
        grad_outputs: Sequence[Tensor],  # of the loss, and perhaps of the entropy
    ) -> Gradients:
        """Return gradients that are themselves differentiable."""
        for name, tensor in tensors.items():
            storage.check_not_freed(name, tensor)
        create_graph, with_entropy = torch.is_grad_enabled(), len(grad_outputs) > 1
        with torch.enable_grad():
            # Views of their own, or this inner pass would run the hooks on the caller's tensors.
            views = {name: tensors[name][...] for name in wanted}
            again = Call(call.options, call.backend, Extras(entropy=with_entropy))
            result = self.by_formula(again, tensors | views)
        outputs: Any = (result.loss, result.entropy) if with_entropy else (result.loss,)
        found = torch.autograd.grad(
            outputs, list(views.values()), grad_outputs, create_graph=create_graph
        )
        return dict(zip(views, found, strict=True))

    def _operator_save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, options, own = self.operators.forward.schema.parse(inputs)
        call, count = self.operators.call_of(_copied(options), own), len(Result._fields)
        result, kept_tensors = Result(*output[:count]), output[count:]
        self.mark_constants(ctx, result, *kept_tensors)
        # What was not asked for is an empty tensor here, and None on the kernel's route.
        assert result.prediction is not None
        result = result._replace(
            prediction=result.prediction if result.prediction.dtype is torch.int64 else None,
            row_loss=result.row_loss if call.extras.row_loss else None,
        )
        by_name = dict(zip(self.form.kept_tensors, kept_tensors, strict=True))
        kept = {name: by_name[name] for name in call.options.get("keep", "").split()}
        self.save(ctx, call, tensors, tensors | tensors_among(options), result, kept)

    def _operator_backward(self, ctx: Any, *grad_outputs: Tensor | None) -> tuple[Any, ...]:
        needed = dict(zip(self.operators.forward.schema.names, ctx.needs_input_grad, strict=False))
        wanted = [name for name, is_needed in needed.items() if is_needed is True]
        traced = self.differentiable if ctx.saved_call.call.extras.row_loss else self.form.inputs
        if untraced := [name for name in wanted if name not in traced]:
            raise RuntimeError(
                f"this program was traced with a {untraced[0]} that needed no gradient; trace it "
                "again with requires_grad set on it"
            )
        found = self.backward(ctx, wanted, Result(*grad_outputs[: len(Result._fields)]), OPERATOR)
        return tuple(found.get(name) for name in needed)


def _copied(options: dict[str, Any]) -> dict[str, Any]:
    """Copy the tensors among the options, since a schedule may move on before backward."""
    return options | {name: value.clone() for name, value in tensors_among(options).items()}


class _SavedCall(NamedTuple):
    call: Call
    names: tuple[str, ...]  # of the user's tensors, as autograd has saved them
    versions: storage.Versions
    kept: Kept
    loss_shape: torch.Size


class _Arguments(NamedTuple):
    fused: Fused
    call: Call
    tensors: Tensors
    given: Tensors


class _KernelFunction(torch.autograd.Function):
    """Its inputs are the tensors that the call wants gradients for."""

    @staticmethod
    def forward(ctx: Any, arguments: _Arguments, *inputs: Tensor) -> Any:
        fused, call, tensors, given = arguments
        result, kept = fused.form.forward(call, tensors, by_operator=False)
        fused.save(ctx, call, tensors, given, result, kept)
        ctx.fused = fused
        if not (call.extras.stats or call.extras.entropy):
            return result.loss
        outputs = result._replace(state=None, row_loss=None)
        fused.mark_constants(ctx, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.saved_call.call.wanted
        found = ctx.fused.backward(ctx, wanted, Result(*grad_outputs), KERNEL)
        return None, *map(found.get, wanted)
