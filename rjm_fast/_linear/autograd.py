"""The path of a call on hidden states: route it, run it, and differentiate it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends import pick, row_math
from .._backends.interface import Backend, Extras, Outputs, Problem, Result
from .._core import compat, dispatch, formula, memory, schema
from .._core.autograd import refuse_untraced_gradients
from .._core.dispatch import KERNEL, OPERATOR
from .._core.options import check_value, flag, read_tensors, tensors_among
from .._parallel import sharded
from . import chunks, ops, passes
from .chunks import NO_GRADIENTS, Gradients, Head, Rows, Settings, Wanted
from .row_losses import Labels, active_rows

_DIFFERENTIABLE = ("input", "linear_weight", "linear_bias", "sample_weight")


def apply(
    tensors: dict[str, Any],
    options: Any,
    extras: Extras,
    max_scratch_bytes: Any,
    skip_ignored: Any,
    backend_name: str,
    predict_ignored: bool = False,
    shard: sharded.Shard | None = None,
) -> Outputs:
    """Compute a row loss of a head, differentiably, from checked options.

    The user's tensors come in the order of the operator's schema. Both routes then save the same,
    so that a checkpoint may take one and its recomputation the other.
    """
    scheduled = tensors_among(options)
    touched = tensors | scheduled if scheduled else tensors
    route = dispatch.forward_route("sharded" if shard else "head", touched, backend_name)
    input = tensors["input"]
    if max_scratch_bytes is not None:
        max_scratch_bytes = check_value("max_scratch_bytes", max_scratch_bytes)
    skips = _may_skip(skip_ignored, input, route)
    settings = Settings(
        _autocast_dtype(input), max_scratch_bytes, skips, predict_ignored, backend_name
    )
    needed = passes.NOTHING
    if torch.is_grad_enabled():
        bias, sample_weight = tensors.get("linear_bias"), tensors.get("sample_weight")
        of_weights = sample_weight is not None and sample_weight.requires_grad
        of_bias = bias is not None and bias.requires_grad
        needed = input.requires_grad, tensors["linear_weight"].requires_grad, of_bias, of_weights
        if of_weights:
            extras = Extras(extras.stats, extras.entropy, row_loss=True)

    if route == KERNEL:
        outputs = _by_kernel(tensors, options, extras, settings, needed, touched, shard)
    elif route == OPERATOR:
        outputs = _by_operator(tensors, options, extras, settings, needed)
    else:
        outputs = _by_formula(tensors, options, extras, settings)
    if input.dim() == 2:
        return outputs
    loss, positions = outputs[0], input.shape[:-1]
    nll, prediction, entropy = (x if x is None else x.reshape(positions) for x in outputs[1:])
    return loss if options.reduce else loss.reshape(positions), nll, prediction, entropy


def _may_skip(given: Any, input: Tensor, route: dispatch.Route) -> bool:
    """Whether to look which rows count. Off the CPU that is a sync, which a graph cannot hold."""
    if given is not None:
        return flag("skip_ignored", given) or input.is_cpu
    if input.is_cpu:
        return True
    return route == KERNEL and not (input.is_cuda and torch.cuda.is_current_stream_capturing())


def _autocast_dtype(input: Tensor) -> torch.dtype | None:
    device = "cpu" if input.is_cpu else input.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _outputs(result: Result, extras: Extras) -> Outputs:
    if extras.stats:
        return (
            result.loss,
            result.nll,
            result.prediction,
            result.entropy if extras.entropy else None,
        )
    return result.loss, None, None, result.entropy if extras.entropy else None


def _by_formula(tensors: Any, options: Any, extras: Extras, settings: Settings) -> Outputs:
    options = read_tensors(options, tensors["input"], traced=compat.is_tracing())
    (hidden, weight, bias, _), loss, *_ = chunks.check_head(tensors, options, settings)
    active = active_rows(loss)
    if active is None:
        return loss.formula(F.linear(hidden, weight, bias), extras)
    # Their zero gradient times their NaN would still be NaN in the weight's gradient.
    broken = ~(active | hidden.isfinite().all(1)).unsqueeze(1)
    logits = F.linear(hidden.masked_fill(broken, 0.0), weight, bias)
    if not _may_be_differentiated(tensors.get("sample_weight")):
        # A weight of 0 times an infinite grad_output would be NaN too.
        logits = torch.where(active.unsqueeze(1), logits, logits.detach())
    return loss.formula(logits.masked_fill(broken, torch.nan), extras)


def _may_be_differentiated(weights: Tensor | None) -> bool:
    """Whether rows of weight 0 may have mixed second derivatives to give."""
    if weights is None or weights.requires_grad:
        return weights is not None
    if compat.is_tracing():
        return compat.is_transformed((weights,))
    return compat.has_tangent(weights) or torch.func.debug_unwrap(weights) is not weights


def _by_operator(
    tensors: Any, options: Any, extras: Extras, settings: Settings, needed: Wanted
) -> Outputs:
    from torch.fx.experimental import symbolic_shapes  # slow to import, and tracers have done it

    head, wanted = chunks.check_head(tensors, options, settings), passes.NOTHING
    if any(needed[:3]) and not compat.has_saved_tensor_hooks():
        # The compiler can guard on a size. An exported program must serve all of them.
        holds = symbolic_shapes.guard_or_false
        holds = symbolic_shapes.statically_known_true if compat.is_exporting() else holds
        wanted = passes.choose_kept(head, needed, head.layer.hidden.shape[0], holds)
    asked = dict(zip(Extras._fields, extras, strict=True))
    results = ops.call(tensors, options, settings, wanted=list(wanted), **asked)
    return _outputs(Result(*results[:6]), extras)


def _by_kernel(
    tensors: Any,
    options: Any,
    extras: Extras,
    settings: Settings,
    needed: Wanted,
    touched: Any,
    shard: sharded.Shard | None,
) -> Outputs:
    input, is_scheduled = tensors["input"], touched is not tensors
    if is_scheduled:
        options = read_tensors(options, input)
        if isinstance(options.divisor, Tensor):  # a running count may change before backward
            options = options._replace(divisor=options.divisor.clone())
    backend = pick(settings.backend, input.device)
    if not any(needed) and shard is None:
        head, rows = chunks.select_rows(chunks.check_head(tensors, options, settings))
        return _outputs(chunks.score(head, backend, rows, extras, NO_GRADIENTS), extras)

    hooked, ranks = compat.has_saved_tensor_hooks(), None
    if shard is not None:
        options, ranks = _join(tensors, options, settings, shard, backend, (needed, hooked, extras))
        backend = ranks.backend
    versions = _versions(touched, options, hooked) if hooked or is_scheduled else None
    call = _Call(tuple(tensors), options, settings, versions, ranks)
    # Hooks mean that the user wants forward to keep little.
    run = call, tensors, backend, extras, passes.NOTHING if hooked else needed
    weight, get = tensors["linear_weight"], tensors.get
    outputs = _apply(input, weight, get("linear_bias"), get("sample_weight"), run)
    return outputs if type(outputs) is tuple else (outputs, None, None, None)


class _Ranks(NamedTuple):
    shard: sharded.Shard
    backend: Backend


def _join(
    tensors: Any, options: Any, settings: Settings, shard: sharded.Shard, local: Backend, pass_: Any
) -> tuple[Any, _Ranks]:
    """Agree with the other ranks on the batch, and on all that decides the head's collectives."""
    options = options._replace(class_start=shard.start, class_total=shard.total)
    (hidden, weight, _, dtype), loss, *_ = chunks.check_head(tensors, options, settings)
    assert isinstance(loss, Labels)
    logits = hidden.new_empty((), dtype=dtype).expand(len(hidden), len(weight))
    target = logits if loss.target.is_floating_point() else loss.target
    agreed = {
        "the number of features": weight.shape[1],
        "the dtypes of input, linear_weight and target": (
            hidden.dtype,
            weight.dtype,
            loss.target.dtype,
        ),
        "max_scratch_bytes": settings.max_scratch_bytes,
        "skip_ignored": settings.skip_ignored,
        "which gradients are needed, checkpointing or return_stats": (
            *pass_,
            settings.predict_ignored,
        ),
    }
    problem = Problem(logits, target, loss.weight, options, loss.sample_weight)
    options, backend, widest = sharded.join(problem, shard, local, agreed)
    return options, _Ranks(shard._replace(widest=widest), backend)


