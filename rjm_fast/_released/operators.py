"""The operators that earlier releases' exported programs name. Their schemas can never change.

Each decomposes into the current operator, which brings its derivative and its fake with it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._functional import calls
from .._losses.loss import Extras
from .._ops.form import Call
from .._ops.options import TABLE
from .._ops.schema import names_in

_PROBLEM = (
    "Tensor target, Tensor? weight, Tensor q, Tensor ce_weight, Tensor? divisor, "
    "int ignore_index, float label_smoothing, float logit_scale, float softcap, float z_loss, "
    "bool reduce"
)
_RENAMED = {
    "logits": "input",
    "hidden": "input",
    "matrix": "linear_weight",
    "bias": "linear_bias",
    "prediction": "pivots",
    "upstream": "grad_output",
    "with_stats": "stats",
}
_NO_EXTRAS = {"entropy": False, "row_loss": False}
_HEADS = {
    "rjm": calls.LINEAR_RJM,
    "log_prob": calls.LINEAR_LOG_PROB,
    "distillation": calls.LINEAR_DISTILLATION,
}
_FLAGGED = ("input", "linear_weight", "linear_bias", "logits")  # by the list `wanted`


def _define(name: str, arguments: str, results: str, current: Callable[..., Any]) -> None:
    names = [_RENAMED.get(name, name) for name in names_in(arguments)]
    torch.library.define(f"rjm_fast::{name}", f"({arguments}) -> {results}")
    torch.library.impl(
        f"rjm_fast::{name}",
        "CompositeImplicitAutograd",
        # The dispatcher drops those at the end that equal their defaults.
        lambda *values: current(
            **{"sample_weight": None, **dict(zip(names, values, strict=False))}
        ),
    )


def _loss(**named: Any) -> tuple[Tensor, ...]:
    loss, state, nll, prediction, *_ = calls.RJM.operators.forward.plain(
        **named, **_NO_EXTRAS, may_guess=False
    )
    return loss, state, nll, prediction.long()


def _head(**named: Any) -> tuple[Tensor, ...]:
    """One operator for every head, which with a grad_output was its backward pass."""
    fused = _HEADS[named["row_loss_kind"]]
    form, operators = fused.form, fused.operators
    tensors = {x: named[x] for x in names_in(form.tensors) if named.get(x) is not None}
    flagged = [name for name, flag in zip(_FLAGGED, named["wanted"], strict=True) if flag]
    options = {name: named.get(name) for name in names_in(form.settings)}
    options |= {
        "reduce": named["reduce"],
        "normalizer": named["divisor"],
        "keep": " ".join(flagged),
    }
    for name in form.loss.options:
        choices = named.get(f"{name}_tensor"), named.get(name), TABLE[name].default
        options[name] = next((value for value in choices if value is not None), None)
    call = Call(options, named["backend"])
    if named["grad_output"] is not None:
        raise RuntimeError(
            "this program holds a head's backward pass as an earlier rjm_fast recorded it, which "
            "torch.export never does; record it again"
        )
    extras = {name: named[name] for name in Extras._fields}
    outputs = operators.forward(form, call, tensors, **extras)
    kept = dict(zip(form.kept_tensors, outputs[6:], strict=True))
    return *outputs[:6], *(kept[name] for name in _FLAGGED)


def _linear_loss_v2(**named: Any) -> tuple[Tensor, ...]:
    named |= {"wanted": [*named["wanted"], False], "autocast_dtype": named["dtype"]}
    loss, divisor, *rest, _ = _head(**named, row_loss_kind="rjm")
    return loss, *rest[:4], divisor, *rest[4:]


def _linear_loss(**named: Any) -> tuple[Tensor, ...]:
    results = _linear_loss_v2(**named, **_NO_EXTRAS, predict_ignored=True)
    return *results[:3], *results[-3:]


_define(
    "loss",
    f"Tensor logits, {_PROBLEM}, bool with_stats, str backend",
    "(Tensor, Tensor, Tensor, Tensor)",
    _loss,
)
_define(
    "gradient",
    f"Tensor logits, {_PROBLEM}, Tensor state, Tensor prediction, Tensor upstream, str backend",
    "Tensor",
    calls.RJM.operators.backward.plain,
)
_define(
    "linear_loss",
    f"Tensor matrix, Tensor? bias, Tensor hidden, {_PROBLEM}, ScalarType dtype, "
    "int? max_scratch_bytes, bool skip_ignored, Tensor? upstream, bool with_stats, bool[] wanted, "
    "str backend",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _linear_loss,
)
_define(
    "linear_loss_v2",
    "Tensor input, Tensor target, Tensor? weight, Tensor? sample_weight, Tensor? divisor, "
    "bool reduce, Tensor linear_weight, Tensor? linear_bias, ScalarType dtype, "
    "int? max_scratch_bytes, bool skip_ignored, bool predict_ignored, Tensor? grad_output, "
    "bool stats, bool entropy, bool row_loss, bool[] wanted, str backend, int ignore_index=-100, "
    "float label_smoothing=0.0, Tensor? q=None, Tensor? ce_weight=None, float logit_scale=1.0, "
    "float softcap=0.0, float z_loss=0.0",
    f"({', '.join(['Tensor'] * 9)})",
    _linear_loss_v2,
)
for _name in ("head", "syncing_head"):
    _define(
        _name,
        "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor? target, Tensor? weight, "
        "Tensor? teacher_input, Tensor? teacher_weight, Tensor? teacher_bias, Tensor? mask, "
        "Tensor? sample_weight, Tensor? divisor, bool reduce, ScalarType? autocast_dtype, "
        "int? max_scratch_bytes, bool skip_ignored, bool predict_ignored, str backend, bool stats, "
        "bool entropy, bool row_loss, bool[] wanted, Tensor? grad_output, "
        "Tensor? entropy_grad_output, Tensor? logits_gradient, str row_loss_kind, Tensor? q=None, "
        "float jsd_beta=0., float temperature=1., float logit_scale=1., float softcap=0., "
        "float teacher_logit_scale=1., float teacher_softcap=0., int ignore_index=-100, "
        "float label_smoothing=0., Tensor? ce_weight=None, float z_loss=0., "
        "Tensor? jsd_beta_tensor=None, Tensor? temperature_tensor=None, "
        "Tensor? logit_scale_tensor=None, Tensor? softcap_tensor=None, "
        "Tensor? teacher_logit_scale_tensor=None, Tensor? teacher_softcap_tensor=None, "
        "Tensor? ignore_index_tensor=None, Tensor? label_smoothing_tensor=None, "
        "Tensor? z_loss_tensor=None",
        f"({', '.join(['Tensor'] * 10)})",
        _head,
    )
