"""A linear layer together with its input, whose logits are made a few rows at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._backends.interface import Backend
from .._core import checks
from . import products

Part = slice | Tensor | None  # some of the rows: adjacent ones, those of an index, or all
MaybeTensor = TypeVar("MaybeTensor", bound=Tensor | None)

STUDENT = ("input", "linear_weight", "linear_bias")
TEACHER = ("teacher_input", "teacher_weight", "teacher_bias")


def take(values: MaybeTensor, part: Part) -> MaybeTensor:
    if part is None or values is None:
        return values
    if isinstance(part, slice):
        return values[part]  # type: ignore[return-value]
    return values.index_select(0, part)  # type: ignore[return-value]


def new_tensor(
    shape: Sequence[int], dtype: torch.dtype, beside: Tensor, backend: Backend | None
) -> Tensor:
    """Allocate on the device of a tensor. There is no backend while a call is traced."""
    if backend is None:
        return beside.new_empty(shape, dtype=dtype)
    return backend.empty(shape, dtype, beside.device)


class Layer(NamedTuple):
    hidden: Tensor  # (N, H)
    weight: Tensor  # (C, H)
    bias: Tensor | None
    dtype: torch.dtype  # of the products, which autocast may have chosen

    def cast(self, backend: Backend) -> Layer:
        """Return the layer with its parameters in the dtype of the products."""
        hidden, weight, bias, dtype = self
        if weight.dtype is dtype and (bias is None or bias.dtype is dtype):
            return self
        if weight.dtype is not dtype:
            weight = backend.empty_like(weight, dtype).copy_(weight)
        return Layer(hidden, weight, None if bias is None else bias.to(dtype), dtype)

    def rows(self, part: Part) -> Tensor:
        hidden = self.hidden if part is None else take(self.hidden, part)
        return hidden if hidden.dtype is self.dtype else hidden.to(self.dtype)

    def new_buffer(self, rows: int, backend: Backend | None) -> Tensor:
        pitch = products.pitch_of(self.weight.shape[0], self.dtype, self.weight.device)
        return new_tensor((rows, pitch), self.dtype, self.weight, backend)

    def logits_of(self, hidden: Tensor, buffer: Tensor, start: int = 0) -> Tensor:
        """Write the logits of some `rows` into a buffer, from one of its rows on."""
        rows, classes = hidden.shape[0], self.weight.shape[0]
        if buffer.shape != (rows, classes):
            buffer = buffer[start : start + rows, :classes]
        products.write_logits(buffer, hidden, self.weight, self.bias)
        return buffer


def check_layer_shapes(tensors: Mapping[str, Tensor], names: tuple[str, str, str]) -> None:
    input_name, weight_name, bias_name = names
    input, weight, bias = tensors[input_name], tensors[weight_name], tensors.get(bias_name)
    given, shape, device = input.shape, weight.shape, input.device
    checks.check_device(weight_name, weight, device)
    if not given or len(shape) != 2 or shape[1] != given[-1]:
        raise ValueError(
            f"{input_name} must have shape (..., H) and {weight_name} (C, H), got {tuple(given)} "
            f"and {tuple(shape)}"
        )
    if bias is not None:
        checks.check_device(bias_name, bias, device)
        if bias.shape != (shape[0],):
            raise ValueError(f"{bias_name} must have shape ({shape[0]},), got {tuple(bias.shape)}")


def check_layer(
    tensors: Mapping[str, Tensor], names: tuple[str, str, str], autocast_dtype: torch.dtype | None
) -> None:
    check_layer_shapes(tensors, names)
    given = [name for name in names if name in tensors]
    for name in given:
        checks.check_float(name, tensors[name])
    dtypes = [tensors[name].dtype for name in given]
    is_cast = autocast_dtype is not None and torch.float64 not in dtypes
    if not is_cast and any(dtype is not dtypes[0] for dtype in dtypes):
        raise TypeError(
            f"{' and '.join(given)} must have one dtype outside autocast, got "
            + " and ".join([str(dtype) for dtype in dtypes])
        )


def as_layer(
    tensors: Mapping[str, Tensor], names: tuple[str, str, str], autocast_dtype: torch.dtype | None
) -> Layer:
    """Return the layer of checked tensors, in the dtype in which ``F.linear`` would run."""
    input, weight, bias = tensors[names[0]], tensors[names[1]], tensors.get(names[2])
    dims, dtype = input.dim(), input.dtype
    if dims != 2:
        input = input.flatten(0, -2) if dims > 2 else input.unsqueeze(0)
    return Layer(input, weight, bias, dtype if dtype is torch.float64 else autocast_dtype or dtype)
