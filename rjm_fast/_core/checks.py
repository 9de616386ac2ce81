"""Checks users' arguments and puts them in the one form that backends take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.interface import Options, Problem, real_dtype
from . import compat, memory
from .options import check_magnitudes, describe

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32, torch.uint8)
_MAX_CLASSES = 2**31 - 2**24 - 1  # kernels number a row's classes in 32 bits, a block at a time


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(value)}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")
    if device is not None:
        check_device(name, value, device)
    memory.check_storage(name, value)


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on input's device, {device}, got {tensor.device}")


def check_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def as_rows(tensor: Tensor) -> Tensor:
    """Reshape to (outer, C[, inner]); it copies only if d1, d2, ... cannot share one stride."""
    dims = tensor.dim()
    return tensor.unsqueeze(0) if dims == 1 else tensor.flatten(2) if dims > 3 else tensor


def check_target_shape(
    target: Tensor, shape: Sequence[int], positions: Sequence[int], ignore_index: Any
) -> None:
    kind = target.dtype
    if kind in INDEX_DTYPES:
        # Like torch, take (1) as the target of a single row.
        if target.shape != positions and (positions or target.shape != (1,)):
            raise ValueError(
                f"target must have shape {tuple(positions)} for class indices (or be floating "
                f"point, of shape {tuple(shape)}, for probabilities), got {describe(target)}"
            )
        return
    if kind not in FLOAT_DTYPES:
        raise TypeError(
            "target must hold class indices (int64, int32 or uint8) or probabilities (floating "
            f"point), got {kind}"
        )
    if target.shape != shape:
        raise ValueError(
            f"target must have shape {tuple(shape)} for probabilities (or be an integer tensor, of "
            f"shape {tuple(positions)}, for class indices), got {describe(target)}"
        )
    if not isinstance(ignore_index, Tensor) and ignore_index >= 0:
        raise ValueError(
            f"ignore_index must be negative with probability targets, got {ignore_index}"
        )


def as_target(target: Tensor, dtype: torch.dtype) -> Tensor:
    if target.dtype in INDEX_DTYPES:
        return target.long().contiguous()
    return target if target.dtype is dtype else target.to(real_dtype(dtype))


def as_reals(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    real = real_dtype(dtype)
    return (tensor if tensor.dtype is real else tensor.to(real)).contiguous()


def _check_reals(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    check_device(name, tensor, like.device)
    check_float(name, tensor)
    return as_reals(tensor, like.dtype)


def check_weight(weight: Tensor, classes: int, like: Tensor) -> Tensor:
    weight = _check_reals("weight", weight, like)
    if weight.shape != (classes,):
        raise ValueError(
            f"weight must have one value a class, shape ({classes},), got {tuple(weight.shape)}"
        )
    return weight


def check_sample_weight(weights: Tensor, positions: Sequence[int], like: Tensor) -> Tensor:
    weights = _check_reals("sample_weight", weights, like)
    if weights.shape != positions and (positions or weights.shape != (1,)):
        raise ValueError(
            f"sample_weight must have one value a position, shape {tuple(positions)}, got "
            f"{tuple(weights.shape)}"
        )
    return weights


def check_classes(name: str, classes: int, empty_batch: bool) -> None:
    if classes > _MAX_CLASSES or (classes == 0 and not empty_batch):
        raise ValueError(f"{name} must have 1 to {_MAX_CLASSES} classes, got {classes}")


def check_no_group(process_group: object, class_range: object) -> None:
    if process_group is not None or class_range is not None:
        raise ValueError("a DTensor knows its own ranks: leave out process_group and class_range")


def check_logits_shape(shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """Return the number of classes, and the shape without them."""
    if not shape:
        raise ValueError("input must have shape (C), (N, C) or (N, C, d1, ...), got a 0-d tensor")
    return (shape[0], ()) if len(shape) == 1 else (shape[1], (shape[0], *shape[2:]))


def name_tensors(input: Any, target: Any, weight: Any, sample_weight: Any) -> dict[str, Any]:
    tensors = {"input": input, "target": target}
    if weight is not None:
        tensors["weight"] = weight
    if sample_weight is not None:
        tensors["sample_weight"] = sample_weight
    return tensors


def check_problem(
    tensors: Mapping[str, Tensor], options: Options
) -> tuple[Problem, tuple[int, ...]]:
    """Check dense tensors, and return what `as_problem` does."""
    input, target = tensors["input"], tensors["target"]
    check_device("target", target, input.device)
    check_float("input", input)
    classes, positions = check_logits_shape(input.shape)
    check_classes("input", options.class_total or classes, 0 in positions)
    check_magnitudes(options, input.dtype)
    check_target_shape(target, input.shape, positions, options.ignore_index)
    converted = dict(tensors)
    if "weight" in tensors:
        converted["weight"] = check_weight(tensors["weight"], classes, input)
    if "sample_weight" in tensors:
        converted["sample_weight"] = check_sample_weight(tensors["sample_weight"], positions, input)
    return as_problem(converted, options)


def as_problem(tensors: Mapping[str, Tensor], options: Options) -> tuple[Problem, tuple[int, ...]]:
    """Return the problem of checked tensors, and the caller's shape of one value a row."""
    input, target = tensors["input"], tensors["target"]
    shape, weight, sample_weight = input.shape, None, None
    dims = len(shape)
    positions = (shape[0],) if dims == 2 else check_logits_shape(shape)[1]
    target = target.contiguous() if target.dtype is torch.int64 else as_target(target, input.dtype)
    if "weight" in tensors:
        weight = as_reals(tensors["weight"], input.dtype)
    if "sample_weight" in tensors:
        sample_weight = as_reals(tensors["sample_weight"], input.dtype)
    if not 2 <= dims <= 3:
        input, first = as_rows(input), 1 if positions else 0
        target = target.flatten(first) if target.dtype is torch.int64 else as_rows(target)
        sample_weight = None if sample_weight is None else sample_weight.flatten(first)
    return Problem(input, target, weight, options, sample_weight), positions


def check_saved(
    name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """Check a tensor that comes back from autograd, saved-tensor hooks or a compiled graph."""
    if tensor.shape != shape or tensor.dtype is not dtype or tensor.device != device:
        raise RuntimeError(
            f"{name} must still be a {dtype} tensor of shape {tuple(shape)} on {device}, got "
            f"{describe(tensor)} on {tensor.device}"
        )


def check_out(out: Tensor, tensors: Mapping[str, Tensor]) -> None:
    input = tensors["input"]
    check_tensor("out", out, input.device)
    if out.shape != input.shape or out.dtype != input.dtype:
        raise ValueError(
            f"out must be like input, a {input.dtype} tensor of shape {tuple(input.shape)}, "
            f"got {describe(out)}"
        )
    if compat.is_tracing() or not memory.is_readable("out", out):
        return
    if memory.overlaps_itself(out):
        raise ValueError(f"out must not overlap itself, got strides {out.stride()}")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor, which only inference_mode may overwrite")
    in_place = (out.data_ptr(), out.stride()) == (input.data_ptr(), input.stride())
    for name, other in tensors.items():
        if in_place and name == "input":
            continue
        if memory.is_readable(name, other) and memory.spans_meet(out, other):
            raise ValueError(f"out must be input itself or separate memory, but overlaps {name}")
