"""Packs a `Launch` into the plain record of ``csrc/common/call.h``, which needs no torch."""

from __future__ import annotations

from typing import Any

import torch

from . import host
from .interface import Launch

VERSION = 3  # kCallVersion
ADDRESSES = 19
FORMAT = b"a" * ADDRESSES + b"qqq" + b"sttt" + b"qqqqqrqq" + b"d" * 9  # see `host.pack`
SIZE = 8 * (len(FORMAT) + 2 * 4)

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


def fields_of(launch: Launch) -> tuple[Any, ...]:
    (stage, problem, loss, state, nll, prediction, entropy, row_loss, sums,
     grad, scale, guess, entropy_scale) = launch  # fmt: skip
    logits, target, weight, options, sample_weight = problem
    (ignore_index, smoothing, q, ce_weight, logit_scale, softcap, z_loss, reduce, divisor,
     class_start, class_total, differentiable_entropy) = options  # fmt: skip
    kind = target.dtype
    indices, probabilities = (target, None) if kind is torch.int64 else (None, target)
    # fmt: off
    return (
        logits, indices, probabilities, weight, sample_weight,
        q, ce_weight, divisor, scale, entropy_scale,
        loss, state, nll, prediction, entropy, row_loss, sums, grad,
        None,  # the workspace, which the CUDA module puts in
        stage, DTYPES[logits.dtype], DTYPES.get(kind, 0),
        logits, logits, probabilities, grad,
        class_start, class_total or logits.shape[1], ignore_index,
        reduce, divisor is None, scale, guess is not None, differentiable_entropy,
        q, ce_weight, divisor, scale, guess,
        smoothing, logit_scale, softcap, z_loss,
    )
    # fmt: on


def pack(launch: Launch) -> bytes:
    return host.pack(FORMAT, fields_of(launch))