def _versions(touched: Any, options: Any, hooked: bool) -> memory.Versions:
    """Track what autograd does not: all under hooks, and else the options that stay tensors."""
    tracked = touched if hooked else tensors_among(options._replace(divisor=None))
    return memory.track_versions(tracked)


class _Call(NamedTuple):
    """What backward needs besides tensors."""

    names: tuple[str, ...]  # of the user's tensors, which are saved as they were given
    options: Any
    settings: Settings
    versions: memory.Versions | None
    ranks: _Ranks | None = None

    def head(self, tensors: Any, options: Any) -> Head:
        head = chunks.check_head(tensors, options, self.settings)
        if self.ranks is None:
            return head
        return head._replace(classes=self.ranks.shard.widest, shard=self.ranks.shard)


class _Kept(NamedTuple):
    gradients: Gradients
    head: Head | None = None  # an operator tells neither
    rows: Rows | None = None


class _HeadFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        call, tensors, backend, extras, needed = inputs[-1]
        head, rows = chunks.select_rows(call.head(tensors, call.options))
        wanted, gradients = passes.choose_kept(head, needed, rows.total), NO_GRADIENTS
        ctx.kept = []  # at most one, handed over once: whoever gets it may change it
        if wanted is not passes.NOTHING:
            gradients = chunks.new_gradients(head, wanted, rows.total, backend)
            ctx.kept.append(_Kept(gradients, head, rows))
        result = chunks.score(head, backend, rows, extras, gradients)
        ctx.save_for_backward(*tensors.values(), result.row_loss)
        ctx.call = call
        if not (extras.stats or extras.entropy):
            return result.loss
        outputs = _outputs(result, extras)
        _mark_statistics(ctx, call.options, outputs[1:3], outputs[3])
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *others: Any) -> tuple[Tensor | None, ...]:
        of_entropy = others[2] if others else None
        return *_backward(ctx, grad_output, of_entropy, ctx.needs_input_grad[:4]), None


