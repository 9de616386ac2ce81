"""The loss as ordinary differentiable torch operations.

It serves what no backend can: higher derivatives, forward mode, ``torch.func``, gradients for
targets and weights, and tensor subclasses. ``_custom.py`` puts another ``h`` between its two ends.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import counting, row_math
from .._backends.interface import (
    NO_EXTRAS,
    Extras,
    Options,
    Outputs,
    Problem,
    real_dtype,
)
from . import compat, memory


class Rows(NamedTuple):
    """All that a loss needs besides ``h``. The first six are shaped like the logits."""

    logits: Tensor  # real; constants in the rows that give no gradient
    log_p: Tensor  # a finite placeholder at masked classes
    gap: Tensor  # log p less that of the likeliest class, with a placeholder too
    masked: Tensor
    given: Tensor  # one-hot or given probabilities: 0 where ignored, NaN where out of range
    shares: Tensor  # those, smoothed and weighted
    logsumexp: Tensor
    divisor: Tensor


def _is_capped(options: Options) -> bool:
    return isinstance(options.softcap, Tensor) or options.softcap > 0  # a trace cannot read one


def _tanh(x: Tensor) -> Tensor:
    # Autograd's 1 - tanh**2 has no digits left in the tails, so those go through sigmoid.
    tail = x.sign() * (1 - 2 * torch.sigmoid(-2 * x.abs()))
    return torch.where(x.abs() < 1, x.tanh(), tail)


def _one_minus_exp(x: Tensor) -> Tensor:
    # Autograd differentiates expm1 as its result plus one, which cancels for small exp(x).
    return torch.where(x > -0.5, -x.expm1(), 1 - x.exp())


def _log_softmax(logits: Tensor, masked: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `log_p`, `gap` and `logsumexp` of `Rows`."""
    if logits.shape[1] == 0:  # an empty batch may have no classes, which argmax refuses
        return logits, logits, logits.sum(1)
    best = logits.argmax(1, keepdim=True)
    level = logits.masked_fill(masked, 0.0)
    unit = options.logit_scale
    if _is_capped(options):
        level, unit = _tanh(level * (unit / options.softcap)), options.softcap
    # The top is the mean of the classes that tie for it, and a single one's gap is a constant. So
    # their gradient is the sum of the others', and not the difference of two numbers near 1.
    top = level.detach().gather(1, best)
    tied = (level == top) & ~masked
    ties = tied.sum(1, keepdim=True)
    top = top + torch.where(tied, level - top, 0.0).sum(1, keepdim=True) / ties.clamp_min(1)
    gap = ((level - top) * unit).masked_fill(masked | (tied & (ties == 1)), 0.0)
    others = gap.exp().masked_fill(masked.scatter(1, best, 1), 0.0).sum(1, keepdim=True)
    log_sum = (others + gap.gather(1, best).expm1()).log1p()
    undefined = masked.all(1, keepdim=True) | ~top.isfinite()
    log_sum = log_sum * torch.ones_like(log_sum).masked_fill(undefined, torch.nan)
    return gap - log_sum, gap, (top * unit + log_sum).squeeze(1)


def check_targets(problem: Problem) -> None:
    """Raise for an index out of range, where looking costs no sync and breaks no trace."""
    logits, target, _, options, _ = problem
    if target.is_cpu and target.dtype is torch.int64 and not compat.is_tracing():
        values = torch.func.debug_unwrap(target)  # under vmap, every example's targets
        if memory.is_readable("target", values):
            counting.check_target_range(values, logits.shape[1], options.ignore_index)


def divisor_of(problem: Any) -> Tensor:
    logits, divisor = problem.logits, problem.options.divisor
    if divisor is None:
        return problem.denominator()
    return logits.new_zeros((), dtype=real_dtype(logits.dtype)) + divisor


def may_be_differentiated(tensor: Tensor) -> bool:
    if tensor.requires_grad:
        return True
    if compat.is_tracing():
        return compat.is_transformed((tensor,))
    return compat.has_tangent(tensor) or torch.func.debug_unwrap(tensor) is not tensor


def expand_rows(problem: Problem) -> Rows:
    """Give each class of each row its log-probability and its share of the target."""
    logits, target, weight, options, sample_weight = problem
    classes = logits.shape[1]
    logits = logits.to(real_dtype(logits.dtype))
    along_classes = (1, classes) + (1,) * (logits.dim() - 2)
    divisor = divisor_of(problem)

    silent = divisor == 0
    if sample_weight is not None and classes:
        weightless = sample_weight == 0
        if may_be_differentiated(sample_weight):
            # Then the rows that have a distribution keep their mixed second derivatives.
            undefined = ~logits.amax(1).isfinite()
            if target.is_floating_point():
                undefined = undefined | ~target.sum(1).isfinite()
            weightless = weightless & undefined
        silent = silent | weightless.unsqueeze(1)
    if target.is_floating_point():
        given = target.to(logits.dtype)
    else:
        index = target.unsqueeze(1)
        ignored = ~counting.counted(index, options.ignore_index)
        silent = silent | ignored
        given = (torch.arange(classes, device=logits.device).view(along_classes) == index).to(
            logits.dtype
        )
        given = given.masked_fill((index < 0) | (index >= classes), torch.nan)
        given = given.masked_fill(ignored, 0.0)
        logits = logits.masked_fill(ignored, 0.0)
    logits = torch.where(silent, logits.detach(), logits)

    masked = logits == -torch.inf
    log_p, gap, logsumexp = _log_softmax(logits, masked, options)
    shares = given * (1 - options.label_smoothing) + options.label_smoothing / max(classes, 1)
    if weight is not None:
        shares = shares * weight.view(along_classes)
    if shares.requires_grad:
        shares = torch.where(silent, shares.detach(), shares)
    return Rows(logits, log_p, gap, masked, given, shares, logsumexp, divisor)


