"""The target's log-probability and the entropy, both with gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ._backends.interface import Extras, Options, Problem, positions_of
from ._core import checks
from ._core.autograd import FusedLoss
from ._core.loss import Shape, SoftmaxLoss, Tensors
from ._core.options import check_magnitudes, check_options, describe


class LogProbAndEntropy(NamedTuple):
    """Two differentiable values for each position, both 0 where it is ignored.

    Attributes:
        log_prob: ``log p_target``.
        entropy: That of the predicted distribution, in nats.
    """

    log_prob: Tensor
    entropy: Tensor


class LogProbOptions(NamedTuple):
    """Checked options, of which the first three may still be tensors."""

    ignore_index: Any
    logit_scale: Any
    softcap: Any  # 0 is off
    reduce: bool = False
    divisor: float | Tensor = 1.0

    def for_kernels(self) -> Options:
        """Return the member of the family whose loss is the log-probability."""
        return Options(
            ignore_index=self.ignore_index,
            label_smoothing=0.0,
            # At q = 0 the loss is (1/2 + ce_weight) times cross entropy.
            q=0.0,
            ce_weight=-1.5,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=0.0,
            reduce=False,
            divisor=1.0,
            differentiable_entropy=True,
        )


def log_prob_options(ignore_index: Any, logit_scale: Any, softcap: Any) -> LogProbOptions:
    checked = check_options(ignore_index, "none", 0.0, 0.0, 0.0, logit_scale, softcap)
    return LogProbOptions(checked.ignore_index, checked.logit_scale, checked.softcap)


def check_index_target(target: Tensor, positions: Sequence[int]) -> None:
    if target.dtype not in checks.INDEX_DTYPES:
        raise TypeError(
            f"target must hold class indices (int64, int32 or uint8), got {target.dtype}"
        )
    if target.shape != positions:
        raise ValueError(
            f"target must have input's shape without its last dimension, {tuple(positions)}, got "
            f"{describe(target)}"
        )


class _LogProb(SoftmaxLoss):
    """Its classes are the last dimension."""

    tensors = "Tensor input, Tensor target"
    options_type = LogProbOptions
    differentiable_entropy = True

    def check(self, tensors: Tensors, options: Any) -> tuple[Problem, Shape]:
        input, target = tensors["input"], tensors["target"]
        checks.check_device("target", target, input.device)
        checks.check_float("input", input)
        if input.dim() == 0:
            raise ValueError("input must have a last dimension of classes, got a 0-d tensor")
        checks.check_classes("input", input.shape[-1], 0 in input.shape[:-1])
        check_index_target(target, input.shape[:-1])
        check_magnitudes(options.for_kernels(), input.dtype)
        return self.convert(tensors, options)

    def convert(self, tensors: Tensors, options: Any) -> tuple[Problem, Shape]:
        input = tensors["input"]
        positions = tuple(input.shape[:-1])
        if input.dim() <= 2 or input.is_contiguous():
            logits = input.reshape(math.prod(positions), input.shape[-1])
        else:  # such as logits[:, :-1], which that would copy
            logits = checks.as_rows(input.movedim(-1, 1))
        target = tensors["target"].long().contiguous().view(positions_of(logits))
        return Problem(logits, target, None, options.for_kernels()), positions

    def as_input(self, grad: Tensor, input: Tensor, options: Any) -> Tensor:
        return grad.movedim(1, -1).reshape(input.shape)


_LOG_PROB = FusedLoss(_LogProb(), "log_prob_and_entropy", "log_prob_and_entropy_gradient")
_WITH_ENTROPY = Extras(entropy=True)


def log_prob_and_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    backend: str = "auto",
) -> LogProbAndEntropy:
    """Compute each target's log-probability and each position's entropy, both differentiable.

    Preference and policy losses, such as DPO and GRPO with an entropy bonus, are built from these
    two. Forward reads the logits once and keeps no copy of them, and backward reads them once
    more. A result that goes unused adds nothing to backward's work.

    Args:
        input: Logits of shape ``(..., C)``: the classes are the last dimension. ``-inf`` masks a
            class, which then adds nothing to the entropy.
        target: Class indices of shape ``(...)``.
        ignore_index: Positions with this target give zeros and get no gradient, whatever they
            hold.
        logit_scale: A positive factor on the logits, such as ``1 / temperature``.
        softcap: If given, each scaled logit ``x`` becomes ``softcap * tanh(x / softcap)``.
        backend: ``"auto"``, ``"cpu"``, ``"cuda"``, ``"triton"`` or ``"torch"``.

    Returns:
        The named tuple ``(log_prob, entropy)``, each shaped like ``target``. They are float32, or
        float64 for float64 logits.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes or devices do not match, or an option is out of range.
        IndexError: A target on a CPU is out of range. On a GPU its position gets NaN.
        RuntimeError: The backend that is named cannot run the call.

    Example:
        >>> logits = torch.zeros(1, 2, 4, requires_grad=True)
        >>> log_prob, entropy = log_prob_and_entropy(logits, torch.tensor([[3, -100]]))
        >>> (-log_prob - 0.01 * entropy).sum().backward()
        >>> log_prob.detach(), entropy.detach()
        (tensor([[-1.3863,  0.0000]]), tensor([[1.3863, 0.0000]]))
    """
    options = log_prob_options(ignore_index, logit_scale, softcap)
    tensors = {"input": input, "target": target}
    log_prob, _, _, entropy = _LOG_PROB.apply(tensors, options, _WITH_ENTROPY, backend)
    assert entropy is not None
    return LogProbAndEntropy(log_prob, entropy)
