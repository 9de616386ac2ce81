"""Checks users' arguments and puts them in the one form that backends take."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from . import _context
from ._backends.interface import Options, Problem, real_dtype

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INDEX_DTYPES = (torch.int64, torch.int32, torch.uint8)
_MAX_CLASSES = 2**31 - 2**24 - 1  # kernels number a row's classes in 32 bits, a block at a time
OPTION_NAMES = (  # the arguments of check_options
    "ignore_index",
    "reduction",
    "label_smoothing",
    "q",
    "ce_weight",
    "logit_scale",
    "softcap",
    "z_loss",
    "normalizer",
)


def check_number(name: str, value: Any) -> Any:
    kind = type(value)
    if kind is float or kind is torch.SymFloat or kind is torch.SymInt:
        return value
    if kind is not bool and (
        isinstance(value, numbers.Real)
        or (isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad)
    ):
        return value * 1.0 if kind is int else float(value)
    raise TypeError(f"{name} must be a number, got {describe(value)}")


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        gradient = " that requires grad" if value.requires_grad else ""
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}{gradient}"
    return f"{value!r:.60} ({type(value).__name__})"


def _positive(name: str, value: Any) -> Any:
    value = check_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return value


def non_negative(name: str, value: Any) -> Any:
    value = check_number(name, value)
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return value


def _check_q(value: Any) -> Any:
    value = check_number("q", value)
    if not 0 < value <= 1:
        raise ValueError(f"q must be in (0, 1], got {value}")
    return value


def read_if_free(name: str, value: Any) -> Any:
    """Turn a 0-d tensor into a number where that costs no sync and hides nothing from a trace."""
    if not isinstance(value, Tensor):
        return value
    if value.dim() != 0 or value.requires_grad or value.is_complex():
        raise ValueError(
            f"{name} must be a number or a real 0-d tensor without gradient, got {describe(value)}"
        )
    free = value.is_cpu and not _context.is_tracing() and _context.has_memory(value)
    return float(value) if free else value


def check_reduction(reduction: Any) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def check_options(
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any,
    q: Any,
    ce_weight: Any,
    logit_scale: Any,
    softcap: Any,
    z_loss: Any,
    normalizer: Any,
) -> Options:
    if type(ignore_index) is not int:
        if isinstance(ignore_index, bool) or not hasattr(ignore_index, "__index__"):
            raise TypeError(f"ignore_index must be an integer, got {describe(ignore_index)}")
        ignore_index = ignore_index.__index__()
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in 64 bits, got {ignore_index}")
    check_reduction(reduction)
    label_smoothing = check_number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")
    q, ce_weight = read_if_free("q", q), read_if_free("ce_weight", ce_weight)
    return Options(
        ignore_index,
        label_smoothing,
        q if isinstance(q, Tensor) else _check_q(q),
        ce_weight if isinstance(ce_weight, Tensor) else non_negative("ce_weight", ce_weight),
        _positive("logit_scale", logit_scale),
        0.0 if softcap is None else _positive("softcap", softcap),
        non_negative("z_loss", z_loss),
        reduction != "none",
        check_divisor(normalizer, reduction),
    )


def check_divisor(normalizer: Any, reduction: str) -> float | Tensor | None:
    if normalizer is None:
        return None if reduction == "mean" else 1.0
    if reduction != "mean":
        raise ValueError(f"normalizer needs reduction='mean', got reduction={reduction!r}")
    if isinstance(normalizer, Tensor) and normalizer.numel() == 1:
        normalizer = normalizer.reshape(())
    normalizer = read_if_free("normalizer", normalizer)
    return normalizer if isinstance(normalizer, Tensor) else non_negative("normalizer", normalizer)


def read_cpu_options(options: Options) -> Options:
    """Check at run time the CPU tensors that a trace could not look into."""
    divisor = options.divisor
    return options._replace(
        q=_check_q(options.q),
        ce_weight=non_negative("ce_weight", options.ce_weight),
        divisor=None if divisor is None else non_negative("normalizer", divisor),
    )


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(value)}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on input's device, {device}, got {value.device}")


def check_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def as_rows(tensor: Tensor) -> Tensor:
    """Reshape to (outer, C[, inner]); it copies only if d1, d2, ... cannot share one stride."""
    dims = tensor.dim()
    return tensor.unsqueeze(0) if dims == 1 else tensor.flatten(2) if dims > 3 else tensor


def check_target_form(
    target: Tensor, shape: tuple[int, ...], positions: tuple[int, ...], ignore_index: int
) -> None:
    kind = target.dtype
    if kind in _INDEX_DTYPES:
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
    if ignore_index >= 0:
        raise ValueError(
            f"ignore_index must be negative with probability targets, got {ignore_index}"
        )


def check_target(
    target: Tensor,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    positions: tuple[int, ...],
    ignore_index: int,
) -> Tensor:
    """Return the target of logits with this dtype and shape, in a form that backends read."""
    check_target_form(target, shape, positions, ignore_index)
    if target.dtype in _INDEX_DTYPES:
        return (target if target.dtype is torch.int64 else target.long()).contiguous()
    return target if target.dtype is dtype else target.to(real_dtype(dtype))


def check_weight(weight: Tensor, classes: int, like: Tensor) -> Tensor:
    check_tensor("weight", weight, like.device)
    check_float("weight", weight)
    if weight.shape != (classes,):
        raise ValueError(
            f"weight must have one value a class, shape ({classes},), got {tuple(weight.shape)}"
        )
    return weight.to(real_dtype(like.dtype)).contiguous()


def check_classes(name: str, classes: int, empty_batch: bool) -> None:
    if classes > _MAX_CLASSES or (classes == 0 and not empty_batch):
        raise ValueError(f"{name} must have 1 to {_MAX_CLASSES} classes, got {classes}")


def beside(value: Any, like: Tensor) -> Any:
    """Give a tensor option the device and real dtype of `like`; pass anything else through."""
    if not isinstance(value, Tensor):
        return value
    return value.to(like.device, real_dtype(like.dtype), non_blocking=like.is_cuda)


def place_options(options: Options, like: Tensor) -> Options:
    q, ce_weight, divisor = options.q, options.ce_weight, options.divisor
    if isinstance(q, Tensor) or isinstance(ce_weight, Tensor) or isinstance(divisor, Tensor):
        return options._replace(
            q=beside(q, like), ce_weight=beside(ce_weight, like), divisor=beside(divisor, like)
        )
    return options


def check_no_group(process_group: object, class_range: object) -> None:
    if process_group is not None or class_range is not None:
        raise ValueError("a DTensor knows its own ranks: leave out process_group and class_range")


def check_logits_shape(shape: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    """Return the number of classes, and the shape without them."""
    if not shape:
        raise ValueError("input must have shape (C), (N, C) or (N, C, d1, ...), got a 0-d tensor")
    return (shape[0], ()) if len(shape) == 1 else (shape[1], shape[:1] + shape[2:])


def check_problem(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: Options,
    class_total: int | None = None,
) -> tuple[Problem, tuple[int, ...]]:
    """Return the problem, and the shape that the caller expects of one value a row."""
    check_tensor("input", input)
    check_tensor("target", target, input.device)
    check_float("input", input)
    shape = tuple(input.shape)
    classes, positions = check_logits_shape(shape)
    check_classes("input", classes if class_total is None else class_total, 0 in positions)
    target = check_target(target, input.dtype, shape, positions, options.ignore_index)
    if weight is not None:
        weight = check_weight(weight, classes, input)
    if len(shape) not in (2, 3):
        input = as_rows(input)
        if target.dtype is not torch.int64:
            target = as_rows(target)
        else:
            target = target.flatten(1) if positions else target.reshape(1)
    return Problem(input, target, weight, place_options(options, input)), positions


def check_out(out: Tensor, input: Tensor, others: dict[str, Tensor | None]) -> None:
    check_tensor("out", out, input.device)
    if out.shape != input.shape or out.dtype != input.dtype:
        raise ValueError(
            f"out must be like input, a {input.dtype} tensor of shape {tuple(input.shape)}, "
            f"got {describe(out)}"
        )
    if _context.is_tracing() or not _context.has_memory(out):
        return
    if _context.overlaps_itself(out):
        raise ValueError(f"out must not overlap itself, got strides {out.stride()}")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out is an inference tensor, which only inference_mode may overwrite")
    if (out.data_ptr(), out.stride()) != (input.data_ptr(), input.stride()):
        others = {"input": input, **others}
    for name, other in others.items():
        if other is not None and _context.has_memory(other) and _spans_meet(out, other):
            raise ValueError(f"out must be input itself or separate memory, but overlaps {name}")


def _spans_meet(first: Tensor, second: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    if first.numel() == 0 or second.numel() == 0:
        return False
    return first.data_ptr() < end(second) and second.data_ptr() < end(first)
