"""Packs a launch into the plain record that a native kernel takes, which needs no torch.

The same fields stand in the same order in ``csrc/common/call.h``, and in ``calls.h`` and
``sampling.h`` of ``csrc/cpu/losses``.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._losses.binary import Binary
from .._losses.distillation import Distillation
from .._losses.rjm import Rjm
from . import binary_operands
from .interface import Launch
from .sampling import Sampling, SparseProduct

VERSION = 3  # kCallVersion

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
_BINARY_DTYPES = {**DTYPES, torch.uint8: 4, torch.bool: 4}  # kByte

# A record starts with the addresses of tensors, and goes on with numbers.
Fields = tuple[Sequence[Tensor | None], Sequence[float]]


class Record(NamedTuple):
    layout: struct.Struct
    fields_of: Callable[[Any], Fields]

    def pack(self, work: object) -> bytes:
        return self.pack_fields(self.fields_of(work))

    def pack_fields(self, fields: Fields) -> bytes:
        tensors, numbers = fields
        return self.layout.pack(*[0 if x is None else x.data_ptr() for x in tensors], *numbers)


def _tensor_or_number(value: float | Tensor | None) -> tuple[Tensor | None, float]:
    return (value, 0.0) if isinstance(value, Tensor) else (None, value or 0.0)


def _sizes(logits: Tensor) -> tuple[int, ...]:
    return (*logits.shape, 1)[:3]


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if tensor is None else (*tensor.stride(), 0)[:3]


def _softmax_fields(launch: Launch[Rjm]) -> Fields:
    problem, result = launch.problem, launch.result
    loss, logits, weighting = problem.loss, problem.logits, problem.weighting
    indices, probabilities = (loss.target, None) if loss.has_indices() else (None, loss.target)
    q_tensor, q = _tensor_or_number(loss.q)
    ce_weight_tensor, ce_weight = _tensor_or_number(loss.ce_weight)
    divisor_tensor, divisor = _tensor_or_number(weighting.divisor)
    grad_outputs, grad_output = _tensor_or_number(weighting.grad_output)
    workspace = None  # the CUDA module puts it in
    # fmt: off
    return (
        logits, indices, probabilities, loss.weight, weighting.sample_weight,
        q_tensor, ce_weight_tensor, divisor_tensor, grad_outputs, weighting.grad_entropy,
        *result, launch.sums, launch.grad, workspace,
    ), (
        launch.stage, DTYPES[logits.dtype], DTYPES.get(loss.target.dtype, 0),
        *_sizes(logits), *_strides(logits), *_strides(probabilities), *_strides(launch.grad),
        loss.class_start, loss.class_total, loss.ignore_index,
        weighting.reduce, weighting.divisor is None,
        grad_outputs is not None and grad_outputs.dim() > 0,
        weighting.guess is not None, loss.differentiable_entropy,
        q, ce_weight, divisor, grad_output, weighting.guess or 0.0,
        loss.label_smoothing, loss.logit_scale, loss.softcap or 0.0, loss.z_loss,
    )
    # fmt: on


def _host_numbers(launch: Launch) -> tuple[Tensor | None, float, float]:
    """Return a grad_output for each row if there is one, else that of all, and the divisor."""
    given, divisor = launch.problem.weighting.grad_output, float(launch.problem.divisor())
    if isinstance(given, Tensor) and given.dim():
        return given, 0.0, divisor
    return None, float(given), divisor


@functools.lru_cache(maxsize=256)
def _layout_table(layout: binary_operands.Layout) -> Tensor:
    table: list[int] = []
    for walk in binary_operands.walks_of(layout):
        dtype, dimensions = walk or (torch.float32, ())
        table += _BINARY_DTYPES[dtype], len(dimensions), *sum(dimensions, ())
    return torch.frombuffer(bytearray(struct.pack(f"={len(table)}q", *table)), dtype=torch.int64)


def _binary_fields(launch: Launch[Binary]) -> Fields:
    operands = binary_operands.operands_of(launch)
    reduced_loss = launch.result.loss if launch.problem.weighting.reduce else None
    table = _layout_table(binary_operands.layout_of(operands))
    _, grad_output, divisor = _host_numbers(launch)
    return (*operands, reduced_loss, table), (operands.logits.numel(), divisor, grad_output)


def _distillation_fields(launch: Launch[Distillation]) -> Fields:
    problem, result = launch.problem, launch.result
    loss, logits, weighting = problem.loss, problem.logits, problem.weighting
    grad_outputs, grad_output, divisor = _host_numbers(launch)
    losses, reduced_loss = (None, result.loss) if weighting.reduce else (result.loss, None)
    # fmt: off
    return (
        logits, loss.teacher_logits, weighting.mask, weighting.sample_weight, grad_outputs,
        losses, reduced_loss, result.row_loss, result.entropy, launch.grad,
    ), (
        DTYPES[logits.dtype], DTYPES[loss.teacher_logits.dtype],
        *_sizes(logits), *_strides(logits), *_strides(loss.teacher_logits), *_strides(launch.grad),
        float(loss.q), loss.jsd_beta or 0.0, loss.temperature, divisor, grad_output,
        loss.logit_scale, loss.softcap or 0.0,
        loss.teacher_logit_scale, loss.teacher_softcap or 0.0,
    )
    # fmt: on


def _sampling_fields(sampling: Sampling) -> Fields:
    grad, ids = sampling.grad, sampling.ids
    numbers = DTYPES[grad.dtype], *grad.shape, grad.stride(0), ids.shape[1]
    return (grad, sampling.draws, ids, sampling.values), numbers


def _sparse_product_fields(product: SparseProduct) -> Fields:
    factor, out, (rows, slots) = product.factor, product.out, product.ids.shape
    classes, features = (out if product.transposed else factor).shape
    # fmt: off
    return (product.ids, product.values, factor, out), (
        DTYPES[factor.dtype], DTYPES[out.dtype],
        rows, classes, features, slots, factor.stride(0), out.stride(0),
        product.transposed, product.accumulates,
    )
    # fmt: on


SOFTMAX = Record(struct.Struct("=19Q23q9d"), _softmax_fields)
BINARY = Record(struct.Struct("=9Q1q2d"), _binary_fields)
DISTILLATION = Record(struct.Struct("=10Q14q9d"), _distillation_fields)
SAMPLING = Record(struct.Struct("=4Q5q"), _sampling_fields)
SPARSE_PRODUCT = Record(struct.Struct("=4Q10q"), _sparse_product_fields)
