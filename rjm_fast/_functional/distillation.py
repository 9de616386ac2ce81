"""Distillation from a teacher's logits, or from its hidden states."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base import checks, compat
from .._base.checks import describe, given
from .._losses.distillation import check_shapes
from .._losses.loss import Extras
from .._ops.form import Call
from .._ops.options import checked, integer
from . import calls
from .docstrings import documented

_UNSCALED = {
    "logit_scale": 1.0,
    "softcap": None,
    "teacher_logit_scale": 1.0,
    "teacher_softcap": None,
}


def divergence_options(q: Any, jsd_beta: Any, **others: Any) -> dict[str, Any]:
    """Return checked options, in which at most one of these two chooses the divergence."""
    options = checked(q=q, jsd_beta=jsd_beta, **others)
    # A trace could not look into a tensor.
    if jsd_beta is not None and (not isinstance(q, int | float) or q != 0):
        raise ValueError(
            f"q and jsd_beta each choose the loss: with jsd_beta leave q at 0, got {describe(q)}"
        )
    return options


def as_constant(name: str, tensor: Tensor, is_parameter: bool = False) -> Tensor:
    """Detach a teacher's tensor. Autograd would refuse to save one from ``inference_mode``."""
    checks.check_tensor(name, tensor)
    tensor = compat.wait_for_collective(tensor).detach()
    may_be_saved = torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling()
    if not (may_be_saved and tensor.is_inference()):
        return tensor
    if not is_parameter or compat.is_tracing():
        return (
            tensor.clone()
        )  # nothing would show that the teacher has written its next output here
    same_memory = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(*same_memory)


def _class_dim(dim: Any, dims: int) -> int:
    if dims == 0:
        raise ValueError("input must have a dimension of classes, got a 0-d tensor")
    if dim is None:
        if dims > 2:
            raise ValueError(
                f"dim must say which of input's {dims} dimensions holds the classes: -1 for "
                "(B, T, C), or 1 for (N, C, H, W)"
            )
        return dims - 1
    dim = integer("dim", dim)
    if not -dims <= dim < dims:
        raise ValueError(f"dim must be from {-dims} to {dims - 1} for this input, got {dim}")
    return int(dim % dims)


