"""A linear layer's three matrix products, as directly as torch can do them on each device.

Each writes into memory that it is given, so autocast does not touch it. The logits and their
gradient have the dtype of the layer, or are float32 beside a 16-bit layer.

A product is one call where that is best. Otherwise it goes through the logits by tiles, whose
factors are converted or padded on the way, so that no temporary grows with the logits.
"""

from __future__ import annotations

import enum
import functools
import re
from typing import NamedTuple

import torch
from torch import Tensor

from .._base import compat

_DEVICE_TILE_BYTES = 128 << 20
_CPU_TILE_BYTES = 2 << 20  # a tile is used while it is still in cache
_FEWEST_TILE_ROWS, _FEWEST_TILE_CLASSES = 1024, 512  # smaller products run below the peak rate
_WORTH_TILES = 1 << 17  # multiply-adds; a smaller product takes less time than its copies
_WORTH_ONEDNN = 1 << 28  # and this than oneDNN needs to generate code for a new shape
_WORTH_SPLITTING = 256  # rows; with fewer, reading the weight is much of a product's time
_UNPADDED_ROWS = 16  # up to here it is nearly all
_CPU_PADS_FROM_CLASSES = 1 << 14
_CUDA_ALIGNS_FROM_CLASSES = 1 << 12  # a narrower product takes less time than one more launch
_REFUSAL = re.compile("dtype|support", re.IGNORECASE)  # in torch's and cuBLAS's messages


def pitch_of(classes: int, dtype: torch.dtype, device: torch.device) -> int:
    """Return the distance between the rows of a buffer of logits, in elements."""
    if device.type == "cpu" and classes >= _CPU_PADS_FROM_CLASSES:
        # Rows start aligned, and not all in the same cache sets.
        return _round_up(classes - 64, 128) + 64
    is_aligned = classes * dtype.itemsize % 16 == 0  # as cuBLAS's fast kernels need
    if device.type == "cuda" and classes >= _CUDA_ALIGNS_FROM_CLASSES and not is_aligned:
        return _round_up(classes, 64)
    return classes


def row_multiple(device: torch.device) -> int:
    """Return the number of rows whose multiples a product takes with the least padding."""
    return 256 if device.type == "cuda" else 32


