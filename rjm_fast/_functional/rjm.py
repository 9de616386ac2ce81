"""The RJM family on logits."""

from __future__ import annotations

from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from .._base import compat
from .._base.checks import given
from .._losses.rjm import cross_entropy_times
from .._ops.form import Call
from .._ops.options import check_number, checked, extras_of, read_if_free
from . import calls, family
from .docstrings import documented
from .family import MixtureKeywords, SharedKeywords, TorchKeywords
from .stats import WithFullStats, WithStats, with_stats
from .step import step


class CrossEntropyKeywords(SharedKeywords, total=False):
    inplace_backward: bool


class LossKeywords(CrossEntropyKeywords, MixtureKeywords, total=False):
    pass


class _StepKeywords(SharedKeywords, MixtureKeywords, TorchKeywords, total=False):
    grad_scale: float | Tensor
    out: Tensor | None
    ignore_index: int


# fmt: off
@overload
def rjm_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[False] = ...,
    **options: Unpack[LossKeywords],
) -> Tensor: ...
@overload
def rjm_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[True],
    **options: Unpack[LossKeywords],
) -> WithStats: ...
@overload
def rjm_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal["all"],
    **options: Unpack[LossKeywords],
) -> WithFullStats: ...
@overload
def rjm_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: bool | str,
    **options: Unpack[LossKeywords],
) -> Any: ...
# fmt: on
@documented
def rjm_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    q: float | Tensor = 0.5,
    ce_weight: float | Tensor = 0.0,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    return_stats: bool | str = False,
    inplace_backward: bool = False,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> Any:
    """Compute the Reduced Jeffries-Matusita loss: a drop-in for ``F.cross_entropy``.

    With the defaults a row's loss is ``1 - sqrt(softmax(input)[target])``. In general::

        x    = logit_scale * input, then softcap * tanh(x / softcap) if softcap is set
        p    = softmax(x)
        y    = (1 - label_smoothing) * (one-hot or given probabilities) + label_smoothing / C
        h(p) = (1 - p**q) / (2 * q) - ce_weight * log(p)
        loss = sample_weight * (sum(weight * y * h(p)) + z_loss * logsumexp(x)**2)

    Args:
        input: Logits of shape ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``, with any strides.
            ``-inf`` masks a class.
        target: Class indices (int64, int32 or uint8) shaped like ``input`` without ``C``, or
            probabilities shaped like ``input``.

    Returns:
        The loss, or ``(loss, stats)``. It is float32, or float64 for float64 logits.

    Raises:
        IndexError: A target on the CPU is out of range. On a GPU its row is NaN instead.

    Example:
        >>> logits = torch.tensor([[0.0, 0.0, 0.0, 0.0]], requires_grad=True)
        >>> round(rjm_loss(logits, torch.tensor([2])).item(), 4)
        0.5
    """
    if size_average is not None or reduce is not None:
        reduction = compat.legacy_reduction(size_average, reduce)
    options = checked(
        reduction,
        normalizer,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        q=q,
        ce_weight=ce_weight,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        inplace_backward=inplace_backward,
    )
    tensors = {
        "input": input,
        "target": target,
        **given(weight=weight, sample_weight=sample_weight),
    }
    call = Call(options, backend, extras_of(return_stats))
    return family.compute(calls.RJM, call, tensors, process_group, class_range)


