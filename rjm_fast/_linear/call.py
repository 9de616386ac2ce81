"""The path of a call on hidden states: plan it, and run it by its route."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends import host, pick
from .._backends.interface import Extras, Outputs, Problem, Result
from .._core import compat, dispatch, formula
from .._core.options import check_value, flag, read_tensors, tensors_among
from .._parallel import sharded
from . import autograd, chunks, ops, passes
from .autograd import Plan
from .chunks import NO_GRADIENTS, Settings, Wanted
from .row_losses import Labels, active_rows

# By the structure of the calls that have passed their checks, and the sizes of their weights.
plans: dict[Hashable, Plan] = {}
_MOST_PLANS = 256


def apply(
    tensors: dict[str, Any],
    options: Any,
    extras: Extras,
    max_scratch_bytes: Any,
    skip_ignored: Any,
    backend: str,
    predict_ignored: bool = False,
    shard: sharded.Shard | None = None,
) -> Outputs:
    """Compute a row loss of a head, differentiably, from checked options.

    The user's tensors come in the order of the operator's schema. Both routes then save the same,
    so that a checkpoint may take one and its recomputation the other.
    """
    input, key, plan = tensors["input"], None, None
    if shard is None and compat.is_plain_eager() and isinstance(input, Tensor):
        given = max_scratch_bytes, skip_ignored, predict_ignored, backend
        context = torch.is_grad_enabled(), compat.has_saved_tensor_hooks()
        if structure := host.structure(tensors, options, extras, given, context):
            student, teacher = tensors["linear_weight"], tensors.get("teacher_weight")
            sizes = getattr(student, "shape", None), getattr(teacher, "shape", None)
            key = structure, sizes, max_scratch_bytes, _autocast_dtype(input), _is_capturing(input)
            plan = plans.get(key)
    if plan is not None:
        return _in_shape(_by_kernel(plan, tensors, options), input, options)

    scheduled = tensors_among(options)
    route = dispatch.forward_route("sharded" if shard else "head", tensors | scheduled, backend)
    settings = Settings(
        _autocast_dtype(input),
        check_value("max_scratch_bytes", max_scratch_bytes),
        _may_skip(skip_ignored, input, route),
        predict_ignored,
        backend,
    )
    needed = _needed(tensors)
    extras = Extras(extras.stats, extras.entropy, row_loss=needed[3])
    if route == dispatch.FORMULA:
        return _in_shape(_by_formula(tensors, options, extras, settings), input, options)
    if route == dispatch.OPERATOR:
        return _in_shape(_by_operator(tensors, options, extras, settings, needed), input, options)

    # Hooks mean that the user wants forward to keep little.
    hooked = compat.has_saved_tensor_hooks()
    keepable = passes.NOTHING if hooked else needed
    plan = Plan(tuple(tensors), settings, extras, any(needed), keepable, hooked or bool(scheduled))
    if shard is None:
        plan = plan._replace(limits=chunks.limits_of(chunks.check_head(tensors, options, settings)))
    else:
        plan, options = _join(plan, tensors, options, shard, needed)
    if key is not None:
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[key] = plan
    return _in_shape(_by_kernel(plan, tensors, options), input, options)


def _needed(tensors: dict[str, Tensor]) -> Wanted:
    if not torch.is_grad_enabled():
        return passes.NOTHING
    return tuple([name in tensors and tensors[name].requires_grad for name in autograd.INPUTS])


def _is_capturing(input: Tensor) -> bool:
    return input.is_cuda and torch.cuda.is_current_stream_capturing()


def _may_skip(given: Any, input: Tensor, route: dispatch.Route) -> bool:
    """Whether to look which rows count. Off the CPU that is a sync, which a graph cannot hold."""
    if given is not None:
        return flag("skip_ignored", given) or input.is_cpu
    return input.is_cpu or (route == dispatch.KERNEL and not _is_capturing(input))


def _autocast_dtype(input: Tensor) -> torch.dtype | None:
    device = "cpu" if input.is_cpu else input.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _in_shape(outputs: Outputs, input: Tensor, options: Any) -> Outputs:
    """Give whatever has one value a row the shape of the caller's positions."""
    if input.dim() == 2:
        return outputs
    loss, positions = outputs[0], input.shape[:-1]
    nll, prediction, entropy = (x if x is None else x.reshape(positions) for x in outputs[1:])
    return loss if options.reduce else loss.reshape(positions), nll, prediction, entropy


