"""A loss's two passes as registered operators, which tracers can record.

Eager calls skip these: a Python operator costs more than a small loss does.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends import pick
from .._backends.interface import Extras
from . import compat, guess, memory, schema
from .loss import Loss
from .options import read_tensors, tensors_among
from .plan import CallPlan

# A compiled graph cannot hand a buffer from forward to backward and let backward correct it: the
# compiler would copy it. So what forward has for backward goes round the graph. It is filed under
# the storage of a result, and dies with that. Without it the gradient is the same.
_guesses: weakref.WeakKeyDictionary[Any, guess.Guess] = weakref.WeakKeyDictionary()
_versions: weakref.WeakKeyDictionary[Any, memory.Versions] = weakref.WeakKeyDictionary()


def track_until_backward(result: Tensor, tensors: Mapping[str, Tensor]) -> None:
    _versions[result.untyped_storage()] = memory.track_versions(tensors)


def check_tracked(result: Tensor) -> None:
    memory.check_versions(_versions.get(result.untyped_storage(), {}))


def extras_of(named: Mapping[str, Any]) -> Extras:
    return Extras(*(named[name] for name in Extras._fields))


def define(name: str, signature: schema.Schema, real: Any, fake: Any, tags: Any = None) -> Any:
    """Register an operator whose two functions take what `Schema.parse` returns."""
    operator = torch.library.custom_op(
        f"rjm_fast::{name}",
        lambda *arguments: real(*signature.parse(arguments)),
        mutates_args=(),
        schema=signature.text,
        tags=tags,
    )
    operator.register_fake(lambda *arguments: fake(*signature.parse(arguments)))
    return operator


class Operators:
    """`forward` returns the fields of a `Result`, and `backward` the input's gradient."""

    def __init__(self, loss: Loss, forward_name: str, backward_name: str) -> None:
        self._loss = loss
        own = "bool stats, bool entropy, bool row_loss, bool may_guess, str backend"
        self.forward_schema = schema.Schema(loss.tensors, loss.options_type, own, 6)
        self.forward = define(forward_name, self.forward_schema, self._forward, self._fake_forward)
        own = "Tensor state, Tensor? pivots, Tensor grad_output, str backend"
        if loss.differentiable_entropy:
            own += ", Tensor? entropy_grad_output"
        self.backward_schema = schema.Schema(loss.tensors, loss.options_type, own, 1)
        self.backward = define(
            backward_name, self.backward_schema, self._backward, self._fake_backward
        )

    def _forward(self, tensors: Any, options: Any, named: Any) -> tuple[Tensor, ...]:
        input, hooked = tensors["input"], compat.has_saved_tensor_hooks()
        memory.require_readable(tensors)
        problem, positions = self._loss.check(tensors, read_tensors(options, input))
        backend = pick(named["backend"], input.device)
        plan = CallPlan(self._loss, backend, extras_of(named), with_state=True)
        # Inductor's CUDA graphs refuse memory that outlives a graph and is none of its results.
        plan.may_guess = named["may_guess"] and options.reduce and input.is_cpu and not hooked
        result, guessed = plan.forward(problem, positions)
        assert result.state is not None
        if guessed is not None:
            _guesses[result.state.untyped_storage()] = guessed
        if hooked:
            track_until_backward(result.state, tensors | tensors_among(options))
        return schema.filled(result)

    def _fake_forward(self, tensors: Any, options: Any, named: Any) -> tuple[Tensor, ...]:
        problem, positions = self._loss.check(tensors, schema.with_stand_ins(options))
        return schema.filled(self._loss.new_result(problem, extras_of(named), positions, True))

    def _backward(self, tensors: Any, options: Any, named: Any) -> Tensor:
        input, state, grad_output = tensors["input"], named["state"], named["grad_output"]
        memory.require_readable(tensors | {"grad_output": grad_output})
        check_tracked(state)
        options, written = read_tensors(options, input), None
        if (guessed := _guesses.pop(state.untyped_storage(), None)) is not None:
            grad, is_right = guessed.take(grad_output)
            # The compiler counts on the strides that the fake gives.
            like = torch.empty_like(self._loss.check(tensors, options)[0].logits, device="meta")
            if grad is not None and (grad.shape, grad.stride()) == (like.shape, like.stride()):
                if is_right:
                    return self._loss.as_input(grad, input, options)
                written = grad, guessed.grad_output
        saved = state if state.numel() else None, named["pivots"]
        plan = CallPlan(self._loss, pick(named["backend"], input.device))
        of_entropy = named.get("entropy_grad_output")
        return plan.backward(tensors, options, saved, grad_output, written, False, of_entropy)

    def _fake_backward(self, tensors: Any, options: Any, named: Any) -> Tensor:
        problem, _ = self._loss.check(tensors, schema.with_stand_ins(options))
        return self._loss.as_input(torch.empty_like(problem.logits), tensors["input"], options)
