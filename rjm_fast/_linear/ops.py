"""The chunked head as a registered operator, which tracers can record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends import pick
from .._backends.interface import Options, Problem
from .._core import checks, compat, ops, schema
from .._core.loss import SoftmaxLoss
from .._core.options import read_tensors
from .chunks import Engine, Head, HeadResult, new_head_result, run_head

_FIELDS = [
    "linear_weight",
    "linear_bias",
    "dtype",
    "max_scratch_bytes",
    "skip_ignored",
    "predict_ignored",
]
HEAD = schema.Schema(
    SoftmaxLoss.tensors,
    Options,
    "Tensor linear_weight, Tensor? linear_bias, ScalarType dtype, int? max_scratch_bytes, "
    "bool skip_ignored, bool predict_ignored, Tensor? grad_output, bool stats, bool entropy, "
    "bool row_loss, bool[] wanted, str backend",
    9,
)


def flatten(head: Head) -> dict[str, Any]:
    return HEAD.arguments(
        checks.name_tensors(*head.problem[:3], head.problem.sample_weight), head.problem.options
    ) | dict(zip(_FIELDS, head[1:], strict=True))


def with_options_read(head: Head) -> Head:
    options = read_tensors(head.problem.options, head.problem.logits)
    return head._replace(problem=head.problem._replace(options=options))


def unflatten(tensors: Any, options: Any, named: Mapping[str, Any]) -> Head:
    problem = Problem(
        tensors["input"], tensors["target"], named["weight"], options, named["sample_weight"]
    )
    return Head(problem, *(named[name] for name in _FIELDS))


def _filled(result: HeadResult) -> tuple[Tensor, ...]:
    return schema.filled((*result[:-1], *result.gradients))


@torch.library.custom_op("rjm_fast::linear_loss_v2", mutates_args=(), schema=HEAD.text)
def head_op(*arguments: Any) -> tuple[Tensor, ...]:
    """Return the fields of a `HeadResult`. With a grad_output, this is a backward pass."""
    named = HEAD.parse(arguments)[2]
    head, grad_output = unflatten(*HEAD.parse(arguments)), named["grad_output"]
    if grad_output is not None and named["divisor"] is not None:
        ops.check_tracked(named["divisor"])
    head = with_options_read(head)
    engine = Engine(pick(named["backend"], head.matrix.device))
    result = run_head(head, engine, ops.extras_of(named), tuple(named["wanted"]), grad_output)
    if grad_output is None and compat.has_saved_tensor_hooks():
        ops.track_until_backward(result.divisor, head.tensors())
    return _filled(result)


@head_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    named = HEAD.parse(arguments)[2]
    return _filled(
        new_head_result(unflatten(*HEAD.parse(arguments)), ops.extras_of(named), named["wanted"])
    )
