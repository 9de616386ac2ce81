"""Divergences between a student's and a teacher's distributions, from their logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._backends import distillation_math
from ._backends.distillation import DistillationOptions, DistillationProblem
from ._backends.interface import NO_EXTRAS, Extras, Outputs, real_dtype
from ._core import checks, compat
from ._core.autograd import FusedLoss
from ._core.loss import Loss, Shape, Tensors
from ._core.options import (
    TABLE,
    check_magnitude,
    check_reduction,
    describe,
    fraction,
    positive,
    remembered,
)


def check_divergence(q: Any, jsd_beta: Any, temperature: Any) -> tuple[Any, Any, Any]:
    """Return the first three of `DistillationOptions`. Two may still be tensors."""
    checked, temperature = fraction("q", q), positive("temperature", temperature)
    if jsd_beta is None:
        return checked, 0.0, temperature
    if not isinstance(q, int | float) or q != 0:  # a trace could not look into a tensor
        raise ValueError(
            f"q and jsd_beta each choose the loss: with jsd_beta leave q at 0, got {describe(q)}"
        )
    return 0.0, TABLE["jsd_beta"].check("jsd_beta", jsd_beta), temperature


@remembered
def _check_options(
    q: Any, jsd_beta: Any, temperature: Any, reduction: Any, normalizer: Any
) -> DistillationOptions:
    divergence = check_divergence(q, jsd_beta, temperature)
    return DistillationOptions(*divergence, *check_reduction(reduction, normalizer))


def check_magnitudes(options: DistillationOptions, dtype: torch.dtype) -> None:
    """Refuse numbers so large or small that the kernels' arithmetic would lose them."""
    for field, value in zip(DistillationOptions._fields[1:], options[1:], strict=True):
        if type(value) is float and not (1e-32 <= value <= 1e32 or value == 0):
            check_magnitude("normalizer" if field == "divisor" else field, value, dtype)


def check_mask(mask: Tensor, positions: Sequence[int], like: Tensor) -> Tensor:
    checks.check_device("mask", mask, like.device)
    if mask.dtype is not torch.bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}; pass mask.bool()")
    if mask.shape != positions:
        raise ValueError(
            f"mask must have one value a position, shape {tuple(positions)}, got "
            f"{tuple(mask.shape)}"
        )
    return mask.contiguous()


def as_constant(name: str, tensor: Tensor) -> Tensor:
    """Detach a teacher's tensor. Autograd would refuse to save one from ``inference_mode``."""
    checks.check_tensor(name, tensor)
    tensor = compat.wait_for_collective(tensor).detach()
    may_be_saved = torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling()
    return tensor.clone() if may_be_saved and tensor.is_inference() else tensor


def _check_shapes(input: Tensor, teacher_logits: Tensor, dim: int) -> None:
    if input.shape == teacher_logits.shape:
        return
    student, teacher = tuple(input.shape), tuple(teacher_logits.shape)
    if len(student) == len(teacher) and student[dim] != teacher[dim]:
        raise ValueError(
            f"teacher_logits must have input's classes, but it has {teacher[dim]} and input "
            f"{student[dim]}; if the vocabularies differ only in padding, slice the larger"
        )
    raise ValueError(f"teacher_logits must have input's shape, {student}, got {teacher}")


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
    if isinstance(dim, bool) or not isinstance(dim, (int, np.integer)):
        raise TypeError(f"dim must be an integer, got {describe(dim)}")
    if not -dims <= dim < dims:
        raise ValueError(f"dim must be from {-dims} to {dims - 1} for this input, got {dim}")
    return int(dim % dims)


class _DistillationLoss(Loss):
    """Its classes are dimension 1, or the only one."""

    tensors = "Tensor input, Tensor teacher_logits, Tensor? mask, Tensor? sample_weight"
    options_type = DistillationOptions

    def check(self, tensors: Tensors, options: Any) -> tuple[DistillationProblem, Shape]:
        input, teacher_logits = tensors["input"], tensors["teacher_logits"]
        mask, sample_weight = tensors.get("mask"), tensors.get("sample_weight")
        checks.check_device("teacher_logits", teacher_logits, input.device)
        checks.check_float("input", input)
        checks.check_float("teacher_logits", teacher_logits)
        classes, positions = checks.check_logits_shape(input.shape)
        _check_shapes(input, teacher_logits, 1 if positions else 0)
        checks.check_classes("input", classes, 0 in positions)
        check_magnitudes(options, input.dtype)
        if mask is not None:
            check_mask(mask, positions, input)
        if sample_weight is not None:
            checks.check_sample_weight(sample_weight, positions, input)
        return self.convert(tensors, options)

    def convert(self, tensors: Tensors, options: Any) -> tuple[DistillationProblem, Shape]:
        input, mask = tensors["input"], tensors.get("mask")
        logits, teacher_logits = checks.as_rows(input), checks.as_rows(tensors["teacher_logits"])
        positions = checks.check_logits_shape(input.shape)[1]
        rows, real = checks.check_logits_shape(logits.shape)[1], real_dtype(input.dtype)
        if mask is not None:
            mask = mask.contiguous().view(rows)
        if (sample_weight := tensors.get("sample_weight")) is not None:
            sample_weight = sample_weight.to(real).contiguous().view(rows)
        if options.divisor is None:
            counted = math.prod(rows) * 1.0 if mask is None else mask.sum(dtype=real)
            options = options._replace(divisor=counted)
        return DistillationProblem(logits, teacher_logits, options, mask, sample_weight), positions

    def formula(self, problem: DistillationProblem, extras: Extras) -> Outputs:
        return distillation_math.evaluate(problem), None, None, None


_DISTILLATION = FusedLoss(_DistillationLoss(), "distillation_loss", "distillation_gradient")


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
        jsd_beta: Between 0 and 1. In place of ``q``, it chooses the generalized Jensen-Shannon
            divergence ``b * KL(y, m) + (1 - b) * KL(p, m)``, where ``m = (1 - b) * p + b * y``.
        temperature: A positive number that divides both models' logits.
        dim: The dimension of the classes. It is the last for one or two dimensions, and required
            for more.
        mask: Boolean, one entry a position. Where it is false the position is ignored, whatever it
            holds.
        sample_weight: A factor on each position's loss, which may require a gradient. It does not
            change the denominator of ``"mean"``.
        reduction: ``"mean"`` over the positions that count, ``"sum"`` or ``"none"``.
        normalizer: A number or a 0-d tensor that replaces the denominator of ``"mean"``.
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
    options = _check_options(q, jsd_beta, temperature, reduction, normalizer)
    checks.check_tensor("input", input)
    teacher_logits = as_constant("teacher_logits", teacher_logits)
    dim = _class_dim(dim, input.dim())
    _check_shapes(input, teacher_logits, dim)
    if dim != 1 and input.dim() > 1:
        input, teacher_logits = input.movedim(dim, 1), teacher_logits.movedim(dim, 1)
    tensors = {"input": input, "teacher_logits": teacher_logits}
    if mask is not None:
        tensors["mask"] = mask
    if sample_weight is not None:
        tensors["sample_weight"] = sample_weight
    return _DISTILLATION.apply(tensors, options, NO_EXTRAS, backend)[0]
