"""Differentiates the head, whether a Function or the operator ran its forward pass."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import host, pick, row_math
from .._backends.interface import Backend, Extras, Outputs, Result
from .._core import compat, dispatch, formula, memory, schema
from .._core.autograd import refuse_untraced_gradients
from .._core.dispatch import KERNEL
from .._core.ops import extras_of
from .._core.options import tensors_among
from .._log_prob import LogProbOptions
from .._parallel.sharded import Shard
from . import chunks, ops, passes
from .chunks import NO_GRADIENTS, Gradients, Head, Limits, Rows, Settings, Wanted

INPUTS = ("input", "linear_weight", "linear_bias", "sample_weight")  # that may need a gradient


class Plan(NamedTuple):
    """What is the same for all the calls that have one structure."""

    names: tuple[str, ...]  # of the user's tensors, which are saved as they were given
    settings: Settings
    extras: Extras
    differentiated: bool = True
    keepable: Wanted = passes.NOTHING  # the gradients towards which forward may keep something
    tracks_versions: bool = False  # whether some tensor escapes autograd's own check
    limits: Limits | None = None
    shard: Shard | None = None
    backend: Backend | None = None  # only that which spans the ranks

    def head(self, tensors: Any, options: Any) -> Head:
        return chunks.as_head(tensors, options, self.settings, self.shard)

    def head_again(self, saved: Any, options: Any) -> Head:
        """Hooks, a compiled graph and writes to ``.data`` can each have changed any tensor."""
        tensors = self.named(saved)
        try:
            chunks.check_head(tensors, options, self.settings)
        except (TypeError, ValueError) as error:
            raise RuntimeError(f"a tensor must still be as forward saw it: {error}") from error
        return self.head(tensors, options)

    def named(self, saved: Any) -> dict[str, Tensor]:
        return dict(zip(self.names, saved, strict=False))


# What forward computed, with its head and its rows unless the operator did so.
_Kept = tuple[Gradients, Head | None, Rows | None]


def track_versions(given: Any, options: Any) -> memory.Versions:
    """Track what autograd does not: all under hooks, and else the options that stay tensors."""
    if not compat.has_saved_tensor_hooks():
        given = tensors_among(options._replace(divisor=None))  # of which backward has a copy
    return memory.track_versions(given)


def outputs_of(result: Result, extras: Extras) -> Outputs:
    entropy = result.entropy if extras.entropy else None
    if extras.stats:
        return result.loss, result.nll, result.prediction, entropy
    return result.loss, None, None, entropy


class _HeadFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        plan, tensors, options, backend, versions = inputs[-1]
        head, rows = chunks.select_rows(plan.head(tensors, options), plan.limits)
        wanted, gradients = passes.choose_kept(head, plan.keepable, rows.total), NO_GRADIENTS
        handed: list[_Kept] = []  # at most one. Whoever takes it may change it
        if wanted is not passes.NOTHING:
            gradients = chunks.new_gradients(head, wanted, rows.total, backend)
            handed.append((gradients, head, rows))
        extras = plan.extras
        result = chunks.score(head, backend, rows, extras, gradients)
        ctx.save_for_backward(*tensors.values(), result.row_loss)
        ctx.call = plan, options, versions, handed
        if not (extras.stats or extras.entropy):
            return result.loss
        outputs = outputs_of(result, extras)
        _mark_constants(ctx, options, outputs[1:3], outputs[3])
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *others: Any) -> tuple[Tensor | None, ...]:
        of_entropy = others[2] if others else None
        return *_backward(ctx, grad_output, of_entropy, ctx.needs_input_grad), None


_apply = compat.direct_apply(_HeadFunction)


def by_function(plan: Plan, tensors: Any, options: Any, backend: Backend, versions: Any) -> Outputs:
    outputs = _apply(*map(tensors.get, INPUTS), (plan, tensors, options, backend, versions))
    return outputs if type(outputs) is tuple else (outputs, None, None, None)


def _mark_constants(ctx: Any, options: Any, constants: Any, entropy: Tensor | None) -> None:
    if type(options) is not LogProbOptions:
        constants = (*constants, entropy)
    ctx.mark_non_differentiable(*(each for each in constants if each is not None))
    ctx.set_materialize_grads(False)


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, every, named = ops.SCHEMA.parse(inputs)
    options, settings = ops.call_of(every, named)
    _, divisor, _, _, entropy, row_loss, *computed = output
    pairs = zip(computed, named["wanted"], strict=True)
    gradients = Gradients(*(gradient if want else None for gradient, want in pairs))
    ctx.call = (
        Plan(tuple(tensors), settings, extras_of(named)),
        options._replace(divisor=divisor),
        track_versions(tensors | tensors_among(options), options),
        [(gradients, None, None)] if any(named["wanted"]) else [],
    )
    ctx.save_for_backward(*tensors.values(), row_loss if named["row_loss"] else None)
    _mark_constants(ctx, options, (*output[1:4], *output[5:]), entropy)


def _differentiate_operator(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    needed = dict(zip(ops.SCHEMA.names, ctx.needs_input_grad, strict=False))
    refuse_untraced_gradients(needed, INPUTS[: 3 + ctx.call[0].extras.row_loss])
    found = _backward(ctx, grad_outputs[0], grad_outputs[4], [needed[name] for name in INPUTS])
    by_name = dict(zip(INPUTS, found, strict=True))
    return tuple(by_name.get(name) for name in needed)


for _operator in (ops.HEAD, ops.SYNCING_HEAD):
    _operator.register_autograd(_differentiate_operator, setup_context=_save_operator)


def _backward(
    ctx: Any, grad_output: Tensor | None, of_entropy: Tensor | None, needed: Wanted
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the `INPUTS`, as far as they are needed."""
    if grad_output is None:
        if of_entropy is None:
            return None, None, None, None
        grad_output = torch.zeros_like(of_entropy)
    (plan, options, versions, handed), saved = ctx.call, ctx.saved_tensors
    if versions:
        compat.untraced(memory.check_versions, versions)
    route = dispatch.backward_route("sharded" if plan.shard else "head", grad_output)
    if of_entropy is not None:
        route = dispatch.backward_route("head", of_entropy)
    eager = route == KERNEL
    kept = handed[0] if handed and of_entropy is None else None  # it is for the loss alone
    if eager and not compat.is_graph_retained():
        handed.clear()
    elif eager and kept:  # a later backward must start from the same, to give the same bits
        kept = Gradients(*(x if x is None else x.clone() for x in kept[0])), *kept[1:]

    wanted = needed[0], needed[1], needed[2], False
    arguments = plan, options, saved, kept, grad_output, of_entropy, wanted, eager
    if plan.shard:  # which takes the kernel's route under compiled autograd too
        of_input, of_weight, of_bias = compat.untraced(_layer_gradients, *arguments)
    else:
        of_input, of_weight, of_bias = _layer_gradients(*arguments)
    if of_input is not None and saved[0].dim() != 2:
        of_input = of_input.view(saved[0].shape)
    of_weights = None
    if needed[3]:  # they are the last of the user's tensors
        of_weights = _sample_weight_gradient(
            plan.head_again(saved, options), saved[-1], grad_output
        )
        of_weights = of_weights.view(saved[-2].shape)
    return of_input, of_weight, of_bias, of_weights