_apply = compat.direct_apply(_HeadFunction)


def _mark_statistics(ctx: Any, options: Any, constant: Any, entropy: Tensor | None) -> None:
    if not getattr(options, "differentiable_entropy", False):
        constant = (*constant, entropy)
    ctx.mark_non_differentiable(*(each for each in constant if each is not None))
    ctx.set_materialize_grads(False)


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, every, named = ops.SCHEMA.parse(inputs)
    (options, settings), result = ops.call_of(tensors, every, named), Result(*output[:6])
    touched = tensors | tensors_among(options)
    versions = _versions(touched, options, compat.has_saved_tensor_hooks())
    ctx.call = _Call(tuple(tensors), options._replace(divisor=result.state), settings, versions)
    ctx.save_for_backward(*tensors.values(), result.row_loss if named["row_loss"] else None)
    pairs = zip(output[6:], named["wanted"], strict=True)
    gradients = Gradients(*(gradient if want else None for gradient, want in pairs))
    ctx.kept = [_Kept(gradients)] if any(named["wanted"]) else []
    ctx.has_row_loss = named["row_loss"]
    _mark_statistics(ctx, options, (*output[1:4], *output[5:]), result.entropy)


def _differentiate_operator(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    needed = dict(zip(ops.SCHEMA.names, ctx.needs_input_grad, strict=False))
    refuse_untraced_gradients(needed, _DIFFERENTIABLE[: 3 + ctx.has_row_loss])
    found = _backward(ctx, grad_outputs[0], grad_outputs[4], [needed[x] for x in _DIFFERENTIABLE])
    by_name = dict(zip(_DIFFERENTIABLE, found, strict=True))
    return tuple(by_name.get(name) for name in needed)


for _operator in (ops.HEAD, ops.SYNCING_HEAD):
    _operator.register_autograd(_differentiate_operator, setup_context=_save_operator)


def _backward(
    ctx: Any, grad_output: Tensor | None, of_entropy: Tensor | None, needed: Wanted
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the `_DIFFERENTIABLE` tensors, as far as they are needed."""
    if grad_output is None:
        if of_entropy is None:
            return None, None, None, None
        grad_output = torch.zeros_like(of_entropy)
    call: _Call = ctx.call
    *given, row_loss = ctx.saved_tensors
    tensors = dict(zip(call.names, given, strict=True))
    if call.versions:
        compat.untraced(memory.check_versions, call.versions)
    route = dispatch.backward_route("sharded" if call.ranks else "head", grad_output)
    if of_entropy is not None:
        route = dispatch.backward_route("head", of_entropy)

    arguments = ctx.kept, call, tensors, grad_output, of_entropy, (*needed[:3], False), route
    if route == KERNEL and torch.compiler.is_dynamo_compiling():  # compiled autograd, over shards
        of_input, of_weight, of_bias = compat.untraced(_layer_gradients, *arguments)
    else:
        of_input, of_weight, of_bias = _layer_gradients(*arguments)
    if of_input is not None and given[0].dim() != 2:
        of_input = of_input.view(given[0].shape)
    of_weights = None
    if needed[3]:
        of_weights = _sample_weight_gradient(_head_again(call, tensors), row_loss, grad_output)
        of_weights = of_weights.view(tensors["sample_weight"].shape)
    return of_input, of_weight, of_bias, of_weights


def _head_again(call: _Call, tensors: Any, options: Any = None) -> Head:
    """Hooks, a compiled graph and writes to ``.data`` can each have changed a tensor's form."""
    try:
        return call.head(tensors, options or call.options)
    except (TypeError, ValueError) as error:
        raise RuntimeError(f"a tensor must still be as forward saw it: {error}") from error


def _layer_gradients(
    handed: list[_Kept],
    call: _Call,
    tensors: Any,
    grad_output: Tensor,
    of_entropy: Tensor | None,
    wanted: Wanted,
    route: dispatch.Route,
) -> tuple[Tensor | None, ...]:
    eager = route == KERNEL
    kept = (handed.pop() if eager else handed[0]) if handed else None
    found, logits = NO_GRADIENTS, None
    if kept is not None and of_entropy is None:
        found, logits = kept.gradients, kept.gradients.logits
        if logits is None or found.hidden is not None:
            head = kept.head or _head_again(call, tensors)
            found = passes.scale_kept(head, kept.rows, found, grad_output, eager)
            wanted = [want and x is None for want, x in zip(wanted, found, strict=True)]
    if not any(wanted):
        return found[:3]

    if not eager:
        grad_outputs = {"grad_output": grad_output, "entropy_grad_output": of_entropy}
        own = {"wanted": list(wanted), "logits_gradient": logits, **grad_outputs}
        more = ops.call(tensors, call.options, call.settings, **own)[6:9]
    else:
        more = _by_kernels(call, tensors, kept, logits, grad_output, of_entropy, wanted)
    return tuple(
        [new if want else old for old, new, want in zip(found, more, wanted, strict=False)]
    )


def _by_kernels(
    call: _Call,
    tensors: Any,
    kept: _Kept | None,
    logits: Tensor | None,
    grad_output: Tensor,
    of_entropy: Tensor | None,
    wanted: Wanted,
) -> tuple[Tensor | None, ...]:
    memory.require_readable(tensors)
    input = tensors["input"]
    backend = call.ranks.backend if call.ranks else pick(call.settings.backend, input.device)
    if kept is None or logits is None:
        head = _head_again(call, tensors, ops.read_all_but_divisor(call.options, input))
        found = passes.recompute(head, backend, grad_output, of_entropy, wanted)
    else:
        _, head, rows = kept
        if head is None or rows is None:
            head, rows = chunks.select_rows(_head_again(call, tensors))
        found = passes.from_logits(head, backend, rows, logits, grad_output, wanted, True)
    return passes.in_own_dtypes(head, found)


def _sample_weight_gradient(head: Head, row_loss: Tensor, grad_output: Tensor) -> Tensor:
    weights, counted = head.loss.sample_weight, head.loss.counted()
    assert weights is not None
    inverse = row_math.inverse_of(schema.as_tensor(head.divisor(), row_loss))
    gradient = formula.sample_weight_gradient(weights, row_loss, inverse, grad_output)
    return gradient if counted is None else torch.where(counted, gradient, 0.0)