@documented
def distillation_loss(
    input: Tensor,
    teacher_logits: Tensor,
    *,
    q: float | Tensor = 0.0,
    jsd_beta: float | None = None,
    temperature: float = 1.0,
    dim: int | None = None,
    mask: Tensor | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute a divergence between a student's and a teacher's softmax, from their logits.

    With ``p = softmax(input / temperature)`` and ``y`` the same for the teacher, a position's loss
    is ``(1 - sum(y**(1 - q) * p**q)) / (q * (1 - q))``. Its minimum is 0, where ``p`` equals ``y``.
    There is no factor ``temperature**2``.

    Args:
        input: The student's logits. ``-inf`` masks a class.
        teacher_logits: The teacher's, of the same shape and any floating dtype. They get no
            gradient.
        q: In [0, 1]: 0 is the forward KL divergence ``KL(y, p)``, 0.5 the Jeffries-Matusita
            distance ``2 * sum((sqrt(p) - sqrt(y))**2)``, and 1 the reverse ``KL(p, y)``. It may be
            a 0-d tensor without gradient.
        dim: The dimension of the classes. It is the last for one or two dimensions, and required
            for more.
        backend: ``"auto"``, ``"cpu"``, ``"triton"`` or ``"torch"``.

    Returns:
        The loss: a scalar, or one value a position for ``"none"``. It is float32, or float64 for a
        float64 student.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes or devices differ, ``dim`` is missing, an option is out of range, or
            both ``q`` and ``jsd_beta`` are given.
        RuntimeError: The backend that is named cannot run the call. ``"cuda"`` never can.

    Example:
        >>> student = torch.zeros(2, 5, 4, requires_grad=True)
        >>> teacher = torch.tensor([0.0, 0.0, -torch.inf, -torch.inf]).expand(2, 5, 4)
        >>> loss = distillation_loss(student, teacher, q=0.5, dim=-1)
        >>> loss.backward()
        >>> round(loss.item(), 4)
        1.1716
    """
    options = divergence_options(
        q, jsd_beta, reduction=reduction, normalizer=normalizer, temperature=temperature
    )
    checks.check_tensor("input", input)
    teacher_logits = as_constant("teacher_logits", teacher_logits)
    dim = _class_dim(dim, input.dim())
    check_shapes(input.shape, teacher_logits.shape, dim)
    if dim != 1 and input.dim() > 1:
        input, teacher_logits = input.movedim(dim, 1), teacher_logits.movedim(dim, 1)
    tensors = {"input": input, "teacher_logits": teacher_logits}
    tensors |= given(mask=mask, sample_weight=sample_weight)
    loss = calls.DISTILLATION(Call(options | _UNSCALED, backend), tensors).loss
    assert loss is not None
    return loss


@documented
def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    grad_samples: int | None = None,
    q: float | Tensor = 0.0,
    jsd_beta: float | None = None,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    sample_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute `distillation_loss` from two models' hidden states, a chunk of rows at a time.

    Each model's logits are scaled, then softcapped, then divided by ``temperature``. There is no
    factor ``temperature**2``. Both are kept in float32 or wider, whatever the layers' dtype. Only
    the student gets gradients, and no second derivative.

    Args:
        input: The student's hidden states, ``(..., H)``.
        teacher_input: The teacher's hidden states, ``(..., K)``, of any floating dtype.
        teacher_weight: The teacher's head, ``(C, K)``.
        teacher_bias: The teacher's, ``(C)``.
        logit_scale: A positive factor on the student's logits.
        softcap: A positive bound on the student's scaled logits.
        teacher_logit_scale: A positive factor on the teacher's logits.
        teacher_softcap: A positive bound on the teacher's scaled logits.
        q: In [0, 1]: 0 is the forward KL divergence, 0.5 the Jeffries-Matusita distance and 1 the
            reverse KL divergence. It may be a 0-d tensor without gradient.
        backend: ``"auto"``, ``"cpu"``, ``"triton"`` or ``"torch"``.

    Returns:
        The loss: a scalar, or ``(...)`` for ``"none"``. It is float32, or float64 for a float64
        student.

    Raises:
        TypeError: An argument has the wrong type, or a layer's dtypes differ outside autocast.
        ValueError: The models' positions or classes differ, an option is out of range, or both
            ``q`` and ``jsd_beta`` are given.

    Example:
        >>> hidden = torch.randn(2, 16, 64, requires_grad=True)
        >>> matrix = torch.randn(1000, 64, requires_grad=True)
        >>> teacher_hidden, teacher_matrix = torch.randn(2, 16, 96), torch.randn(1000, 96)
        >>> loss = linear_distillation_loss(hidden, matrix, teacher_hidden, teacher_matrix, q=0.5)
        >>> loss.backward()
        >>> matrix.grad.shape
        torch.Size([1000, 64])
    """
    return distill(
        input,
        linear_weight,
        teacher_input,
        teacher_weight,
        False,
        linear_bias=linear_bias,
        teacher_bias=teacher_bias,
        logit_scale=logit_scale,
        softcap=softcap,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        max_scratch_bytes=max_scratch_bytes,
        skip_ignored=skip_ignored,
        grad_samples=grad_samples,
        q=q,
        jsd_beta=jsd_beta,
        temperature=temperature,
        mask=mask,
        sample_weight=sample_weight,
        reduction=reduction,
        normalizer=normalizer,
        backend=backend,
    )[0]


_DEFAULTS: dict[str, Any] = linear_distillation_loss.__kwdefaults__ or {}


def distill(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    with_entropy: bool,
    **keywords: Any,
) -> tuple[Tensor, Any]:
    """Return the loss and, for trainers' logs, the entropy of the tempered student in each row.

    The keywords are those of `linear_distillation_loss`.
    """
    if unknown := [name for name in keywords if name not in _DEFAULTS]:
        raise TypeError(f"linear_distillation_loss takes no {', '.join(unknown)}")
    others = _DEFAULTS | keywords
    teacher_bias, backend = others.pop("teacher_bias"), others.pop("backend")
    tensors = calls.layer_tensors(input, linear_weight, others.pop("linear_bias"))
    tensors["teacher_input"] = as_constant("teacher_input", teacher_input)
    tensors["teacher_weight"] = as_constant("teacher_weight", teacher_weight, is_parameter=True)
    if teacher_bias is not None:
        tensors["teacher_bias"] = as_constant("teacher_bias", teacher_bias)
    tensors |= given(mask=others.pop("mask"), sample_weight=others.pop("sample_weight"))
    call = Call(divergence_options(**others), backend, Extras(entropy=with_entropy))
    result = calls.run(calls.LINEAR_DISTILLATION, call, tensors)
    assert result.loss is not None
    return result.loss, result.entropy if with_entropy else None