def _layer_gradients(
    plan: Plan,
    options: Any,
    saved: Any,
    kept: _Kept | None,
    grad_output: Tensor,
    of_entropy: Tensor | None,
    wanted: Wanted,
    eager: bool,
) -> tuple[Tensor | None, ...]:
    """Scale the gradients that forward computed, and compute the others."""
    scaled, head, rows = kept or (NO_GRADIENTS, None, None)
    logits = scaled.logits
    if kept and (logits is None or scaled.hidden is not None):
        of_head = head or plan.head_again(saved, options)
        scaled = passes.scale_kept(of_head, rows, scaled, grad_output, eager)
        wanted = [want and x is None for want, x in zip(wanted, scaled, strict=True)]
    if not any(wanted):
        return scaled[:3]

    if eager:
        if not host.are_readable(*saved):
            memory.require_readable(plan.named(saved))
        if head is None or rows is None:
            head = plan.head_again(saved, ops.read_all_but_divisor(options, saved[0]))
        backend = plan.backend or pick(plan.settings.backend, saved[0].device)
        found = passes.finish(head, backend, rows, logits, grad_output, of_entropy, wanted, True)
    else:
        own: dict[str, Any] = {"grad_output": grad_output, "entropy_grad_output": of_entropy}
        own |= {"wanted": list(wanted), "logits_gradient": logits}
        found = ops.call(plan.named(saved), options, plan.settings, **own)[6:9]
    if eager and scaled.hidden is None and logits is not None:
        return found
    pairs = zip(scaled, found, wanted, strict=False)
    return tuple([new if want else old for old, new, want in pairs])


def _sample_weight_gradient(head: Head, row_loss: Tensor, grad_output: Tensor) -> Tensor:
    weights = head.loss.sample_weight
    assert weights is not None
    inverse = row_math.inverse_of(schema.as_tensor(head.divisor(), row_loss))
    return formula.sample_weight_gradient(weights, row_loss, inverse, grad_output)