def _by_kernel(plan: Plan, tensors: dict[str, Tensor], options: Any) -> Outputs:
    input, versions = tensors["input"], None
    if plan.tracks_versions:
        given = tensors | tensors_among(options)
        # The divisor on which ranks agree is no option to check: class weights can be negative.
        options = (ops.read_all_but_divisor if plan.shard else read_tensors)(options, input)
        versions = autograd.track_versions(given, options)
        if isinstance(options.divisor, Tensor):  # a running count may change before backward
            options = options._replace(divisor=options.divisor.clone())
        chunks.check_head(tensors, options, plan.settings)  # some options have only now got values
    backend = plan.backend or pick(plan.settings.backend, input.device)
    if plan.differentiated:
        return autograd.by_function(plan, tensors, options, backend, versions)
    head, rows = chunks.select_rows(plan.head(tensors, options), plan.limits)
    result = chunks.score(head, backend, rows, plan.extras, NO_GRADIENTS)
    return autograd.outputs_of(result, plan.extras)


def _join(
    plan: Plan, tensors: dict[str, Tensor], options: Any, shard: sharded.Shard, needed: Wanted
) -> tuple[Plan, Any]:
    """Agree with the other ranks on the batch, and on all that decides the head's collectives."""
    options, settings = (
        options._replace(class_start=shard.start, class_total=shard.total),
        plan.settings,
    )
    head = chunks.check_head(tensors, read_tensors(options, tensors["input"]), settings)
    (hidden, weight, _, dtype), loss = head.layer, head.loss
    assert isinstance(loss, Labels)
    agreed = {
        "the number of features": weight.shape[1],
        "the dtype of input or linear_weight": (hidden.dtype, weight.dtype),
        "the dtype of target": loss.target.dtype,
        "max_scratch_bytes": settings.max_scratch_bytes,
        "skip_ignored": settings.skip_ignored,
        "return_stats": (plan.extras, settings.predict_ignored),
        "which gradients are needed, or checkpointing": (needed, plan.keepable),
    }
    logits = hidden.new_empty((), dtype=dtype).expand(len(hidden), len(weight))
    target = logits if loss.target.is_floating_point() else loss.target
    problem = Problem(logits, target, loss.weight, loss.options, loss.sample_weight)
    local = pick(settings.backend, hidden.device)
    agreed_options, backend, widest = sharded.join(problem, shard, local, agreed)
    plan = plan._replace(shard=shard._replace(widest=widest), backend=backend)
    return plan, options._replace(divisor=agreed_options.divisor)


def _by_operator(
    tensors: Any, options: Any, extras: Extras, settings: Settings, needed: Wanted
) -> Outputs:
    from torch.fx.experimental import symbolic_shapes  # slow to import, and tracers have done it

    head, wanted = chunks.check_head(tensors, options, settings), passes.NOTHING
    if not compat.has_saved_tensor_hooks():
        # The compiler can guard on a size. An exported program must serve all of them.
        holds: Any = symbolic_shapes.guard_or_false
        holds = symbolic_shapes.statically_known_true if compat.is_exporting() else holds
        wanted = passes.choose_kept(head, needed, head.layer.hidden.shape[0], holds)
    asked = dict(zip(Extras._fields, extras, strict=True))
    results = ops.call(tensors, options, settings, wanted=list(wanted), **asked)
    return autograd.outputs_of(Result(*results[:6]), extras)


def _by_formula(tensors: Any, options: Any, extras: Extras, settings: Settings) -> Outputs:
    options = read_tensors(options, tensors["input"], traced=compat.is_tracing())
    (hidden, weight, bias, _), loss, *_ = chunks.check_head(tensors, options, settings)
    active = active_rows(loss)
    if active is None:
        return loss.formula(F.linear(hidden, weight, bias), extras)
    # Their zero gradient times their NaN would still be NaN in the weight's gradient.
    broken = ~(active | hidden.isfinite().all(1)).unsqueeze(1)
    logits = F.linear(hidden.masked_fill(broken, 0.0), weight, bias)
    if not ("sample_weight" in tensors and formula.may_be_differentiated(tensors["sample_weight"])):
        # A weight of 0 times an infinite grad_output would be NaN too.
        logits = torch.where(active.unsqueeze(1), logits, logits.detach())
    return loss.formula(logits.masked_fill(broken, torch.nan), extras)
