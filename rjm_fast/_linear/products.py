"""A linear layer's three matrix products, as directly as torch can do them on each device.

Each writes into memory that it is given, so autocast does not touch it.
"""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._core import compat

_DEVICE_BLOCK_BYTES = 128 << 20
_CPU_BLOCK_BYTES = 2 << 20  # a block is used while it is still in cache
_WORTH_WIDENING = 1 << 17  # multiply-adds; a smaller product takes less time than its conversions
_WORTH_ONEDNN = 1 << 28  # and this than oneDNN needs to generate code for a new shape
_REFUSAL = re.compile("dtype|support", re.IGNORECASE)  # in torch's and cuBLAS's messages

Product = Callable[[Tensor, Tensor], Tensor]


class Accumulation(enum.Enum):
    """How a product of 16-bit factors is added to a float32 total."""

    DIRECT = enum.auto()  # by one call
    WIDE_PRODUCTS = enum.auto()  # a float32 product, then a sum: older addmm wants a 16-bit total
    ROUNDED_PRODUCTS = enum.auto()  # a bfloat16 product, then a sum: a CPU has no other as fast
    WIDE_FACTORS = enum.auto()  # converted first


def _class_blocks(logits: Tensor, features: int) -> list[slice]:
    """Split the classes so that a float32 block of the logits, or of the weight, is small."""
    rows, classes = logits.shape
    budget = _CPU_BLOCK_BYTES if logits.is_cpu else _DEVICE_BLOCK_BYTES
    size = max(budget // (4 * max(rows, features, 1)) // 64 * 64, 512)
    return [slice(start, start + size) for start in range(0, classes, size)]


def _has_cpu_products(dtype: torch.dtype) -> bool:
    return dtype is torch.bfloat16 and compat.has_bfloat16_products()


def _suits_onednn(logits: Tensor, features: int) -> bool:
    """With fewer rows or features memory bounds a product, and with more a block is not small."""
    is_large = logits.numel() * features >= _WORTH_ONEDNN
    fits = is_large and 32 <= logits.shape[0] <= 8192 and 64 <= features <= 8192
    return fits and logits.is_cpu and compat.prefers_onednn()


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


def _blockwise(logits: Tensor, features: int) -> Product | None:
    """Return how to multiply float32 blocks, if that is faster than one ``torch.mm``."""
    if logits.numel() * features < _WORTH_WIDENING or not logits.is_cpu:
        return None
    if logits.dtype is torch.float64 or _has_cpu_products(logits.dtype):
        return None
    if _suits_onednn(logits, features):
        return compat.onednn_product
    return _product if logits.itemsize == 2 else None  # which torch would emulate


def _staged_blocks(grad: Tensor, features: int, transposed: bool) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block of classes as a dense float32 matrix, always in the same memory.

    With two large temporaries a turn, glibc would give their pages back and fault them in again.
    """
    blocks = _class_blocks(grad, features)
    memory = grad.new_empty(grad[:, blocks[0]].numel(), dtype=torch.float32)
    for block in blocks:
        part = grad[:, block].t() if transposed else grad[:, block]
        yield block, memory[: part.numel()].view(part.shape).copy_(part)


def _dense_float32(factor: Tensor) -> Tensor:
    return factor.float().contiguous()


def write_logits(out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if product := _blockwise(out, weight.shape[1]):
        hidden = _dense_float32(hidden)
        for block in _class_blocks(out, weight.shape[1]):
            part = product(hidden, _dense_float32(weight[block]).t())
            out[:, block] = part if bias is None else part.add_(bias[block])
    elif bias is None:
        torch.mm(hidden, weight.t(), out=out)
    else:
        torch.addmm(bias, hidden, weight.t(), out=out)


def write_hidden_gradient(out: Tensor, grad: Tensor, weight: Tensor) -> None:
    """Write ``grad @ weight``."""
    if product := _blockwise(grad, weight.shape[1]):
        total = torch.zeros_like(out, dtype=torch.float32)
        for block, part in _staged_blocks(grad, weight.shape[1], transposed=False):
            total.add_(product(part, _dense_float32(weight[block])))
        out.copy_(total)
    elif out.dtype is grad.dtype:
        torch.mm(grad, weight, out=out)
    else:
        out.copy_(_product(grad, weight))


def add_weight_gradient(total: Tensor, grad: Tensor, hidden: Tensor, first: bool) -> None:
    """Add ``grad.T @ hidden`` to the total, which the first call does not read.

    The total is float32 or wider, unless the first call is the only one.
    """
    product = _blockwise(grad, hidden.shape[1])
    if product is _product:  # which reads a transposed block as it lies
        _accumulate(total, grad, hidden, first, Accumulation.WIDE_FACTORS)
    elif product:
        hidden = _dense_float32(hidden)
        for block, part in _staged_blocks(grad, hidden.shape[1], transposed=True):
            (total[block].copy_ if first else total[block].add_)(product(part, hidden))
    elif total.dtype is grad.dtype:
        total.addmm_(grad.t(), hidden, beta=0 if first else 1)
    elif len(hidden):
        _accumulate(total, grad, hidden, first, best_accumulation(grad.device, grad.dtype))
    elif first:
        total.zero_()


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    out = left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32)
    return torch.mm(left, right, out_dtype=out.dtype, out=out)


def _accumulate(
    total: Tensor, grad: Tensor, hidden: Tensor, first: bool, method: Accumulation
) -> None:
    if method is Accumulation.DIRECT:
        beta = 0 if first else 1
        torch.addmm(total, grad.t(), hidden, out_dtype=total.dtype, beta=beta, out=total)
        return
    hidden = hidden.float() if method is Accumulation.WIDE_FACTORS else hidden
    product = _wide_product if method is Accumulation.WIDE_PRODUCTS else _product
    for block in _class_blocks(grad, hidden.shape[1]):
        part = total[block]
        (part.copy_ if first else part.add_)(product(grad[:, block].to(hidden.dtype).t(), hidden))


def add_bias_gradient(total: Tensor, grad: Tensor, first: bool) -> None:
    """Add the sum of the rows to the total, which is float32 or wider."""
    if total.dtype is not grad.dtype and grad.is_cpu:  # which would convert all of it first
        for block in _class_blocks(grad, 1):
            add_bias_gradient(total[block], grad[:, block].float(), first)
    elif first:
        torch.sum(grad, 0, dtype=total.dtype, out=total)
    else:
        total.add_(grad.sum(0, dtype=total.dtype))


@functools.cache
def best_accumulation(device: torch.device, dtype: torch.dtype) -> Accumulation:
    """Try the calls that torch has only on some devices, and in some versions.

    Any other error, such as a lack of memory, is raised, and so is not remembered as a refusal.
    """
    total = torch.zeros(8, 8, device=device, dtype=torch.float32)
    factor = total.to(dtype)
    for method in (Accumulation.DIRECT, Accumulation.WIDE_PRODUCTS):
        try:
            _accumulate(total, factor, factor, False, method)
        except RuntimeError as error:
            if not (isinstance(error, NotImplementedError) or _REFUSAL.search(str(error))):
                raise
        else:
            return method
    # Float16 has too little range for a chunk's part.
    rounds = device.type == "cpu" and _has_cpu_products(dtype)
    return Accumulation.ROUNDED_PRODUCTS if rounds else Accumulation.WIDE_FACTORS
