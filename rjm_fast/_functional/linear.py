"""The RJM family on hidden states."""

from __future__ import annotations

from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from .._base.checks import given
from .._losses.rjm import cross_entropy_times
from .._ops.form import Call
from .._ops.options import COUNTED_STATS, checked, extras_of
from . import calls, family
from .docstrings import documented
from .family import MixtureKeywords, SharedKeywords, TorchKeywords
from .stats import WithFullStats, WithStats


class HeadKeywords(SharedKeywords, TorchKeywords, total=False):
    max_scratch_bytes: int | None
    skip_ignored: bool | None
    grad_samples: int | None
    ignore_index: int | None


class _CrossEntropyKeywords(HeadKeywords, total=False):
    linear_bias: Tensor | None
    logit_offsets: tuple[Tensor, Tensor] | None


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
@documented
def linear_rjm_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_offsets: tuple[Tensor, Tensor] | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    grad_samples: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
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
) -> Any:
    """Compute the RJM loss of ``F.linear(input, linear_weight, linear_bias)``, a chunk at a time.

    The result is that of `rjm_loss` on those logits: no gradient is filtered. Until backward it
    keeps the smaller of the inputs' gradients and the logits' gradient. It has no second
    derivative.

    Args:
        input: Hidden states, ``(..., H)``.
        target: Class indices ``(...)``, or probabilities ``(..., C)``.
        ignore_index: A target with this value gives no loss and no gradient, and is not counted.
            ``None`` means -100.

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
    options = checked(
        reduction,
        normalizer,
        ignore_index=-100 if ignore_index is None else ignore_index,
        label_smoothing=label_smoothing,
        q=q,
        ce_weight=ce_weight,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        max_scratch_bytes=max_scratch_bytes,
        skip_ignored=skip_ignored,
        grad_samples=grad_samples,
    )
    options["predict_ignored"] = return_stats != COUNTED_STATS
    tensors = calls.layer_tensors(input, linear_weight, linear_bias, logit_offsets)
    tensors |= {"target": target, **given(weight=weight, sample_weight=sample_weight)}
    call = Call(options, backend, extras_of(return_stats))
    return family.compute(calls.LINEAR_RJM, call, tensors, process_group, class_range)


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
@documented
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_offsets: tuple[Tensor, Tensor] | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    grad_samples: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float | Tensor = 1.0,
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

    This is `linear_rjm_loss` at ``q=0, ce_weight=0.5``.

    Args:
        input: Hidden states, ``(..., H)``.
        target: Class indices ``(...)``, or probabilities ``(..., C)``.
        ignore_index: The target that is ignored and not counted. ``None`` means -100.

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
        logit_offsets=logit_offsets,
        max_scratch_bytes=max_scratch_bytes,
        skip_ignored=skip_ignored,
        grad_samples=grad_samples,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        **cross_entropy_times(1),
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
