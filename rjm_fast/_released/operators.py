"""The operators that earlier releases' exported programs name. Their schemas can never change.

Each decomposes into the current operator, which brings its derivative and its fake with it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends.interface import Options
from .._core.autograd import SOFTMAX
from .._linear import ops as head
from .._linear.chunks import Settings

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
_DEFAULTS: dict[str, Any] = {
    "ignore_index": -100,
    "label_smoothing": 0.0,
    "q": 0.5,
    "ce_weight": 0.0,
    "logit_scale": 1.0,
    "softcap": 0.0,
    "z_loss": 0.0,
}


def _define(name: str, arguments: str, results: str, current: Callable[..., Any]) -> None:
    names = [each.split()[1].partition("=")[0] for each in arguments.split(", ")]
    names = [_RENAMED.get(name, name) for name in names]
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
    loss, state, nll, prediction, *_ = SOFTMAX.operators.forward(
        **named, **_NO_EXTRAS, may_guess=False
    )
    return loss, state, nll, prediction.long()


def _linear_loss_v2(**named: Any) -> tuple[Tensor, ...]:
    names = "input", "linear_weight", "linear_bias", "target", "weight", "sample_weight"
    tensors = {name: named[name] for name in names if named[name] is not None}
    values = _DEFAULTS | {name: named[name] for name in _DEFAULTS if named.get(name) is not None}
    options = Options(reduce=named["reduce"], divisor=named["divisor"], **values)
    settings = Settings(named["dtype"], *(named[name] for name in Settings._fields[1:]))
    own = {name: named[name] for name in ("stats", "entropy", "row_loss", "grad_output")}
    loss, divisor, *rest, _ = head.call(
        tensors, options, settings, wanted=[*named["wanted"], False], **own
    )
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
    SOFTMAX.operators.backward,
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
