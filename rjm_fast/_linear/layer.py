"""A linear layer together with its input, whose logits are made a few rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.interface import Backend
from .._base import checks
from .._base.checks import Tensors
from .._base.layout import in_dtype
from . import products

Names = tuple[str, str, str]  # of a layer's input, weight and bias among a call's tensors
STUDENT: Names = ("input", "linear_weight", "linear_bias")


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
    dtype: torch.dtype  # of the factors of its products, which autocast may have chosen
    logits_dtype: torch.dtype  # that, or a wider one

    @staticmethod
    def of(
        tensors: Tensors, names: Names, autocast_dtype: torch.dtype | None, in_float32: bool
    ) -> Layer:
        """Check a layer, and return it in the dtype in which ``F.linear`` would run."""
        check_shapes(tensors, names)
        _check_dtypes(tensors, names, autocast_dtype)
        input_name, weight_name, bias_name = names
        input = tensors[input_name]
        if input.dim() != 2:
            input = input.flatten(0, -2) if input.dim() > 2 else input.unsqueeze(0)
        dtype = input.dtype if input.dtype is torch.float64 else autocast_dtype or input.dtype
        logits_dtype = torch.float32 if in_float32 and dtype.itemsize == 2 else dtype
        return Layer(input, tensors[weight_name], tensors.get(bias_name), dtype, logits_dtype)

    def cast(self, backend: Backend) -> Layer:
        """Return the layer with its parameters in the dtype of the products."""
        weight = self.weight
        if weight.dtype is not self.dtype:
            weight = backend.empty_like(weight, self.dtype).copy_(weight)
        return self._replace(weight=weight, bias=in_dtype(self.bias, self.dtype))

    def pitch(self, classes: int) -> int:
        return products.pitch_of(classes, self.logits_dtype, self.weight.device)

    def new_buffer(self, rows: int, backend: Backend | None) -> Tensor:
        """Allocate for the logits of so many rows."""
        shape = rows, self.pitch(self.weight.shape[0])
        return new_tensor(shape, self.logits_dtype, self.weight, backend)

    def write_logits(self, hidden: Tensor, buffer: Tensor, start: int = 0) -> Tensor:
        """Write the logits of some hidden states into a buffer, from one of its rows on."""
        rows, classes = hidden.shape[0], self.weight.shape[0]
        if buffer.shape != (rows, classes):
            buffer = buffer[start : start + rows, :classes]
        products.write_logits(buffer, hidden, self.weight, self.bias)
        return buffer

    def all_logits(self) -> Tensor:
        """Return them whole, by operations that autograd differentiates."""
        if self.logits_dtype is self.dtype:
            return F.linear(self.hidden, self.weight, self.bias)
        hidden, weight, bias = (
            in_dtype(in_dtype(factor, self.dtype), self.logits_dtype)
            for factor in (self.hidden, self.weight, self.bias)
        )
        assert hidden is not None and weight is not None
        device_type = "cpu" if hidden.is_meta else hidden.device.type
        with torch.autocast(device_type, enabled=False):
            return F.linear(hidden, weight, bias)


def check_shapes(tensors: Tensors, names: Names) -> None:
    input_name, weight_name, bias_name = names
    input, weight, bias = tensors[input_name], tensors[weight_name], tensors.get(bias_name)
    given, shape, device = input.shape, weight.shape, tensors["input"].device
    checks.check_device(input_name, input, device)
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


def _check_dtypes(tensors: Tensors, names: Names, autocast_dtype: torch.dtype | None) -> None:
    dtypes = {}
    for name in names:
        if name in tensors:
            checks.check_float(name, tensors[name])
            dtypes[name] = tensors[name].dtype
    distinct = set(dtypes.values())
    if len(distinct) > 1 and (autocast_dtype is None or torch.float64 in distinct):
        raise TypeError(
            f"{' and '.join(dtypes)} must have one dtype outside autocast, got "
            + " and ".join([str(dtype) for dtype in dtypes.values()])
        )
