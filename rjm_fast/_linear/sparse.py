"""A linear layer's backward products, as in `products.py`, for a gradient that was sampled."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.interface import Backend
from .._backends.sampling import SparseProduct, blocks


class Samples(NamedTuple):
    """Some rows' gradient as `_backends/sampling.py` describes it, and what multiplies it."""

    backend: Backend
    ids: Tensor
    values: Tensor

    def rows(self, start: int, count: int) -> Samples:
        if count == len(self.ids):
            return self
        rows = slice(start, start + count)
        return Samples(self.backend, self.ids[rows], self.values[rows])


def _multiply(
    out: Tensor, grad: Samples, factor: Tensor, *, transposed: bool, accumulates: bool
) -> None:
    backend, ids, values = grad
    if not (out.numel() and factor.numel()):
        if not accumulates:
            out.zero_()
    elif factor.stride(1) == 1:
        backend.run(SparseProduct(ids, values, factor, out, transposed, accumulates))
    else:
        for features in blocks(factor, 1, len(factor)):
            dense = factor[:, features].clone(memory_format=torch.contiguous_format)
            part = out[:, features]
            backend.run(SparseProduct(ids, values, dense, part, transposed, accumulates))


def write_hidden_gradient(out: Tensor, grad: Samples, weight: Tensor) -> None:
    _multiply(out, grad, weight, transposed=False, accumulates=False)


def add_weight_gradient(total: Tensor, grad: Samples, hidden: Tensor, first: bool) -> None:
    """The first call does not read the total, which is real unless that call is the only one."""
    _multiply(total, grad, hidden, transposed=True, accumulates=not first)


def add_bias_gradient(total: Tensor, grad: Samples, first: bool) -> None:
    add_weight_gradient(total[:, None], grad, grad.values.new_ones(len(grad.ids), 1), first)
