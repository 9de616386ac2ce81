"""The RJM family's public functions on a linear head."""

from __future__ import annotations

from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from .._backends.interface import Options
from .._core import checks, compat
from .._core.options import (
    COUNTED_STATS,
    MixtureKeywords,
    SharedKeywords,
    TorchKeywords,
    check_options,
    extras_of,
    for_kernels,
)
from .._parallel import sharded
from .._stats import WithFullStats, WithStats, with_stats
from . import call
from .layer import STUDENT, check_layer_shapes


class HeadKeywords(SharedKeywords, TorchKeywords, total=False):
    max_scratch_bytes: int | None
    skip_ignored: bool | None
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
    skip_ignored: bool | None = None,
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
    """Compute the RJM loss of ``F.linear(input, linear_weight, linear_bias)``, a chunk at a time.

    The result is that of `rjm_loss` on those logits: no gradient is filtered. Until backward it
    keeps the smaller of the inputs' gradients and the logits' gradient. It has no second
    derivative.

    Args:
        input: Hidden states, ``(..., H)``.
        linear_weight: ``(C, H)``; with ``process_group``, this rank's rows of it.
        target: Class indices ``(...)``, or probabilities ``(..., C)``.
        linear_bias: ``(C)``.
        max_scratch_bytes: The memory for a chunk of rows, which is at least one row. The default is
            100 MiB on a CPU and 1 GiB elsewhere, or what ``min(H, 128)`` rows need if that is more.
            It does not count the gradients, nor the 16-bit copy of the weight under autocast.
        skip_ignored: Whether to leave ignored rows and rows of weight 0 out of the products, which
            on a GPU costs one host sync. ``None`` does so unless a CUDA graph is being captured or
            the call is traced. A CPU skips them wherever that saves time, whatever this says.
        weight: One weight a class, shape ``(C)``.
        ignore_index: A target with this value gives no loss and no gradient, and is not counted.
            ``None`` means -100.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: In [0, 1].
        q: In [0, 1]; a number or a 0-d tensor. At 0 the loss is half of cross entropy.
        ce_weight: How much cross entropy to add; a number or a 0-d tensor.
        logit_scale: A positive factor on the logits.
        softcap: A positive bound on the scaled logits.
        z_loss: The weight of a penalty on the softmax's normaliser.
        sample_weight: A factor of any sign on each position's loss, shape ``(...)``.
        normalizer: Replaces the denominator of ``"mean"``; a number or a tensor on any device.
        return_stats: ``True`` also returns `RJMStats`, and ``"all"`` `RJMFullStats`.
        backend: ``"auto"``, ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"torch"``.
        process_group: The ranks over which the classes are sharded, in rank order. A DTensor
            ``linear_weight`` needs none.
        class_range: ``(start, total)``: this rank's first class, and the number of all classes.

    Returns:
        The loss, or ``(loss, stats)``. It is float32, or float64 for float64 inputs.

    Raises:
        TypeError: An argument has the wrong type, or the layer's dtypes differ outside autocast.
        ValueError: A shape, a device or an option is wrong.
        IndexError: A target on the CPU is out of range. On a GPU its row is NaN instead.

    Example:
        >>> hidden = torch.randn(2, 16, 64, requires_grad=True)
        >>> matrix = torch.zeros(10_000, 64, requires_grad=True)
        >>> loss = linear_rjm_loss(hidden, matrix, torch.randint(10_000, (2, 16)))
        >>> round(loss.item(), 4)
        0.99
    """
    tensors = {"input": compat.wait_for_collective(input), "linear_weight": linear_weight}
    if linear_bias is not None:
        tensors["linear_bias"] = linear_bias
    tensors["target"] = target
    if weight is not None:
        tensors["weight"] = weight
    if sample_weight is not None:
        tensors["sample_weight"] = sample_weight
    options = check_options(
        -100 if ignore_index is None else ignore_index, reduction, label_smoothing, q, ce_weight,
        logit_scale, softcap, z_loss, normalizer,
    )  # fmt: skip
    has_dtensor = compat.is_dtensor(input) or compat.is_dtensor(linear_weight)
    if has_dtensor or process_group is not None or class_range is not None:
        given = options._asdict() | {"reduction": reduction, "normalizer": normalizer}
        given |= {"softcap": softcap, "return_stats": return_stats, "backend": backend}
        given |= {"max_scratch_bytes": max_scratch_bytes, "skip_ignored": skip_ignored}
        ranks = has_dtensor, process_group, class_range
        return compat.untraced(_across_ranks, tensors, given, *ranks)
    return _loss(tensors, options, return_stats, max_scratch_bytes, skip_ignored, backend, None)


