"""A loss on logits: one launch in forward, and at most one in backward."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends import composed
from .._backends.interface import Launch
from .._base import checks, compat, storage
from .._base.checks import Tensors
from .._base.layout import ElementwiseLayout, Layout
from .._losses.loss import NO_EXTRAS, NO_RESULT, Loss, Result
from .._losses.problem import Problem
from .form import Backward, Call, Form, Gradients, Kept, reshaped
from .guess import Guess
from .options import check_magnitudes
from .routes import KERNEL, OPERATOR, Route

# With fewer classes a state rivals the logits in size, and saves backward little.
_STATE_FROM_CLASSES = 128


class OnLogits(Form):
    caller = "logits"
    inputs = ("input",)
    settings = "bool may_guess"

    def __init__(self, loss: type[Loss], operator_names: tuple[str, str] | None = None) -> None:
        super().__init__(loss)
        self.operator_names = operator_names or (f"{loss.name}_loss", f"{loss.name}_gradient")
        self.tensors = f"Tensor input, {loss.tensors}"

    def settle(self, call: Call, tensors: dict[str, Tensor], route: Route) -> None:
        options, input = call.options, tensors["input"]
        # Only a reduced loss has one grad_output to guess, and a shard's gradient must wait for
        # the other ranks' sums.
        may_guess = "input" in call.wanted and options["reduce"] and call.shard is None
        if options.get("inplace_backward"):
            options["inplace_backward"] = route == KERNEL and storage.may_overwrite(input)
            may_guess = may_guess and route == KERNEL and not options["inplace_backward"]
        if route == OPERATOR:  # a stored program may never be differentiated
            may_guess = may_guess and not (compat.is_exporting() or compat.is_jit_tracing())
        options["may_guess"] = may_guess
        is_kept_whole = route == KERNEL and call.wanted and not options.get("inplace_backward")
        if is_kept_whole and storage.keeps_more_than_itself(input):
            tensors["input"] = input.clone()

    def check(self, call: Call, tensors: Tensors) -> tuple[Problem, Layout]:
        input, class_dim = tensors["input"], self.loss.class_dim
        checks.check_float("input", input)
        check_magnitudes(call.options, input.dtype)
        if class_dim is None:
            layout: Layout = ElementwiseLayout(input)
        else:
            layout = Layout(input, class_dim, call.shard)
        problem = Problem.of(self.loss, layout, layout.by_class(input), tensors, call.options)
        if call.shard is not None:
            agreed = call.options | {"inplace_backward": None}  # which each rank settles for itself
            call.shard.join(problem, self.pick(call, input.device), agreed, call.extras)
        return problem, layout

    def problem(self, call: Call, tensors: Tensors) -> Problem:
        return self.check(call, tensors)[0]

    def formula(self, call: Call, tensors: Tensors) -> Result:
        problem, layout = self.check(call, tensors)
        return reshaped(problem.evaluate(call.extras), len(problem.rows()), layout.positions)

    def forward(self, call: Call, tensors: Tensors, by_operator: bool) -> tuple[Result, Kept]:
        """If its grad_output can be guessed, backward is done in the same step."""
        problem, layout = self.check(call, tensors)
        logits, backend = problem.logits, self.pick(call, layout.device)
        hooked = compat.has_saved_tensor_hooks()  # which are there to save memory
        # Inductor's CUDA graphs refuse memory that outlives a graph and is none of its results.
        may_hold = not hooked and (logits.is_cpu or not by_operator)
        may_guess = may_hold and call.options["may_guess"] and problem.weighting.reduce
        guess = Guess(logits, backend) if may_guess else None
        grad = None if guess is None else guess.gradient()
        if guess is not None:
            problem.weighting.grad_output = guess.grad_output

        # After a wrong guess, backward can repeat the step in place of reading a state.
        state_pays = grad is None and "input" in call.wanted and self._state_pays(layout)
        with_state = hooked or by_operator or backend.needs_state or state_pays
        result = problem.new_result(call.extras, layout.positions, with_state)
        composed.run(backend, Launch(problem, result, grad))
        if hooked or by_operator:
            result = _with_a_state(result)
        return result, {"guess": guess}

    def _state_pays(self, layout: Layout) -> bool:
        return self.loss.class_dim is not None and layout.classes >= _STATE_FROM_CLASSES

    def pivots(self, call: Call, tensors: Tensors, result: Result) -> Tensor | None:
        if result.prediction is None or not call.extras.stats:
            return result.prediction
        # These go to the user, who may change them. Class indices are their own pivots.
        return result.prediction.clone() if tensors["target"].is_floating_point() else None

    def backward(
        self, call: Call, tensors: Tensors, backward: Backward, by_operator: bool
    ) -> Gradients:
        input, guess = tensors["input"], backward.kept.get("guess")
        grad, is_right = (None, False) if guess is None else guess.take(backward.grad_output)
        if grad is not None and is_right and input.dim() == 2 and not by_operator:
            return {"input": grad}  # the common case, in which nothing is left to do or to reshape

        problem, layout = self.check(call, tensors)
        backward.check(problem, layout.positions)
        logits, weighting = problem.logits, problem.weighting
        backend = self.pick(call, layout.device)
        # A compiler counts on the strides that `fake_backward` gives.
        if grad is not None and by_operator and not _has_fresh_strides(grad, logits):
            grad = None
        if guess is not None and grad is not None:
            checks.check_unchanged("input", logits, grad.shape, grad.dtype, grad.device)
            if is_right:
                return {"input": layout.as_given(grad)}
            weighting.guess = guess.grad_output
        elif _may_overwrite(call, logits):
            torch.autograd.graph.increment_version(logits)
            grad = logits.detach()
        else:
            grad = backend.empty_like(logits)

        grad_output = backward.grad_output
        if grad_output.dim():
            grad_output = layout.by_row(grad_output, problem.loss.values_of_a_row())
        weighting.grad_output = grad_output
        if backward.grad_entropy is not None:
            weighting.grad_entropy = layout.by_row(backward.grad_entropy)
        saved = _saved_result(problem, layout, backward)
        if saved is None:
            extras = NO_EXTRAS._replace(entropy=self.loss.entropy_has_gradient)
            saved = problem.new_result(extras, layout.positions, backend.needs_state)
            weighting.guess = None
        composed.run(backend, Launch(problem, saved, grad))
        return {"input": layout.as_given(grad)}

    def fake_forward(self, call: Call, tensors: Tensors) -> tuple[Result, Kept]:
        problem, layout = self.check(call, tensors)
        return _with_a_state(problem.new_result(call.extras, layout.positions, True)), {}

    def fake_backward(self, call: Call, tensors: Tensors, wanted: Sequence[str]) -> Gradients:
        problem, layout = self.check(call, tensors)
        return {"input": layout.as_given(torch.empty_like(problem.logits))}


def _with_a_state(result: Result) -> Result:
    """Where the loss keeps no state, a stand-in ties the two operators together."""
    assert result.loss is not None
    return result._replace(state=result.loss.new_zeros(1)) if result.state is None else result


def _has_fresh_strides(grad: Tensor, logits: Tensor) -> bool:
    return grad.stride() == torch.empty_like(logits, device="meta").stride()


def _may_overwrite(call: Call, logits: Tensor) -> bool:
    return (
        call.options.get("inplace_backward", False)
        and not compat.is_graph_retained()
        and not storage.overlaps_itself(logits)
    )


def _saved_result(problem: Problem, layout: Layout, backward: Backward) -> Result | None:
    """Return what backward's kernel reads of forward's result, or None if it must step again."""
    state, pivots, loss = backward.state, backward.pivots, problem.loss
    size = loss.state_size(math.prod(layout.positions))
    if not size:
        return NO_RESULT
    # A trace sizes the state before it can read the options, and then it may have another size.
    if state is None or state.numel() != size:
        return None
    checks.check_saved("the saved state", state, (size,), layout.real, layout.device)
    if not loss.needs_prediction():
        return Result(state=state.contiguous())
    if pivots is None:
        raise RuntimeError("target must still hold class indices, got probabilities")
    checks.check_saved("the saved pivots", pivots, layout.positions, torch.int64, layout.device)
    return Result(state=state.contiguous(), prediction=pivots.contiguous())
