"""The public function of the linear head."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _autograd, _backends, _checks, _context
from .._backends.interface import Problem
from .._parallel import sharded
from .._stats import present
from . import autograd
from .chunks import Engine, Head


def linear_rjm_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool = False,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    q: float | Tensor = 0.5,
    ce_weight: float | Tensor = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: float | Tensor | None = None,
    return_stats: bool = False,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> Any:
    """Compute the RJM loss of ``F.linear(input, linear_weight, linear_bias)`` without its logits.

    Rows go through one buffer in chunks. The result is exact, and has no second derivative. The
    other arguments are those of :func:`rjm_loss`.

    Args:
        input: Hidden states, ``(..., H)``.
        linear_weight: ``(C, H)``; with ``process_group``, this rank's rows of it.
        target: Class indices ``(...)``, or probabilities ``(..., C)``.
        linear_bias: ``(C)``.
        max_scratch_bytes: The size of a chunk, which is at least one row. The default is 100 MiB
            on a CPU and 1 GiB elsewhere. It does not count the float32 accumulator of the weight's
            gradient, nor the 16-bit copy of the weight that autocast needs.
        skip_ignored: On a GPU, leave ignored rows out of the products, for one host sync. On a CPU
            they always are.
        ignore_index: ``None`` means -100.

    Returns:
        The loss, or ``(loss, stats)``. It is float32, or float64 for float64 inputs.

    Example:
        >>> hidden = torch.randn(2, 16, 64, requires_grad=True)
        >>> matrix = torch.zeros(10_000, 64, requires_grad=True)
        >>> loss = linear_rjm_loss(hidden, matrix, torch.randint(10_000, (2, 16)))
        >>> round(loss.item(), 4)
        0.99
    """
    options: dict[str, Any] = {
        "max_scratch_bytes": max_scratch_bytes,
        "skip_ignored": skip_ignored,
        "weight": weight,
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "q": q,
        "ce_weight": ce_weight,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "z_loss": z_loss,
        "normalizer": normalizer,
        "return_stats": bool(return_stats),
        "backend": backend,
    }
    _check_shapes(input, linear_weight, linear_bias)
    tensors = (_context.arrived(input), linear_weight, linear_bias, target)
    spread = _context.is_dtensor(input) or _context.is_dtensor(linear_weight)
    if spread or process_group is not None or class_range is not None:
        return _context.untraced(_across_ranks, tensors, process_group, class_range, options)
    return _local_loss(*tensors, None, **options)


def _across_ranks(
    tensors: tuple[Any, ...], group: Any, class_range: Any, options: dict[str, Any]
) -> Any:
    input, matrix, bias, target = tensors
    if _context.is_dtensor(input) or _context.is_dtensor(matrix):
        from .._parallel import dtensor

        _checks.check_no_group(group, class_range)
        return dtensor.loss_of_head(_local_loss, input, matrix, bias, target, options)
    part = sharded.locate(group, class_range, matrix.shape[0], input.device)
    return _local_loss(input, matrix, bias, target, part, **options)


def check_scratch(max_scratch_bytes: Any) -> int | None:
    if max_scratch_bytes is None:
        return None
    if not 1 <= _checks.check_number("max_scratch_bytes", max_scratch_bytes) < 2**63:
        raise ValueError(f"max_scratch_bytes must be a positive size, got {max_scratch_bytes}")
    return int(max_scratch_bytes)


def _check_shapes(input: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    _checks.check_tensor("input", input)
    _checks.check_float("input", input)
    for name, tensor in (("linear_weight", matrix), ("linear_bias", bias)):
        if tensor is not None or name == "linear_weight":
            _checks.check_tensor(name, tensor, input.device)
            _checks.check_float(name, tensor)  # type: ignore[arg-type]
    if input.dim() == 0 or matrix.dim() != 2 or matrix.shape[1] != input.shape[-1]:
        raise ValueError(
            "input must have shape (..., H) and linear_weight (C, H), got "
            f"{tuple(input.shape)} and {tuple(matrix.shape)}"
        )
    if bias is not None and bias.shape != matrix.shape[:1]:
        raise ValueError(f"linear_bias must have shape ({len(matrix)},), got {tuple(bias.shape)}")


def _product_dtype(input: Tensor, matrix: Tensor, bias: Tensor | None) -> torch.dtype:
    """Return the dtype in which ``F.linear`` would run."""
    dtypes = [tensor.dtype for tensor in (input, matrix, bias) if tensor is not None]
    device = input.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device)
    if any(dtype is not input.dtype for dtype in dtypes):
        raise TypeError(
            "input, linear_weight and linear_bias must have one dtype outside autocast, got "
            + ", ".join([str(dtype) for dtype in dtypes])
        )
    return input.dtype


def _local_loss(
    input: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    part: sharded.Slice | None,
    *,
    max_scratch_bytes: int | None,
    skip_ignored: bool,
    weight: Tensor | None,
    return_stats: bool,
    backend: str,
    **numbers: Any,
) -> Any:
    _backends.check_name(backend)
    options = _checks.check_options(**numbers)
    _checks.check_tensor("target", target, input.device)
    positions, classes = tuple(input.shape[:-1]), matrix.shape[0]
    _checks.check_classes("linear_weight", classes if part is None else part.total, 0 in positions)
    dtype = _product_dtype(input, matrix, bias)
    target = _checks.check_target(
        target, dtype, (*positions, classes), positions, options.ignore_index
    )
    hidden = input.flatten(0, -2) if positions else input.unsqueeze(0)
    target = target.reshape((-1,) if target.dtype is torch.int64 else (hidden.shape[0], classes))
    head = Head(
        hidden,
        matrix,
        bias,
        target,
        None if weight is None else _checks.check_weight(weight, classes, input),
        _checks.place_options(options, input),
        dtype,
        check_scratch(max_scratch_bytes),
        input.is_cpu or (bool(skip_ignored) and not input.is_meta),
    )
    return present(
        _outputs(head, part, backend, return_stats), positions, options.reduce, return_stats
    )


def _outputs(
    head: Head, part: sharded.Slice | None, backend: str, with_stats: bool
) -> _autograd.Outputs:
    problem = Problem(head.hidden, head.target, head.weight, head.options)
    tracing = part is None and _context.is_tracing()  # slices always need real memory
    if _autograd.needs_formula(problem, backend, tracing, head.matrix, head.bias):
        if part is not None:
            raise _autograd.no_formula_across_ranks()
        logits = F.linear(head.hidden, head.matrix, head.bias)
        return _autograd.by_formula(problem._replace(logits=logits), with_stats)
    if tracing:
        return autograd.traced_loss(head, backend, with_stats)
    kernel = _backends.pick(backend, head.hidden.device)
    if part is None:
        return autograd.eager_loss(head, Engine(kernel), with_stats)
    options, joined, widest = sharded.join(head.whole_problem(), part, kernel)
    engine = Engine(joined, part.group, widest)
    return autograd.eager_loss(head._replace(options=options), engine, with_stats)
