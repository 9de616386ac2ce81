"""Checks of users' tensors. All can be traced, and raise `TypeError` or `ValueError`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from . import compat, storage

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32, torch.uint8)

Tensors = Mapping[str, Tensor]  # those that a user gave, by their arguments' names


def given(**arguments: Tensor | None) -> dict[str, Tensor]:
    """Return those of some optional tensors that are there."""
    return {name: value for name, value in arguments.items() if value is not None}


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        gradient = " that requires grad" if value.requires_grad else ""
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}{gradient}"
    return f"{value!r:.60} ({type(value).__name__})"


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(value)}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")
    if device is not None:
        check_device(name, value, device)
    storage.check_not_freed(name, value)


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on input's device, {device}, got {tensor.device}")


def check_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def check_class_weight(weight: Tensor, classes: int, device: torch.device) -> None:
    check_device("weight", weight, device)
    check_float("weight", weight)
    if weight.shape != (classes,):
        raise ValueError(
            f"weight must have one value a class, shape ({classes},), got {tuple(weight.shape)}"
        )


def check_saved(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """Check a tensor that comes back from autograd, saved-tensor hooks or a compiled graph."""
    check_unchanged(name, tensor, shape, dtype, device)
    storage.require_readable({name: tensor})


def check_unchanged(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape or tensor.dtype is not dtype or tensor.device != device:
        raise RuntimeError(
            f"{name} must still be a {dtype} tensor of shape {tuple(shape)} on {device}, got "
            f"{describe(tensor)} on {tensor.device}"
        )


def check_out(out: Tensor, tensors: Tensors) -> None:
    input = tensors["input"]
    check_tensor("out", out, input.device)
    if out.shape != input.shape or out.dtype != input.dtype:
        raise ValueError(
            f"out must be like input, a {input.dtype} tensor of shape {tuple(input.shape)}, "
            f"got {describe(out)}"
        )
    if compat.is_tracing() or not storage.is_readable("out", out):
        return
    if storage.overlaps_itself(out):
        raise ValueError(f"out must not overlap itself, got strides {out.stride()}")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor, which only inference_mode may overwrite")
    in_place = (out.data_ptr(), out.stride()) == (input.data_ptr(), input.stride())
    for name, other in tensors.items():
        if in_place and name == "input":
            continue
        if storage.is_readable(name, other) and storage.spans_meet(out, other):
            raise ValueError(f"out must be input itself or separate memory, but overlaps {name}")
