"""The multi-label loss: one sigmoid a logit, in place of a softmax over a row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._backends import binary_math, check_name
from ._backends.binary import WEIGHT_DTYPES, BinaryOptions, BinaryProblem
from ._backends.interface import NO_EXTRAS, Extras, Outputs, Result, real_dtype
from ._core import checks, compat
from ._core.autograd import FusedLoss
from ._core.loss import Loss, Shape, Tensors
from ._core.options import check_reduction, remembered


@remembered
def _check_options(reduction: Any) -> BinaryOptions:
    """The divisor of a mean is None until the logits are counted."""
    return BinaryOptions(*check_reduction(reduction, None))


def _check_factor(name: str, factor: Tensor, input: Tensor) -> None:
    if factor.dim() > 0 or not factor.is_cpu:  # as in torch, a CPU scalar goes with any device
        checks.check_device(name, factor, input.device)
    if factor.is_complex():
        raise TypeError(f"{name} must be real, got {factor.dtype}")
    sizes = zip(factor.shape[::-1], input.shape[::-1], strict=False)
    if factor.dim() > input.dim() or any(own != 1 and own != full for own, full in sizes):
        raise ValueError(
            f"{name} must broadcast to input's shape, {tuple(input.shape)}, with their last "
            f"dimensions aligned, got {tuple(factor.shape)}"
        )


def _as_readable(factor: Tensor, input: Tensor) -> Tensor:
    """Return a weight in a dtype that the kernels read, and no larger than it came."""
    if factor.is_cpu and not input.is_cpu:
        factor = factor.to(input.device, non_blocking=input.is_cuda)
    if factor.dtype in WEIGHT_DTYPES:
        return factor
    without_repeats = factor[tuple(slice(None if step else 1) for step in factor.stride())]
    return without_repeats.to(real_dtype(input.dtype))


class _BinaryLoss(Loss):
    tensors = "Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight"
    options_type = BinaryOptions

    def check(self, tensors: Tensors, options: Any) -> tuple[BinaryProblem, Shape]:
        input, target = tensors["input"], tensors["target"]
        checks.check_device("target", target, input.device)
        checks.check_float("input", input)
        checks.check_float("target", target)
        if target.shape != input.shape:
            raise ValueError(
                f"target must have input's shape, {tuple(input.shape)}, got {tuple(target.shape)}"
            )
        for name in ("weight", "pos_weight"):
            if name in tensors:
                _check_factor(name, tensors[name], input)
        return self.convert(tensors, options)

    def convert(self, tensors: Tensors, options: Any) -> tuple[BinaryProblem, Shape]:
        input, target = tensors["input"], tensors["target"]
        weight, pos_weight = tensors.get("weight"), tensors.get("pos_weight")
        weight = weight if weight is None else _as_readable(weight, input)
        pos_weight = pos_weight if pos_weight is None else _as_readable(pos_weight, input)
        options = BinaryOptions(options.reduce, input.numel() if options.divisor is None else 1)
        return BinaryProblem(input, target, options, weight, pos_weight), input.shape

    def formula(self, problem: BinaryProblem, extras: Extras) -> Outputs:
        return binary_math.evaluate(problem), None, None, None

    def new_result(
        self, problem: BinaryProblem, extras: Extras, positions: Shape, with_state: bool
    ) -> Result:
        result = super().new_result(problem, extras, (), with_state)
        if problem.options.reduce:
            return result
        # As torch's, unreduced losses lie in memory as the logits do.
        return result._replace(loss=torch.empty_like(problem.logits, dtype=result.loss.dtype))

    def lay_out(self, grad_output: Tensor) -> Tensor:
        return grad_output


_BINARY = FusedLoss(_BinaryLoss(), "binary_loss", "binary_gradient")


def binary_rjm_loss_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Compute the multi-label RJM loss: a drop-in for ``F.binary_cross_entropy_with_logits``.

    For a logit ``z`` with the target ``y``::

        weight * (pos_weight * y * (1 - sqrt(sigmoid(z))) + (1 - y) * (1 - sqrt(sigmoid(-z))))

    The value and its derivatives are finite at every logit, infinite ones too.

    Args:
        input: Logits of any shape.
        target: Probabilities in [0, 1], floating point and shaped like ``input``.
        weight: A factor on each loss. It broadcasts to the shape of ``input``.
        size_average: Deprecated, as in torch; see ``reduction``.
        reduce: Deprecated, as in torch; see ``reduction``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. The mean divides by the number of logits,
            whatever the weights.
        pos_weight: A factor on the positive term. It broadcasts to the shape of ``input``, so one
            value a class is ``(C)`` for ``(N, C)`` and ``(C, 1, 1)`` for ``(N, C, H, W)``.
        backend: ``"auto"``, ``"cpu"``, ``"triton"`` or ``"torch"``.

    Returns:
        The loss. It is float32, or float64 for float64 logits.

    Raises:
        TypeError: An argument is no tensor, or has the wrong dtype.
        ValueError: A shape, a device or an option is wrong.
        RuntimeError: The backend that is named cannot run the call. ``"cuda"`` never can.

    Example:
        >>> logits, target = torch.tensor([0.0, torch.inf, -torch.inf]), torch.ones(3)
        >>> binary_rjm_loss_with_logits(logits, target, reduction="none")
        tensor([0.2929, 0.0000, 1.0000])
    """
    if size_average is not None or reduce is not None:
        reduction = compat.legacy_reduction(size_average, reduce)
    options = _check_options(reduction)
    tensors = {"input": input, "target": target}
    if weight is not None:
        tensors["weight"] = weight
    if pos_weight is not None:
        tensors["pos_weight"] = pos_weight
    return _BINARY.apply(tensors, options, NO_EXTRAS, backend)[0]


class BinaryRJMLoss(compat.Loss):
    """The multi-label Reduced Jeffries-Matusita loss, for ``nn.BCEWithLogitsLoss``.

    It calls `binary_rjm_loss_with_logits`, which has the formula. ``weight`` and
    ``pos_weight`` are buffers, and the whole ``state_dict``.

    Args:
        weight: A factor on each loss. It broadcasts to the shape of the input.
        size_average: Deprecated, as in torch; see ``reduction``.
        reduce: Deprecated, as in torch; see ``reduction``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        pos_weight: A factor on the positive term. It broadcasts to the shape of the input.
        backend: ``"auto"``, ``"cpu"``, ``"triton"`` or ``"torch"``.

    Raises:
        ValueError: ``reduction`` or ``backend`` is none of these.

    Shape:
        - Input: any shape.
        - Target: the input's shape.
        - Output: a scalar, or the input's shape for ``reduction="none"``.

    Example:
        >>> criterion = BinaryRJMLoss(pos_weight=torch.full((20,), 3.0))
        >>> logits = torch.randn(8, 20, requires_grad=True)
        >>> criterion(logits, torch.randint(2, (8, 20)).float()).backward()
    """

    weight: Tensor | None
    pos_weight: Tensor | None
    backend: str = "auto"  # for modules that were pickled without one

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        _check_options(self.reduction)
        check_name(backend)
        self.backend = backend
        self.register_buffer("weight", weight)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss of the logits ``input`` for the probabilities ``target``."""
        return binary_rjm_loss_with_logits(
            input,
            target,
            self.weight,
            reduction=self.reduction,
            pos_weight=self.pos_weight,
            backend=self.backend,
        )
