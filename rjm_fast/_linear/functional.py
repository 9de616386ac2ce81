"""The public function of the linear head."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from .._backends import pick
from .._backends.interface import Extras, Outputs, Problem
from .._core import checks, compat, dispatch, formula
from .._core.options import (
    COUNTED_STATS,
    MixtureKeywords,
    SharedKeywords,
    TorchKeywords,
    as_cross_entropy,
    check_magnitudes,
    check_values,
    extras_of,
    for_kernels,
    read_tensors,
    tensors_among,
)
from .._parallel import sharded
from .._stats import WithFullStats, WithStats, with_stats
from . import autograd
from .chunks import Engine, Head


class HeadKeywords(SharedKeywords, TorchKeywords, total=False):
    max_scratch_bytes: int | None
    skip_ignored: bool
    ignore_index: int | None


class _CrossEntropyKeywords(HeadKeywords, total=False):
    linear_bias: Tensor | None


class _LossKeywords(_CrossEntropyKeywords, MixtureKeywords, total=False):
    pass


# fmt: off
@overload
def linear_rjm_loss(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: Literal[False] = ...,
    **options: Unpack[_LossKeywords],
) -> Tensor: ...
@overload
def linear_rjm_loss(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: Literal[True],
    **options: Unpack[_LossKeywords],
) -> WithStats: ...
@overload
def linear_rjm_loss(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: Literal["all"],
    **options: Unpack[_LossKeywords],
) -> WithFullStats: ...
@overload
def linear_rjm_loss(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: bool | str,
    **options: Unpack[_LossKeywords],
) -> Any: ...
# fmt: on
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
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    return_stats: bool | str = False,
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
        skip_ignored: On a GPU, leave ignored rows and rows of weight 0 out of the products, for
            one host sync. On a CPU they always are.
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
    _check_shapes(input, linear_weight, linear_bias)
    tensors = checks.name_tensors(compat.wait_for_collective(input), target, weight, sample_weight)
    tensors["linear_weight"] = linear_weight
    if linear_bias is not None:
        tensors["linear_bias"] = linear_bias
    given = {
        "max_scratch_bytes": max_scratch_bytes,
        "skip_ignored": skip_ignored,
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "q": q,
        "ce_weight": ce_weight,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "z_loss": z_loss,
        "normalizer": normalizer,
        "return_stats": return_stats,
        "backend": backend,
    }
    if process_group is not None or class_range is not None or _has_dtensor(tensors):
        return compat.untraced(_across_ranks, tensors, given, process_group, class_range)
    return _local_loss(tensors, given, None)


# fmt: off
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: Literal[False] = ...,
    **options: Unpack[_CrossEntropyKeywords],
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: Literal[True],
    **options: Unpack[_CrossEntropyKeywords],
) -> WithStats: ...
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: Literal["all"],
    **options: Unpack[_CrossEntropyKeywords],
) -> WithFullStats: ...
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: bool | str,
    **options: Unpack[_CrossEntropyKeywords],
) -> Any: ...
# fmt: on
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any
) -> Any:
    """Compute the cross entropy of a linear layer's logits without holding them.

    This is :func:`linear_rjm_loss` at ``q=0, ce_weight=0.5``, and takes all of its other options.
    With ``reduction="none"`` it gives each target's ``-log p``, differentiably.

    Example:
        >>> linear_cross_entropy(torch.ones(1, 8), torch.zeros(4, 8), torch.tensor([2]))
        tensor(1.3863)
    """
    return linear_rjm_loss(input, linear_weight, target, **as_cross_entropy(options))


def _has_dtensor(tensors: dict[str, Any]) -> bool:
    return compat.is_dtensor(tensors["input"]) or compat.is_dtensor(tensors["linear_weight"])


def _across_ranks(tensors: dict[str, Any], given: dict[str, Any], group: Any, span: Any) -> Any:
    if _has_dtensor(tensors):
        from .._parallel import dtensor

        checks.check_no_group(group, span)
        return dtensor.loss_of_head(_local_loss, tensors, given)
    matrix = tensors["linear_weight"]
    return _local_loss(tensors, given, sharded.locate(group, span, len(matrix), matrix.device))


def _check_shapes(input: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    checks.check_tensor("input", input)
    checks.check_float("input", input)
    for name, tensor in (("linear_weight", matrix), ("linear_bias", bias)):
        if tensor is not None or name == "linear_weight":
            checks.check_tensor(name, tensor, input.device)
            checks.check_float(name, tensor)  # type: ignore[arg-type]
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


def _local_loss(tensors: dict[str, Any], given: dict[str, Any], shard: sharded.Shard | None) -> Any:
    input, matrix, bias = tensors["input"], tensors["linear_weight"], tensors.get("linear_bias")
    dtype, values = _product_dtype(input, matrix, bias), check_values(given)
    options, extras = for_kernels(values), extras_of(values["return_stats"])
    touched = tensors | tensors_among(options)
    route = dispatch.forward_route(
        "head" if shard is None else "sharded", touched, values["backend"]
    )
    if route != dispatch.OPERATOR:
        options = read_tensors(options, input, route == dispatch.FORMULA and compat.is_tracing())
    classes, positions = len(matrix), tuple(input.shape[:-1])
    checks.check_classes("linear_weight", classes if shard is None else shard.total, 0 in positions)
    check_magnitudes(options, dtype)
    checks.check_device("target", tensors["target"], input.device)
    shape = (*positions, classes)
    target = checks.check_target(tensors["target"], dtype, shape, positions, options.ignore_index)
    hidden = input.flatten(0, -2) if positions else input.unsqueeze(0)
    rows = hidden.shape[0]
    if len(positions) != 1:
        target = target.reshape((rows, classes) if target.is_floating_point() else rows)
    weight, sample_weight = tensors.get("weight"), tensors.get("sample_weight")
    if weight is not None:
        weight = checks.check_weight(weight, classes, input)
    row_loss = False
    if sample_weight is not None:
        sample_weight = checks.check_sample_weight(sample_weight, positions, input).reshape(rows)
        row_loss = sample_weight.requires_grad and torch.is_grad_enabled()
    problem = Problem(hidden, target, weight, options, sample_weight)
    skips = input.is_cpu or (values["skip_ignored"] and not input.is_meta)
    predicts_ignored = values["return_stats"] != COUNTED_STATS
    head = Head(problem, matrix, bias, dtype, values["max_scratch_bytes"], skips, predicts_ignored)

    needed = Extras(extras.stats, extras.entropy, row_loss)
    if route == dispatch.FORMULA:
        outputs = _by_formula(head, extras)
    elif route == dispatch.OPERATOR:
        outputs = autograd.by_operator(head, needed, values["backend"])
    else:
        engine = Engine(pick(values["backend"], input.device))
        if shard is not None:
            options, backend, widest = sharded.join(head.whole_problem(), shard, engine.backend)
            head = head._replace(problem=problem._replace(options=options))
            engine = Engine(backend, shard.group, widest)
        outputs = autograd.by_kernel(head, needed, engine)
    loss = outputs[0] if options.reduce else outputs[0].reshape(positions)
    stats = [
        x.reshape(positions) if on else None
        for x, on in zip(outputs[1:], (extras.stats, *extras[:2]), strict=True)
    ]
    return with_stats((loss, *stats), extras, tensors["target"], options.ignore_index, -1, shard)


def _by_formula(head: Head, extras: Extras) -> Outputs:
    hidden, silent = head.problem.logits, head.silent_rows()
    if silent is None:
        logits = F.linear(hidden, head.matrix, head.bias)
    else:
        # Their zero gradient times their NaN would still be NaN in the weight's gradient.
        broken = (silent & ~hidden.isfinite().all(1)).unsqueeze(1)
        logits = F.linear(hidden.masked_fill(broken, 0.0), head.matrix, head.bias)
        logits = logits.masked_fill(broken, torch.nan)
    return formula.evaluate(head.problem._replace(logits=logits), extras)