def write_logits(out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Write ``hidden @ weight.T + bias``. A float32 `out` gets it without rounding to 16 bits."""
    tiles = _plan(out, weight, out.dtype, rounds_parts=out.dtype is weight.dtype)
    if tiles is None:
        _affine(out, hidden, weight.t(), bias)
        return
    if parts := _split_before_padding(out, weight, tiles):
        for rows in parts:
            write_logits(out[rows], hidden[rows], weight, bias)
        return
    staged_rows, stage_weight = _staged_rows(hidden, tiles), _Stage(tiles)
    if bias is not None:
        bias = _Stage(tiles)(bias[:, None], tiles.classes[-1].stop)[:, 0]
    for classes in tiles.classes:
        right = stage_weight(weight[classes], _length(classes)).t()
        addend = None if bias is None else bias[classes]
        for rows, left in staged_rows:
            _write_tile(out[rows, classes], left, right, addend, tiles.call)


def write_hidden_gradient(out: Tensor, grad: Tensor, weight: Tensor) -> None:
    """Write ``grad @ weight``."""
    tiles = _plan(grad, weight, weight.dtype)
    if tiles is None:
        if out.dtype is weight.dtype:
            torch.mm(grad, weight, out=out)
        else:
            out.copy_(_product(grad, weight))
        return
    if parts := _split_before_padding(grad, weight, tiles):
        for rows in parts:
            write_hidden_gradient(out[rows], grad[rows], weight)
        return
    total = _total_for(out, len(tiles.classes))
    stage_grad, stage_weight = _Stage(tiles), _Stage(tiles)
    for classes in tiles.classes:
        right = stage_weight(weight[classes], _length(classes))
        for rows in tiles.rows:
            tile, scale = _within_range(grad[rows, classes], tiles.dtype, dim=1)
            left = stage_grad(tile, _length(rows), _length(classes))
            _add_tile(total[rows], left, right, scale, tiles.call, first=classes.start == 0)
    if total is not out:
        out.copy_(total)


def add_weight_gradient(total: Tensor, grad: Tensor, hidden: Tensor, first: bool) -> None:
    """Add ``grad.T @ hidden`` to the total, which the first call does not read.

    The total is float32 or wider, unless the first call is the only one.
    """
    if not len(hidden):
        if first:
            total.zero_()
        return
    tiles = _plan(grad, hidden, total.dtype)
    if tiles is None:
        total.addmm_(grad.t(), hidden, beta=0 if first else 1)
        return
    if total.itemsize > 2 and (parts := _split_before_padding(grad, hidden, tiles)):
        for rows in parts:
            add_weight_gradient(total, grad[rows], hidden[rows], first and rows.start == 0)
        return
    staged_rows, stage_grad = _staged_rows(hidden, tiles), _Stage(tiles)
    for classes in tiles.classes:
        out = total[classes]
        block_total = _total_for(out, len(tiles.rows))
        for rows, right in staged_rows:
            tile, scale = _within_range(grad[rows, classes], tiles.dtype, dim=0)
            if tiles.call is Call.ONEDNN:  # the others read a transposed tile as it lies
                left = stage_grad(tile.t(), _length(classes), _length(rows))
            else:
                left = stage_grad(tile, _length(rows), _length(classes)).t()
            _add_tile(block_total, left, right, scale, tiles.call, first and rows.start == 0)
        if block_total is not out:
            out.copy_(block_total)


def add_bias_gradient(total: Tensor, grad: Tensor, first: bool) -> None:
    """Add the sum of the rows to the total, which is float32 or wider."""
    if total.dtype is not grad.dtype and grad.is_cpu:  # which would convert all of it first
        tiles = _small_tiles(grad, 1, total.dtype, Call.PLAIN)
        stage = _Stage(tiles)
        for classes in tiles.classes:
            for rows in tiles.rows:
                tile = stage(grad[rows, classes], _length(rows))
                add_bias_gradient(total[classes], tile, first and rows.start == 0)
    elif first:
        torch.sum(grad, 0, dtype=total.dtype, out=total)
    else:
        total.add_(grad.sum(0, dtype=total.dtype))


# The choice of tiles.


class Call(enum.Enum):
    """What multiplies a tile."""

    PLAIN = enum.auto()  # torch.mm, whose result has the dtype of the factors
    ONEDNN = enum.auto()  # the same for dense float32 factors, where MKL is slow
    WIDE_MM = enum.auto()  # torch.mm with a float32 result of 16-bit factors
    WIDE_ADDMM = enum.auto()  # that, and torch.addmm with a float32 total


class _Tiles(NamedTuple):
    rows: list[slice]
    classes: list[slice]
    dtype: torch.dtype  # of the factors, as they are multiplied
    call: Call
    is_padded: bool = False  # if so, the last slices may reach past the logits, into zeros


def _plan(
    logits: Tensor, factor: Tensor, result: torch.dtype, rounds_parts: bool = True
) -> _Tiles | None:
    """Return the tiles of a product, or None if one plain call is best.

    Args:
        logits: The logits or their gradient.
        factor: The weight or the hidden states.
        result: The dtype that the product must have.
        rounds_parts: Whether a tile's product may be rounded to bfloat16.
    """
    dtype, features = factor.dtype, factor.shape[1]
    is_one_dtype = logits.dtype is dtype and result is dtype
    if logits.is_cpu:
        if logits.numel() * features >= _WORTH_TILES and dtype is not torch.float64:
            # torch gives these to oneDNN too. Other 16-bit products it would emulate.
            if dtype is torch.bfloat16 and rounds_parts and compat.has_bfloat16_products():
                if is_one_dtype and len(logits) % _row_step(len(logits)) == 0:
                    return None
                return _small_tiles(logits, features, dtype, Call.PLAIN, is_padded=True)
            if _suits_onednn(logits, features):
                return _small_tiles(logits, features, torch.float32, Call.ONEDNN, is_padded=True)
            is_one_dtype = is_one_dtype and dtype is torch.float32
        return None if is_one_dtype else _small_tiles(logits, features, torch.float32, Call.PLAIN)

    rows, classes = logits.shape
    if is_one_dtype and _aligned_classes(logits) == classes:
        return None
    call = widest_call(logits.device, dtype) if dtype.itemsize == 2 else Call.PLAIN
    if is_one_dtype or (logits.dtype is dtype and call is Call.WIDE_ADDMM):  # no temporary is large
        return _Tiles([slice(0, rows)], _class_slices(logits, classes), dtype, call)
    return _small_tiles(logits, features, torch.float32 if call is Call.PLAIN else dtype, call)


def _suits_onednn(logits: Tensor, features: int) -> bool:
    """With a smaller size memory bounds a product, and with more features a tile is not small."""
    rows, classes = logits.shape
    fits = rows >= 32 and classes >= 64 and 64 <= features <= 8192
    return fits and logits.numel() * features >= _WORTH_ONEDNN and compat.prefers_onednn()


def _small_tiles(
    logits: Tensor, features: int, dtype: torch.dtype, call: Call, is_padded: bool = False
) -> _Tiles:
    """Split the logits so that a float32 tile, and the factors that go with it, are small.

    Padded tiles all have one width, and one of few heights.
    """
    rows, classes = logits.shape
    elements = (_CPU_TILE_BYTES if logits.is_cpu else _DEVICE_TILE_BYTES) // 4
    height = elements // max(min(classes, _FEWEST_TILE_CLASSES), features, 1)
    height = _power_of_two_below(max(height, _FEWEST_TILE_ROWS) + 1)
    if is_padded:
        rows = _round_up(rows, _row_step(min(rows, height)))

    width = max(elements // max(min(rows, height), features, 1), _FEWEST_TILE_CLASSES)
    if classes < 2 * width:
        width = classes
    else:  # a little more, so that the last tile is nearly full
        width = _round_up(classes // (classes // width), 64)
        width = min(range(width, width + 256, 64), key=lambda each: -classes % each)
    if is_padded:
        class_slices = _slices(_round_up(classes, width), width)
    else:
        class_slices = _class_slices(logits, width)
    return _Tiles(_slices(rows, height), class_slices, dtype, call, is_padded)


def _row_step(rows: int) -> int:
    """Return the step between the numbers of rows that oneDNN is given, near this number.

    It keeps half a MiB for each shape that it has seen, and a head's rows may vary in every call.
    So it sees at most 16 numbers between two powers of two.
    """
    return 1 if rows <= _UNPADDED_ROWS else max(_power_of_two_below(rows) // 16, 16)


def _split_before_padding(logits: Tensor, factor: Tensor, tiles: _Tiles) -> list[slice] | None:
    """Return the rows that need no padding and the few left, if padding alone would copy them all.

    That costs another pass over the weight or its gradient, so it pays if the logits are larger.
    """
    if not (tiles.is_padded and tiles.call is Call.PLAIN and logits.dtype is factor.dtype):
        return None
    rows = len(logits)
    most = rows - _UNPADDED_ROWS - 1  # so that the rest is padded, and has few shapes too
    most -= most % _row_step(most)
    pays = rows % _row_step(rows) != 0 and most >= max(factor.shape[1], _WORTH_SPLITTING)
    return [slice(0, most), slice(most, rows)] if pays else None


def _aligned_classes(logits: Tensor) -> int:
    """cuBLAS's fast kernels need aligned sizes too, so the other classes get their own call."""
    classes = logits.shape[1]
    return classes // 8 * 8 if logits.is_cuda and classes >= _CUDA_ALIGNS_FROM_CLASSES else classes


def _class_slices(logits: Tensor, width: int) -> list[slice]:
    aligned, classes = _aligned_classes(logits), logits.shape[1]
    return _slices(aligned, width) + ([slice(aligned, classes)] if aligned < classes else [])


def _slices(total: int, size: int) -> list[slice]:
    """There is one even if the total is 0, so that an empty sum is written."""
    return [slice(start, min(start + size, total)) for start in range(0, total or 1, size or 1)]


def _length(part: slice) -> int:
    return int(part.stop - part.start)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _power_of_two_below(number: int) -> int:
    return 1 << (number - 1).bit_length() - 1


@functools.cache
def widest_call(device: torch.device, dtype: torch.dtype) -> Call:
    """Try the calls for 16-bit factors that torch has only on some devices, and in some versions.

    Any other error, such as a lack of memory, is raised, and so is not remembered as a refusal.
    """
    total = torch.zeros(8, 8, device=device, dtype=torch.float32)
    factor = total.to(dtype)
    for call in (Call.WIDE_ADDMM, Call.WIDE_MM):
        try:
            _add_tile(total, factor, factor, None, call, first=False)
        except RuntimeError as error:
            if not (isinstance(error, NotImplementedError) or _REFUSAL.search(str(error))):
                raise
        else:
            return call
    return Call.PLAIN


# One tile.


class _Stage:
    """Gives blocks the dtype and the padding of the tiles, always in the same memory.

    With two large temporaries a turn, glibc would give their pages back and fault them in again.
    """

    def __init__(self, tiles: _Tiles) -> None:
        self._tiles = tiles
        self._memory: Tensor | None = None

    def __call__(self, block: Tensor, height: int, width: int | None = None) -> Tensor:
        rows, columns = block.shape
        width = columns if width is None else width
        is_whole = (rows, columns) == (height, width)
        is_laid_out = self._tiles.call is not Call.ONEDNN or block.is_contiguous()
        if is_whole and is_laid_out and block.dtype is self._tiles.dtype:
            return block
        if self._memory is None or len(self._memory) < height * width:
            self._memory = block.new_empty((height * width,), dtype=self._tiles.dtype)
        staged = self._memory[: height * width].view(height, width)
        if is_whole:
            return staged.copy_(block)
        staged[:rows, :columns] = block
        staged[:rows, columns:] = 0
        staged[rows:] = 0
        return staged


def _staged_rows(hidden: Tensor, tiles: _Tiles) -> list[tuple[slice, Tensor]]:
    """Stage the hidden states once, for all the blocks of classes."""
    return [(rows, _Stage(tiles)(hidden[rows], _length(rows))) for rows in tiles.rows]


def _within_range(grad: Tensor, dtype: torch.dtype, dim: int) -> tuple[Tensor, Tensor | None]:
    """Scale a float32 gradient that would underflow in float16, evenly along the summed `dim`.

    The second result is the column by which to multiply the product, if the gradient was scaled.
    """
    if dtype is not torch.float16 or grad.dtype is dtype:
        return grad, None
    largest = torch.linalg.vector_norm(grad, torch.inf, dim, keepdim=True)
    scale = largest.mul_(2.0**-15).clamp_(min=torch.finfo(grad.dtype).tiny)
    return grad / scale, scale.view(-1, 1)


def _total_for(out: Tensor, terms: int) -> Tensor:
    """Return where to add up so many terms without rounding each sum to 16 bits."""
    return out if terms == 1 or out.itemsize > 2 else torch.empty_like(out, dtype=torch.float32)


def _affine(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return torch.mm(left, right, out=out)
    return torch.addmm(bias, left, right, out=out)


def _product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, call: Call = Call.PLAIN
) -> Tensor:
    shape = left.shape[0], right.shape[1]
    if call is Call.PLAIN:
        return _affine(left.new_empty(shape), left, right, bias)
    if call is Call.ONEDNN:
        product = compat.onednn_product(left, right)
    else:
        product = left.new_empty(shape, dtype=torch.float32)
        torch.mm(left, right, out_dtype=product.dtype, out=product)
    return product if bias is None else product.add_(bias)


def _write_tile(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, call: Call) -> None:
    rows, columns = out.shape
    is_whole = (rows, columns) == (left.shape[0], right.shape[1])
    if is_whole and out.dtype is left.dtype and call is not Call.ONEDNN:
        _affine(out, left, right, bias)
    elif call in (Call.WIDE_MM, Call.WIDE_ADDMM):
        torch.mm(left, right, out_dtype=out.dtype, out=out)
        if bias is not None:
            out.add_(bias)
    else:
        out.copy_(_product(left, right, bias, call)[:rows, :columns])


def _add_tile(
    total: Tensor, left: Tensor, right: Tensor, scale: Tensor | None, call: Call, first: bool
) -> None:
    is_direct, beta = scale is None and len(total) == len(left), 0 if first else 1
    if is_direct and total.dtype is left.dtype and call is not Call.ONEDNN:
        total.addmm_(left, right, beta=beta)
    elif is_direct and total.dtype is torch.float32 and call is Call.WIDE_ADDMM:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        product = _product(left, right, None, call)[: len(total)]
        (total.copy_ if first else total.add_)(product if scale is None else product.mul_(scale))