def _loss(
    tensors: dict[str, Any],
    options: Options,
    return_stats: Any,
    max_scratch_bytes: Any,
    skip_ignored: Any,
    backend: str,
    shard: sharded.Shard | None,
) -> Any:
    extras, predict_ignored = extras_of(return_stats), return_stats != COUNTED_STATS
    outputs = call.apply(
        tensors, options, extras, max_scratch_bytes, skip_ignored, backend, predict_ignored, shard
    )
    if not extras.stats:
        return outputs[0]
    return with_stats(outputs, extras, tensors["target"], options.ignore_index, -1, shard)


def _local_loss(tensors: dict[str, Any], given: dict[str, Any], shard: sharded.Shard | None) -> Any:
    settings = (given[x] for x in ("return_stats", "max_scratch_bytes", "skip_ignored", "backend"))
    return_stats, max_scratch_bytes, skip_ignored, backend = settings
    options = for_kernels(given)
    return _loss(tensors, options, return_stats, max_scratch_bytes, skip_ignored, backend, shard)


def _across_ranks(
    tensors: dict[str, Any], given: dict[str, Any], has_dtensor: bool, group: Any, span: Any
) -> Any:
    for name in STUDENT:
        if name in tensors:
            checks.check_tensor(name, tensors[name])
    check_layer_shapes(tensors, STUDENT)
    if has_dtensor:
        from .._parallel import dtensor

        checks.check_no_group(group, span)
        return dtensor.loss_of_head(_local_loss, tensors, given)
    weight = tensors["linear_weight"]
    return _local_loss(tensors, given, sharded.locate(group, span, len(weight), weight.device))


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
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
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
    """Compute the cross entropy of ``F.linear(input, linear_weight, linear_bias)``, in chunks.

    This is `linear_rjm_loss` at ``q=0, ce_weight=0.5``, where each argument is described in full.

    Args:
        input: Hidden states, ``(..., H)``.
        linear_weight: ``(C, H)``.
        target: Class indices ``(...)``, or probabilities ``(..., C)``.
        linear_bias: ``(C)``.
        max_scratch_bytes: The memory for a chunk of rows.
        skip_ignored: Whether to leave ignored rows out of the products, for a host sync on a GPU.
        weight: One weight a class.
        ignore_index: The target that is ignored and not counted. ``None`` means -100.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``, which gives each target's ``-log p``.
        label_smoothing: In [0, 1].
        logit_scale: A positive factor on the logits.
        softcap: A positive bound on the scaled logits.
        z_loss: The weight of a penalty on the softmax's normaliser.
        sample_weight: A factor on each position's loss.
        normalizer: Replaces the denominator of ``"mean"``.
        return_stats: ``True`` or ``"all"`` also returns statistics.
        backend: ``"auto"``, ``"cpu"``, ``"triton"``, ``"cuda"`` or ``"torch"``.
        process_group: The ranks over which the classes are sharded.
        class_range: This rank's first class, and the number of all classes.

    Returns:
        The loss, or ``(loss, stats)``. It is float32, or float64 for float64 inputs.

    Raises:
        TypeError: An argument has the wrong type, or the layer's dtypes differ outside autocast.
        ValueError: A shape, a device or an option is wrong.
        IndexError: A target on the CPU is out of range. On a GPU its row is NaN instead.

    Example:
        >>> linear_cross_entropy(torch.ones(1, 8), torch.zeros(4, 8), torch.tensor([2]))
        tensor(1.3863)
    """
    return linear_rjm_loss(
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        max_scratch_bytes=max_scratch_bytes,
        skip_ignored=skip_ignored,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        q=0.0,
        ce_weight=0.5,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        sample_weight=sample_weight,
        normalizer=normalizer,
        return_stats=return_stats,
        backend=backend,
        process_group=process_group,
        class_range=class_range,
    )
