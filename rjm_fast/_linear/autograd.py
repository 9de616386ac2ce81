"""The chunked head as an autograd Function, and as an operator for tracers.

A reduced loss computes its gradients in forward, for an upstream value of 1, and backward scales
them: three matrix products. Where that cannot work, backward computes the logits again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _backends, _checks, _context, _ops
from .._autograd import Outputs
from .._backends.interface import Problem
from .chunks import Engine, Gradients, Head, HeadResult, new_head_result, run_head

_NONE_WANTED = (False, False, False)


def _wanted_in_forward(head: Head) -> tuple[bool, ...]:
    # Float16 gradients underflow without the GradScaler's upstream value.
    half = head.dtype is torch.float16 or head.hidden.dtype is torch.float16
    if half or not (torch.is_grad_enabled() and head.options.reduce):
        return _NONE_WANTED
    return tuple(tensor is not None and tensor.requires_grad for tensor in head[:3])


def _refuse_higher_order(upstream: Tensor) -> None:
    batched = not _context.is_tracing() and not _context.has_memory(upstream)
    if torch.is_grad_enabled() or batched:
        raise RuntimeError(
            "linear_rjm_loss has no second derivative and no batched backward (create_graph, "
            "is_grads_batched); use rjm_loss(F.linear(input, linear_weight), target) for those"
        )


def _unrounded(upstream: Tensor) -> Tensor:
    """A GPU would round a 0-d factor to the 16 bits of what it multiplies."""
    return upstream if upstream.is_cpu else upstream.reshape(1)


def _like_inputs(gradients: Gradients, head: Head) -> tuple[Tensor | None, ...]:
    pairs = zip(gradients, head[:3], strict=True)
    return tuple(None if g is None or x is None else g.to(x.dtype) for g, x in pairs)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        job: tuple[Head, Engine, bool, tuple[bool, ...]],
    ) -> Outputs:
        head, engine, with_stats, wanted = job
        loss, nll, prediction, gradients = run_head(head, engine, with_stats, wanted, 1.0)
        ctx.job = head[5:], engine, [gradients] if any(wanted) else []
        scheduled = [x for x in head.options if isinstance(x, Tensor)]
        ctx.save_for_backward(hidden, matrix, bias, head.target, head.weight, *scheduled)
        if with_stats:
            ctx.mark_non_differentiable(nll, prediction)
        return loss, nll, prediction

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        _refuse_higher_order(upstream)
        settings, engine, guesses = ctx.job
        head = Head(*ctx.saved_tensors[:5], *settings)
        if guesses:
            # Handed over once and forgotten: whoever gets them may change them.
            gradients = guesses.pop()
            if not (upstream.is_cpu and not _context.is_tracing() and upstream.item() == 1):
                for gradient in gradients:
                    if gradient is not None:
                        gradient.mul_(_unrounded(upstream))
        else:
            problem = head.whole_problem().packed()
            head = head._replace(target=problem.target, weight=problem.weight)
            wanted = ctx.needs_input_grad[:3]
            gradients = run_head(head, engine, False, wanted, upstream.contiguous()).gradients
        return *_like_inputs(gradients, head), None


def _flatten(head: Head) -> tuple[Any, ...]:
    problem = Problem(head.hidden, head.target, head.weight, head.options)
    return (head.matrix, head.bias, *_ops.flatten(problem), *head[6:])


def _unflatten(arguments: tuple[Any, ...]) -> Head:
    matrix, bias, *problem, dtype, max_scratch_bytes, skip_ignored = arguments
    hidden, target, weight, options = _ops.unflatten(tuple(problem)).packed()
    return Head(
        hidden, matrix, bias, target, weight, options, dtype, max_scratch_bytes, skip_ignored
    )


def _filled(result: HeadResult) -> tuple[Tensor, ...]:
    values = (result.loss, result.nll, result.prediction, *result.gradients)
    return tuple(result.loss.new_empty(0) if value is None else value for value in values)


_HEAD_TENSORS = 2 + _ops.TENSOR_ARGUMENTS


@torch.library.custom_op(
    "rjm_fast::linear_loss",
    mutates_args=(),
    schema=f"(Tensor matrix, Tensor? bias, {_ops.PROBLEM_SCHEMA.replace('logits', 'hidden')}, "
    "ScalarType dtype, int? max_scratch_bytes, bool skip_ignored, Tensor? upstream, "
    "bool with_stats, bool[] wanted, str backend) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def head_op(*arguments: Any) -> tuple[Tensor, ...]:
    head, (upstream, with_stats, wanted, name) = _unflatten(arguments[:-4]), arguments[-4:]
    if head.hidden.is_cpu:
        head = head._replace(options=_checks.read_cpu_options(head.options))
    engine = Engine(_backends.pick(name, head.hidden.device))
    scale = 1.0 if upstream is None else upstream.contiguous()
    return _filled(run_head(head, engine, with_stats, tuple(wanted), scale))


@head_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return _filled(new_head_result(_unflatten(arguments[:-4]), *arguments[-3:-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_HEAD_TENSORS], *output[3:])
    ctx.numbers, ctx.guessed, ctx.backend = inputs[_HEAD_TENSORS:-4], *inputs[-2:]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    _refuse_higher_order(upstream)
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    _ops.refuse_target_gradients(needs[3:5])
    arguments, wanted = (*saved[:-3], *ctx.numbers), [needs[2], needs[0], needs[1]]
    if all(guessed or not want for guessed, want in zip(ctx.guessed, wanted, strict=True)):
        values = [
            guess * _unrounded(upstream) if want else None
            for guess, want in zip(saved[-3:], wanted, strict=True)
        ]
    else:
        values = head_op(*arguments, upstream, False, wanted, ctx.backend)[3:]
    gradients = Gradients(*(g if want else None for g, want in zip(values, wanted, strict=True)))
    hidden, matrix, bias = _like_inputs(gradients, _unflatten(arguments))
    return (matrix, bias, hidden) + (None,) * (len(needs) - 3)


head_op.register_autograd(_differentiate, setup_context=_save)


def traced_loss(head: Head, backend: str, with_stats: bool) -> Outputs:
    wanted = list(_wanted_in_forward(head))
    return tuple(head_op(*_flatten(head), None, with_stats, wanted, backend)[:3])


def eager_loss(head: Head, engine: Engine, with_stats: bool) -> Outputs:
    # Under activation checkpointing, forward runs twice and should keep little.
    wanted = _NONE_WANTED if _context.has_saving_hooks() else _wanted_in_forward(head)
    return _HeadLoss.apply(*head[:3], (head, engine, with_stats, wanted))
