"""Both passes of the head as a registered operator, which tracers can record."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends import pick
from .._backends.distillation import DistillationOptions
from .._backends.interface import Options, Result, real_dtype
from .._core import compat, memory, ops, schema
from .._core.options import check_options, read_tensors, tensors_among
from .._log_prob import LogProbOptions
from . import chunks, passes
from .chunks import Gradients, Settings

_KINDS: dict[str, Any] = {
    "rjm": Options,
    "log_prob": LogProbOptions,
    "distillation": DistillationOptions,
}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}
# The options of all row losses. Those that a call's own loss lacks keep these values.
_UNUSED = DistillationOptions(0.0, 0.0, 1.0, True, 1.0)._asdict() | check_options()._asdict()
_AnyOptions: Any = collections.namedtuple("_AnyOptions", _UNUSED, defaults=_UNUSED.values())  # type: ignore[misc]

# Its results are the fields of a `Result`, with the divisor for the state, and the `Gradients`.
# With a grad_output it is a backward pass, and only gives the first three of those.
SCHEMA = schema.Schema(
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor? target, Tensor? weight, "
    "Tensor? teacher_input, Tensor? teacher_weight, Tensor? teacher_bias, Tensor? mask, "
    "Tensor? sample_weight",
    _AnyOptions,
    "ScalarType? autocast_dtype, int? max_scratch_bytes, bool skip_ignored, bool predict_ignored, "
    "str backend, bool stats, bool entropy, bool row_loss, bool[] wanted, Tensor? grad_output, "
    "Tensor? entropy_grad_output, Tensor? logits_gradient, str row_loss_kind",
    10,
)


def call_of(every: Any, named: Any) -> tuple[Any, Settings]:
    """Return a call's own options and its settings, from what the schema has parsed."""
    kind = _KINDS[named["row_loss_kind"]]
    options = kind(*[getattr(every, name) for name in kind._fields])
    return options, Settings(*[named[name] for name in Settings._fields])


def read_all_but_divisor(options: Any, like: Tensor) -> Any:
    """For backward. Forward has settled the divisor, which class weights can make negative."""
    return read_tensors(options._replace(divisor=None), like)._replace(divisor=options.divisor)


def _outputs(result: Result, gradients: Gradients, named: Any) -> tuple[Tensor, ...]:
    result = result if named["stats"] else result._replace(prediction=None)
    return schema.filled((*result, *gradients))


def _backward_outputs(gradients: tuple[Tensor | None, ...], like: Tensor) -> tuple[Tensor, ...]:
    return schema.filled((like.new_empty(0), None, None, None, None, None, *gradients, None))


def _run(tensors: Any, every: Any, named: Any) -> tuple[Tensor, ...]:
    (options, settings), input = call_of(every, named), tensors["input"]
    memory.require_readable(tensors)
    backend, wanted = pick(settings.backend, input.device), named["wanted"]
    if (grad_output := named["grad_output"]) is not None:
        if options.divisor is not None:
            ops.check_tracked(options.divisor)
        head = chunks.check_head(tensors, read_all_but_divisor(options, input), settings)
        kept, of_entropy = named["logits_gradient"], named["entropy_grad_output"]
        found = passes.finish(head, backend, None, kept, grad_output, of_entropy, wanted, False)
        return _backward_outputs(found, grad_output)

    head = chunks.check_head(tensors, read_tensors(options, input), settings)
    head, rows = chunks.select_rows(head)
    gradients = chunks.new_gradients(head, wanted, len(head.layer.hidden), backend)
    result = chunks.score(head, backend, rows, ops.extras_of(named), gradients)
    divisor = result.loss.new_empty(()).fill_(head.divisor())
    if compat.has_saved_tensor_hooks():
        ops.track_until_backward(divisor, tensors | tensors_among(options))
    return _outputs(result._replace(state=divisor), gradients, named)


def _fake(tensors: Any, every: Any, named: Any) -> tuple[Tensor, ...]:
    options, settings = call_of(every, named)
    head = chunks.check_head(tensors, schema.with_stand_ins(options), settings)
    rows = head.layer.hidden.shape[0]
    gradients = chunks.new_gradients(head, named["wanted"], rows, None)
    if named["grad_output"] is not None:
        return _backward_outputs(passes.in_own_dtypes(head, gradients), named["grad_output"])
    divisor = head.layer.hidden.new_empty((), dtype=real_dtype(head.layer.dtype))
    nll, entropy, row_loss = (
        divisor.new_empty(rows) if on else None for on in ops.extras_of(named)
    )
    prediction = divisor.new_empty(rows, dtype=torch.int64)
    loss = divisor.new_empty(() if options.reduce else (rows,))
    return _outputs(Result(loss, divisor, nll, prediction, entropy, row_loss), gradients, named)


# Skipping rows on a GPU waits for their count, which a CUDA graph cannot. A tag tells Inductor so,
# but it holds for every call of an operator: hence the second name.
HEAD = ops.define("head", SCHEMA, _run, _fake)
SYNCING_HEAD = ops.define("syncing_head", SCHEMA, _run, _fake, [torch.Tag.cudagraph_unsafe])


def call(tensors: Mapping[str, Tensor], options: Any, settings: Settings, **own: Any) -> Any:
    """Call the operator. `own` has `wanted`, and those of its other arguments that are set."""
    values = dict(zip(type(options)._fields, options, strict=True))
    named = SCHEMA.arguments(tensors, _AnyOptions(**values))
    named |= dict(zip(Settings._fields, settings, strict=True))
    named |= {"stats": False, "entropy": False, "row_loss": False}
    named |= {"grad_output": None, "entropy_grad_output": None, "logits_gradient": None}
    named["row_loss_kind"] = _KIND_NAMES[type(options)]
    syncs = settings.skip_ignored and not tensors["input"].is_cpu
    return (SYNCING_HEAD if syncs else HEAD)(**(named | own))
