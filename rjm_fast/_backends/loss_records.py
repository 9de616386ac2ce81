"""Packs the binary and distillation losses into the records of ``csrc/cpu/losses/calls.h``."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import binary, host
from .distillation import DistillationPlan
from .interface import Launch
from .record import DTYPES

_BINARY_DTYPES = {**DTYPES, torch.uint8: 4, torch.bool: 4}  # kByte


class Record(NamedTuple):
    function: str  # of the extension module
    format: bytes  # for `host.pack`, the addresses first
    fields_of: Callable[[Launch], tuple[Any, ...]]


def _split_grad_output(launch: Launch) -> tuple[Tensor | None, float]:
    """Return the tensor of one value a loss, or else the number."""
    given = launch.grad_output
    return (given, 0.0) if isinstance(given, Tensor) and given.dim() else (None, float(given))


@functools.lru_cache(maxsize=256)
def _layout_table(layout: binary.Layout) -> Tensor:
    table: list[int] = []
    for walk in binary.walks_of(layout):
        dtype, dimensions = walk or (torch.float32, ())
        table += _BINARY_DTYPES[dtype], len(dimensions), *sum(dimensions, ())
    return torch.frombuffer(bytearray(struct.pack(f"={len(table)}q", *table)), dtype=torch.int64)


def _binary_fields(launch: Launch) -> tuple[Any, ...]:
    operands, (reduce, divisor) = binary.operands_of(launch), launch.problem.options
    loss, table = launch.loss if reduce else None, _layout_table(binary.layout_of(operands))
    grad_output = _split_grad_output(launch)[1]
    return (*operands, loss, table, operands.logits.numel(), divisor, grad_output)


def _distillation_fields(launch: Launch) -> tuple[Any, ...]:
    logits, teacher_logits, options, mask, sample_weight = launch.problem
    (grad_outputs, grad_output), grad = _split_grad_output(launch), launch.grad
    losses = (None, launch.loss) if options.reduce else (launch.loss, None)
    inputs = logits, teacher_logits, mask, sample_weight, grad_outputs
    return (
        *(*inputs, *losses, launch.row_loss, launch.entropy, grad),
        DTYPES[logits.dtype],
        DTYPES[teacher_logits.dtype],
        *(logits, logits, teacher_logits, grad),
        float(options.q),
        options.jsd_beta,
        options.temperature,
        float(options.divisor),
        grad_output,
        options.logit_scale,
        options.softcap,
        options.teacher_logit_scale,
        options.teacher_softcap,
    )


RECORDS = {
    binary.BinaryPlan: Record("launch_binary", b"a" * 9 + b"qdd", _binary_fields),
    DistillationPlan: Record(
        "launch_distillation", b"a" * 10 + b"qqsttt" + b"d" * 9, _distillation_fields
    ),
}


def is_written(launch: Launch) -> bool:
    """Whether the guess was right, so that the gradient is there already."""
    return bool(launch.guess) and launch.guess == float(launch.grad_output)


def launcher(record: Record, run: Callable[..., None], *arguments: int) -> Callable[[Launch], None]:
    """Return what calls ``run(packed record, *arguments)`` for a launch."""
    _, layout, fields_of = record

    def launch_record(launch: Launch) -> None:
        if not is_written(launch):
            fields = fields_of(launch)  # kept, as another thread may drop a table from its cache
            run(host.pack(layout, fields), *arguments)

    return launch_record
