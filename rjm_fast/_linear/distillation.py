"""Distillation between two linear heads."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._backends.distillation import DistillationOptions
from .._backends.interface import Extras
from .._core import compat
from .._core.options import check_reduction, positive
from .._distillation import as_constant, check_divergence
from . import call


def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    max_scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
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
    factor ``temperature**2``. Only the student gets gradients, and no second derivative.

    Args:
        input: The student's hidden states, ``(..., H)``.
        linear_weight: The student's head, ``(C, H)``.
        teacher_input: The teacher's hidden states, ``(..., K)``, of any floating dtype.
        teacher_weight: The teacher's head, ``(C, K)``.
        linear_bias: The student's, ``(C)``.
        teacher_bias: The teacher's, ``(C)``.
        logit_scale: A positive factor on the student's logits.
        softcap: A positive bound on the student's scaled logits.
        teacher_logit_scale: A positive factor on the teacher's logits.
        teacher_softcap: A positive bound on the teacher's scaled logits.
        max_scratch_bytes: The memory for a chunk of both models' logits, as in `linear_rjm_loss`.
        skip_ignored: Whether to leave masked rows and rows of weight 0 out of the products, as in
            `linear_rjm_loss`.
        q: In [0, 1]: 0 is the forward KL divergence, 0.5 the Jeffries-Matusita distance and 1 the
            reverse KL divergence. It may be a 0-d tensor without gradient.
        jsd_beta: Between 0 and 1. In place of ``q``, it chooses the generalized Jensen-Shannon
            divergence.
        temperature: A positive number that divides both models' logits.
        mask: Boolean, ``(...)``. Where it is false the position is ignored, whatever it holds.
        sample_weight: A factor on each position's loss, ``(...)``.
        reduction: ``"mean"`` over the positions that count, ``"sum"`` or ``"none"``.
        normalizer: A number or a 0-d tensor that replaces the denominator of ``"mean"``.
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
    **given: Any,
) -> tuple[Tensor, Any]:
    """Return the loss and, for trainers' logs, the entropy of the tempered student in each row.

    The keywords are those of `linear_distillation_loss`.
    """
    if unknown := [name for name in given if name not in _DEFAULTS]:
        raise TypeError(f"linear_distillation_loss takes no {', '.join(unknown)}")
    given = _DEFAULTS | given
    scales = [
        0.0 if name.endswith("softcap") and given[name] is None else positive(name, given[name])
        for name in ("logit_scale", "softcap", "teacher_logit_scale", "teacher_softcap")
    ]
    options = DistillationOptions(
        *check_divergence(given["q"], given["jsd_beta"], given["temperature"]),
        *check_reduction(given["reduction"], given["normalizer"]),
        *scales,
    )
    tensors = {"input": compat.wait_for_collective(input), "linear_weight": linear_weight}
    if given["linear_bias"] is not None:
        tensors["linear_bias"] = given["linear_bias"]
    tensors["teacher_input"] = as_constant("teacher_input", teacher_input)
    tensors["teacher_weight"] = as_constant("teacher_weight", teacher_weight)
    if given["teacher_bias"] is not None:
        tensors["teacher_bias"] = as_constant("teacher_bias", given["teacher_bias"])
    for name in ("mask", "sample_weight"):
        if given[name] is not None:
            tensors[name] = given[name]
    settings = given["max_scratch_bytes"], given["skip_ignored"], given["backend"]
    outputs = call.apply(tensors, options, Extras(entropy=with_entropy), *settings)
    return outputs[0], outputs[3]
