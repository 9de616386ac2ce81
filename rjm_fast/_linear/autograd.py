"""Differentiates the chunked head.

Forward computes the gradients for a grad_output of 1 where it can, and backward scales them: three
matrix products, or two with a frozen weight. Otherwise backward computes the logits again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import pick, row_math
from .._backends.interface import NO_EXTRAS, Extras, Options, Outputs, Problem
from .._core import compat, dispatch, formula, memory
from .._core.autograd import refuse_untraced_gradients
from .._core.options import tensors_among
from . import ops
from .chunks import Engine, Gradients, Head, HeadResult, Wanted, run_head

_NONE_WANTED = (False, False, False)


class _Saved(NamedTuple):
    """What backward needs besides tensors."""

    options: Options
    settings: tuple[Any, ...]  # the last fields of the Head
    backend: str
    engine: Engine | None  # only if the classes are sharded
    unscaled: list[Gradients]  # at most one, handed over once: whoever gets it may change it
    watches: memory.Versions


def _wanted_in_forward(head: Head) -> Wanted:
    hidden = head.problem.logits
    # Float16 gradients underflow without the GradScaler's grad_output, and hooks mean that the
    # user wants forward to keep little.
    half = head.dtype is torch.float16 or hidden.dtype is torch.float16
    if half or not torch.is_grad_enabled() or compat.has_saved_tensor_hooks():
        return _NONE_WANTED
    of_bias = head.bias is not None and head.bias.requires_grad
    # Only the hidden states' gradient keeps the rows apart, for each row's own grad_output.
    if not head.problem.options.reduce and (head.matrix.requires_grad or of_bias):
        return _NONE_WANTED
    return hidden.requires_grad, head.matrix.requires_grad, of_bias


def _save(ctx: Any, head: Head, result: HeadResult, backend: str, engine: Engine | None) -> None:
    hidden, target, weight, options, sample_weight = head.problem
    ctx.save_for_backward(
        hidden,
        head.matrix,
        head.bias,
        target,
        weight,
        sample_weight,
        result.divisor,
        result.row_loss,
    )
    hooked = compat.has_saved_tensor_hooks()
    watches = memory.track_versions(
        {
            k: v
            for k, v in (head.tensors() if hooked else tensors_among(options)).items()
            if k != "normalizer"
        }
    )
    computed = any(gradient is not None for gradient in result.gradients)
    unscaled = [result.gradients] if computed else []
    ctx.head = _Saved(options, head[3:], backend, engine, unscaled, watches)


def _scale(gradient: Tensor, grad_output: Tensor, dtype: torch.dtype, in_place: bool) -> Tensor:
    # With no dimension, a GPU would round the factor to the 16 bits of what it multiplies.
    factor = grad_output.unsqueeze(-1)
    if not in_place:
        return (gradient * factor).to(dtype)
    if grad_output.is_cpu:  # where a factor of another dtype would cost a temporary
        is_one = grad_output.dim() == 0 and grad_output.item() == 1
        return (gradient if is_one else gradient.mul_(factor)).to(dtype)
    scaled = gradient if gradient.dtype is dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, factor, out=scaled)


def _backward(
    ctx: Any, grad_output: Tensor, wanted: Wanted, of_weights: bool
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the hidden states, the matrix, the bias and the sample weights."""
    hidden, matrix, bias, target, weight, sample_weight, divisor, row_loss = ctx.saved_tensors
    options, settings, backend, engine, unscaled, watches = ctx.head
    if watches:
        compat.untraced(memory.check_versions, watches)
    route = dispatch.backward_route("sharded" if engine else "head", grad_output)
    problem = Problem(hidden, target, weight, options._replace(divisor=divisor), sample_weight)
    head, inputs = Head(problem, matrix, bias, *settings), (hidden, matrix, bias)

    eager = route == dispatch.KERNEL
    found: Any = (unscaled.pop() if eager else unscaled[0]) if unscaled else (None, None, None)
    if all(gradient is not None or not want for gradient, want in zip(found, wanted, strict=True)):
        gradients = [
            _scale(gradient, grad_output, tensor.dtype, eager) if want else None
            for gradient, tensor, want in zip(found, inputs, wanted, strict=True)
        ]
    else:
        if eager:
            if engine is None:
                head = ops.with_options_read(head)
            engine = engine or Engine(pick(backend, hidden.device))
            found = compat.untraced(
                run_head, head, engine, NO_EXTRAS, wanted, grad_output
            ).gradients
        else:
            found = _call_operator(head, NO_EXTRAS, wanted, grad_output, backend)[-3:]
        gradients = [
            gradient.to(tensor.dtype) if want else None
            for gradient, tensor, want in zip(found, inputs, wanted, strict=True)
        ]
    if not of_weights:
        return *gradients, None
    inverse = row_math.inverse_of(divisor)
    return *gradients, formula.sample_weight_gradient(sample_weight, row_loss, inverse, grad_output)


class FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Outputs:
        head, extras, engine, wanted = inputs[-1]
        result = run_head(head, engine, extras, wanted, None)
        _save(ctx, head, result, engine.backend.name, None if engine.group is None else engine)
        ctx.mark_non_differentiable(*(each for each in result[1:4] if each is not None))
        return result[:4]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        return *_backward(ctx, grad_output, needed[:3], needed[3]), None


def by_kernel(head: Head, extras: Extras, engine: Engine) -> Outputs:
    inputs = (head.problem.logits, head.matrix, head.bias, head.problem.sample_weight)
    return FusedHead.apply(*inputs, (head, extras, engine, _wanted_in_forward(head)))


_DIFFERENTIABLE = ("input", "linear_weight", "linear_bias", "sample_weight")


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    named = ops.HEAD.parse(inputs)[2]
    pairs = zip(output[-3:], named["wanted"], strict=True)
    gradients = Gradients(*(gradient if want else None for gradient, want in pairs))
    row_loss = output[4] if named["row_loss"] else None
    result = HeadResult(output[0], None, None, None, row_loss, output[5], gradients)
    _save(ctx, ops.unflatten(*ops.HEAD.parse(inputs)), result, named["backend"], None)
    ctx.has_row_loss = named["row_loss"]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate_operator(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    needed = dict(zip(ops.HEAD.names, ctx.needs_input_grad, strict=False))
    refuse_untraced_gradients(needed, _DIFFERENTIABLE[: 3 + ctx.has_row_loss])
    *wanted, of_weights = (needed[name] for name in _DIFFERENTIABLE)
    found = _backward(ctx, grad_output, tuple(wanted), of_weights)
    return tuple(dict(zip(_DIFFERENTIABLE, found, strict=True)).get(name) for name in needed)


ops.head_op.register_autograd(_differentiate_operator, setup_context=_save_operator)


def _call_operator(
    head: Head, extras: Extras, wanted: Wanted, grad_output: Tensor | None, backend: str
) -> Any:
    return ops.head_op(
        **ops.flatten(head),
        **dict(zip(Extras._fields, extras, strict=True)),
        grad_output=grad_output,
        wanted=list(wanted),
        backend=backend,
    )


def by_operator(head: Head, extras: Extras, backend: str) -> Outputs:
    return tuple(_call_operator(head, extras, _wanted_in_forward(head), None, backend)[:4])