def reduce_rows(losses: Tensor, divisor: Tensor, problem: Problem) -> Tensor:
    """Weigh the rows' losses, zero the ignored ones, and reduce as the options ask."""
    logits, target, _, options, sample_weight = problem
    ignored = (
        None if target.is_floating_point() else ~counting.counted(target, options.ignore_index)
    )
    if sample_weight is not None:
        dropped = (sample_weight == 0) & ~losses.isfinite()
        if ignored is not None:
            dropped = dropped & (target >= 0) & (target < logits.shape[1])
            sample_weight = sample_weight.masked_fill(ignored, 0.0)
        losses = losses.masked_fill(dropped, 0.0) * sample_weight
    if ignored is not None:
        losses = losses.masked_fill(ignored, 0.0)
    if not options.reduce:
        return losses
    empty = divisor == 0
    return (losses.sum() / divisor.masked_fill(empty, 1.0)).masked_fill(empty, torch.nan)


def _cross_entropy(shares: Tensor, rows: Rows, options: Options) -> Tensor:
    # A masked class costs infinitely much, and still has the gradient that torch gives it.
    level = -torch.inf if _is_capped(options) else rows.logits * options.logit_scale
    unreachable = torch.where(rows.masked, rows.logsumexp.unsqueeze(1) - level, 0.0)
    overflowed = rows.log_p.isinf() & (shares == 0)  # as the lowest number does, once it is scaled
    finite = shares * -rows.log_p.masked_fill(rows.masked | overflowed, 0.0)
    return (finite + row_math.product(shares.detach(), unreachable)).sum(1)


def _row_losses(rows: Rows, options: Options) -> Tensor:
    q, half, ce_weight = row_math.mixture_of(options, rows.log_p.dtype)
    losses = options.z_loss * rows.logsumexp * rows.logsumexp
    if isinstance(half, Tensor) or half:
        scaled = q * rows.log_p
        # Where the product may have underflowed, the limit is exact.
        at_limit = (scaled.abs() < 1e-18) & ~rows.masked
        bounded = _one_minus_exp(scaled).masked_fill(rows.masked, 1.0) * (half / q)
        losses = losses + (rows.shares * torch.where(at_limit, -half * rows.log_p, bounded)).sum(1)
    if isinstance(ce_weight, Tensor) or ce_weight:
        losses = losses + _cross_entropy(rows.shares * ce_weight, rows, options)
    return losses


def _entropy(rows: Rows, differentiable: bool) -> Tensor:
    log_p = rows.log_p.detach()
    p = log_p.exp().masked_fill(rows.masked, 0.0)
    entropy = row_math.product(p, -log_p).sum(1)
    if not differentiable:
        return entropy
    # Autograd's derivative of -p log p cancels on a row that is nearly uniform. So the entropy is
    # written as its value here, plus the change in cross entropy to this p, less the KL divergence
    # from it. That is exact to any order, and the last term has no first derivative.
    gap = rows.gap.detach()
    deviation = (row_math.product(p, gap).sum(1, keepdim=True) - gap).masked_fill(p == 0, 0.0)
    change = (rows.log_p - log_p).masked_fill(p == 0, 0.0)
    own = change.clone()  # or autograd would round the two that cancel into the one that stays
    divergence = own * own.exp() - own.expm1()
    return entropy + (p * (change.expm1() * deviation - divergence)).sum(1)


def evaluate(problem: Problem, extras: Extras = NO_EXTRAS) -> Outputs:
    logits, target, _, options, _ = problem
    check_targets(problem)
    rows = expand_rows(problem)
    loss = reduce_rows(_row_losses(rows, options), rows.divisor, problem)
    entropy = None
    if extras.entropy:
        entropy = _entropy(rows, options.differentiable_entropy)
        if not target.is_floating_point():
            entropy = torch.where(counting.counted(target, options.ignore_index), entropy, 0.0)
    if not extras.stats:
        return loss, None, None, entropy
    return loss, _cross_entropy(rows.given, rows, options).detach(), logits.argmax(1), entropy


def sample_weight_gradient(
    sample_weight: Tensor, row_loss: Tensor, inverse_divisor: Tensor, grad_output: Tensor
) -> Tensor:
    """Return the gradient of the sample weights from a kernel's unweighted losses."""
    weightless = sample_weight.reshape(row_loss.shape) == 0
    # An ignored row's loss is 0, and stays so for an infinite grad_output.
    dropped = (inverse_divisor == 0) | (row_loss == 0) | (weightless & ~row_loss.isfinite())
    grad = (row_loss * (inverse_divisor * grad_output)).masked_fill(dropped, 0.0)
    return grad.reshape(sample_weight.shape).to(sample_weight.dtype)
