"""The operators that version 1 of exported programs name. Their schemas can never change.

Each decomposes into the current operator, which brings its derivative and its fake with it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.autograd import SOFTMAX
from .._linear.ops import head_op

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


def _define(name: str, arguments: str, results: str, current: Callable[..., Any]) -> None:
    names = [each.split()[1] for each in arguments.split(", ")]
    names = [_RENAMED.get(name, name) for name in names]
    torch.library.define(f"rjm_fast::{name}", f"({arguments}) -> {results}")
    torch.library.impl(
        f"rjm_fast::{name}",
        "CompositeImplicitAutograd",
        lambda *values: current(**dict(zip(names, values, strict=True)), sample_weight=None),
    )


def _loss(**named: Any) -> tuple[Tensor, ...]:
    loss, state, nll, prediction, *_ = SOFTMAX.operators.forward(
        **named, **_NO_EXTRAS, may_guess=False
    )
    return loss, state, nll, prediction.long()


def _linear_loss(**named: Any) -> tuple[Tensor, ...]:
    results = head_op(**named, **_NO_EXTRAS, predict_ignored=True)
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
