"""Adds products of 16-bit matrices to a float32 total, as directly as torch can."""

from __future__ import annotations

import enum
import functools

import torch
from torch import Tensor

_BLOCK_BYTES = 128 << 20


class Way(enum.Enum):
    ADDMM = enum.auto()  # one call
    MM = enum.auto()  # float32 products, then added: older versions of addmm want a 16-bit total
    WIDEN = enum.auto()  # the caller converts the factors


def add_product(total: Tensor, left: Tensor, right: Tensor, way: Way) -> None:
    if left.dtype is total.dtype:
        total.addmm_(left, right)
    elif way is Way.ADDMM:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        rows = max(_BLOCK_BYTES // max(total.shape[1] * total.element_size(), 1), 1)
        for block, factor in zip(total.split(rows), left.split(rows), strict=True):
            block.add_(torch.mm(factor, right, out_dtype=total.dtype))


@functools.cache
def best_way(device: torch.device, dtype: torch.dtype) -> Way:
    total = torch.zeros(8, 8, device=device, dtype=torch.float32)
    factor = total.to(dtype)
    for way in (Way.ADDMM, Way.MM):
        try:
            add_product(total, factor, factor, way)
        except (RuntimeError, TypeError):
            continue
        return way
    return Way.WIDEN
