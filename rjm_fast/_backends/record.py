"""Packs a `Launch` into the plain record of ``csrc/common/call.h``, which needs no torch."""

from __future__ import annotations

import struct
from typing import Any

import torch
from torch import Tensor

from .interface import Launch

VERSION = 2  # kCallVersion
RECORD = struct.Struct("=20Q22q9d")  # addresses, integers and reals

_DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
_NO_STRIDES = (0, 0, 0)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    return strides if len(strides) == 3 else (*strides, 0)


def _number(value: float | Tensor | None) -> float:
    return 0.0 if value is None or isinstance(value, Tensor) else value


def tensors_of(launch: Launch) -> tuple[Any, ...]:
    """Return what has its address in the record. Whatever is no tensor stands for null."""
    logits, target, weight, options, sample_weight = launch.problem
    indexed = target.dtype is torch.int64
    return (
        logits,
        target if indexed else None,
        None if indexed else target,
        weight,
        sample_weight,
        options.q,
        options.ce_weight,
        options.divisor,
        launch.grad_output,
        None,
        launch.loss,
        launch.state,
        launch.nll,
        launch.prediction,
        launch.entropy,
        launch.row_loss,
        launch.sums,
        launch.grad,
        None,
        None,  # the workspace, which the CUDA module puts in
    )


def numbers_of(launch: Launch) -> tuple[Any, ...]:
    """Return what follows the addresses."""
    logits, target, _, options, _ = launch.problem
    grad, grad_output, shape = launch.grad, launch.grad_output, logits.shape
    indexed = target.dtype is torch.int64
    return (
        launch.stage,
        _DTYPES[logits.dtype],
        0 if indexed else _DTYPES[target.dtype],
        shape[0],
        shape[1],
        shape[2] if len(shape) == 3 else 1,
        *_strides(logits),
        *(_NO_STRIDES if indexed else _strides(target)),
        *(_NO_STRIDES if grad is None else _strides(grad)),
        options.class_start,
        options.class_total or shape[1],
        options.ignore_index,
        options.reduce,
        options.divisor is None,
        isinstance(grad_output, Tensor) and grad_output.dim() > 0,
        launch.guess is not None,
        _number(options.q),
        _number(options.ce_weight),
        _number(options.divisor),
        _number(grad_output),
        _number(launch.guess),
        options.label_smoothing,
        options.logit_scale,
        options.softcap,
        options.z_loss,
    )


def pack(launch: Launch) -> bytes:
    addresses = [x.data_ptr() if isinstance(x, Tensor) else 0 for x in tensors_of(launch)]
    return RECORD.pack(*addresses, *numbers_of(launch))