# fmt: off
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[False] = ...,
    **options: Unpack[CrossEntropyKeywords],
) -> Tensor: ...
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal[True],
    **options: Unpack[CrossEntropyKeywords],
) -> WithStats: ...
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: Literal["all"],
    **options: Unpack[CrossEntropyKeywords],
) -> WithFullStats: ...
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ...,
    label_smoothing: float = ..., *, return_stats: bool | str,
    **options: Unpack[CrossEntropyKeywords],
) -> Any: ...
# fmt: on
@documented
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    return_stats: bool | str = False,
    inplace_backward: bool = False,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> Any:
    """Compute ``F.cross_entropy`` with the fused kernels.

    This is `rjm_loss` at ``q=0, ce_weight=0.5``.

    Args:
        input: Logits of shape ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        target: Class indices or probabilities.

    Returns:
        The loss, or ``(loss, stats)``. It is float32, or float64 for float64 logits.

    Example:
        >>> cross_entropy(torch.zeros(1, 4), torch.tensor([2]))
        tensor(1.3863)
    """
    return rjm_loss(
        input,
        target,
        weight,
        size_average,
        ignore_index,
        reduce,
        reduction,
        label_smoothing,
        **cross_entropy_times(1),
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        sample_weight=sample_weight,
        normalizer=normalizer,
        return_stats=return_stats,
        inplace_backward=inplace_backward,
        backend=backend,
        process_group=process_group,
        class_range=class_range,
    )


# fmt: off
@overload
def rjm_loss_and_grad(
    input: Tensor, target: Tensor, *, return_stats: Literal[False] = ...,
    **options: Unpack[_StepKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def rjm_loss_and_grad(
    input: Tensor, target: Tensor, *, return_stats: Literal[True],
    **options: Unpack[_StepKeywords],
) -> tuple[WithStats, Tensor]: ...
@overload
def rjm_loss_and_grad(
    input: Tensor, target: Tensor, *, return_stats: Literal["all"],
    **options: Unpack[_StepKeywords],
) -> tuple[WithFullStats, Tensor]: ...
@overload
def rjm_loss_and_grad(
    input: Tensor, target: Tensor, *, return_stats: bool | str,
    **options: Unpack[_StepKeywords],
) -> tuple[Any, Tensor]: ...
# fmt: on
@documented
def rjm_loss_and_grad(
    input: Tensor,
    target: Tensor,
    *,
    grad_scale: float | Tensor = 1.0,
    out: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    q: float | Tensor = 0.5,
    ce_weight: float | Tensor = 0.0,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    sample_weight: Tensor | None = None,
    normalizer: float | Tensor | None = None,
    return_stats: bool | str = False,
    backend: str = "auto",
    process_group: Any = None,
    class_range: tuple[int, int] | None = None,
) -> tuple[Any, Tensor]:
    """Compute the loss and its gradient in one step, without autograd.

    `rjm_loss` has the formula.

    Args:
        input: The logits.
        target: Class indices or probabilities.
        grad_scale: A number or 0-d tensor, applied to the gradient before it is rounded.
        out: Where to write the gradient: ``input`` itself, or a separate tensor like it.

    Returns:
        ``(loss, grad)``, where ``grad`` is ``grad_scale`` times the gradient of ``loss`` (of its
        sum for ``reduction="none"``) with respect to ``input``. The first item is what
        `rjm_loss` returns, so with ``return_stats`` the result is ``((loss, stats), grad)``.

    Example:
        >>> logits = torch.zeros(1, 4)
        >>> loss, grad = rjm_loss_and_grad(logits, torch.tensor([2]), out=logits)
        >>> grad
        tensor([[ 0.0625,  0.0625, -0.1875,  0.0625]])
    """
    options = checked(
        reduction,
        normalizer,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        q=q,
        ce_weight=ce_weight,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
    )
    if compat.is_dtensor(input):
        raise TypeError(
            "input must not be a DTensor here: pass input.to_local() with its process_group"
        )
    scale = read_if_free("grad_scale", grad_scale)
    if not isinstance(scale, Tensor):
        scale = check_number("grad_scale", scale)
    tensors = {
        "input": input,
        "target": target,
        **given(weight=weight, sample_weight=sample_weight),
    }
    call = Call(options, backend, extras_of(return_stats))

    if isinstance(logit_scale, Tensor):
        options["logit_scale"] = logit_scale.detach()

    def compute() -> tuple[Any, Tensor]:
        result, grad = step(calls.RJM, call, tensors, scale, out)
        return with_stats(result, call, tensors), grad

    if process_group is None and class_range is None:
        return compute()
    call.shard = compat.untraced(calls.own_shard, calls.RJM, tensors, process_group, class_range)
    return compat.untraced(compute)
