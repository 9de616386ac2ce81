"""The loss ``sum(y * h(p))`` for the user's own ``h``: Lemma 1 of Lashkari and Gheibi."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backends import counting
from ._backends.interface import Options, Problem
from ._core import checks, compat, dispatch, formula
from ._core.options import check_options, describe, read_tensors
from ._functional import cross_entropy

# h's argument stays between 1 / limit and limit in size. The limit's square is finite, so the first
# two derivatives of a logarithm or a root are too.
_LIMITS = {torch.float64: 1e150, torch.float32: 1e18}


def _check_options(
    h: Any, log_space: Any, ignore_index: Any, reduction: Any, label_smoothing: Any
) -> Options:
    if not callable(h):
        raise TypeError(f"h must be a function or a module, got {describe(h)}")
    if not isinstance(log_space, bool):
        raise TypeError(f"log_space must be True or False, got {describe(log_space)}")
    return check_options(ignore_index, reduction, label_smoothing)


def _widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _argument_of_h(log_p: Tensor, masked: Tensor, log_space: bool) -> Tensor:
    """Return p or log p, kept off both ends of its range, where h may be singular."""
    wide = _widest_dtype(log_p.device)
    limit = _LIMITS[wide]
    if log_space:
        lowest, highest = -limit, -1 / limit
    else:
        lowest, highest = -math.log(limit), -torch.finfo(wide).eps
    log_p = log_p.to(wide).masked_fill(masked | log_p.isinf(), lowest)
    # The gradient passes the clamp, or -log(p) would stop pulling on the rows that are most wrong.
    inside = log_p.detach().clamp(lowest, highest) + (log_p - log_p.detach())
    return inside if log_space else inside.exp()


def _apply(h: Callable[[Tensor], Tensor], argument: Tensor) -> Tensor:
    # A column, so that a constant with one value a class widens the result and is refused. Against
    # a flat tensor it could line up with the rows by chance.
    column = argument.reshape(-1, 1)
    values = h(column)
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise TypeError(f"h must return a floating-point tensor, got {describe(values)}")
    if values.shape != column.shape:
        raise ValueError(
            f"h must act on each element alone and keep its argument's shape, "
            f"{tuple(column.shape)}, got {tuple(values.shape)}"
        )
    if column.requires_grad and not values.requires_grad:
        raise ValueError(
            "h returned a tensor without gradient for one with: write it in differentiable torch "
            "operations, or evaluate under torch.no_grad()"
        )
    return values.reshape(argument.shape)


class _Terms(NamedTuple):
    """The classes that may have a share of the target, along dimension 1."""

    log_p: Tensor
    masked: Tensor
    shares: Tensor
    undefined: Tensor  # one value a row: NaN if it has no distribution, and otherwise 0
    divisor: Tensor


def _terms_by_formula(problem: Problem) -> _Terms:
    rows = formula.expand_rows(problem)
    log_p, masked, shares = rows.log_p, rows.masked, rows.shares
    if not problem.is_soft():
        index = problem.target.unsqueeze(1).clamp(0, log_p.shape[1] - 1)
        log_p, masked, shares = (each.gather(1, index) for each in (log_p, masked, shares))
    return _Terms(log_p, masked, shares, 0 * rows.logsumexp.detach(), rows.divisor)


def _terms_by_kernel(problem: Problem) -> _Terms:
    logits, target, weight, options, _ = problem
    divisor, ignore_index = formula.divisor_of(problem), options.ignore_index
    target = target.masked_fill(divisor == 0, ignore_index)
    # Backward needs a tensor of this size anyway, and the caller stays free to change the logits.
    nll = cross_entropy(
        logits.clone(), target, ignore_index=ignore_index, reduction="none", inplace_backward=True
    )
    shares = counting.shares(target, weight, ignore_index, nll.dtype)
    undefined = torch.zeros_like(nll).masked_fill(nll.isnan(), torch.nan)
    log_p = -nll.unsqueeze(1)
    return _Terms(log_p, log_p.isinf(), shares.unsqueeze(1), undefined, divisor)


def _evaluate(
    problem: Problem, route: dispatch.Route, h: Callable[[Tensor], Tensor], log_space: bool
) -> Tensor:
    by_formula = problem.is_soft() or route == dispatch.FORMULA
    log_p, masked, shares, undefined, divisor = (
        _terms_by_formula(problem) if by_formula else _terms_by_kernel(problem)
    )
    # h may overflow at a class with no share, so it gets p = 1/2 there. Not so if the shares may be
    # differentiated: their gradient is the true h.
    if not (shares.requires_grad or compat.is_transformed((shares,))):
        log_p, masked = log_p.masked_fill(shares == 0, -math.log(2)), masked & (shares != 0)
    terms = shares * _apply(h, _argument_of_h(log_p, masked, log_space))
    return formula.reduce_rows(terms.sum(1).to(shares.dtype) + undefined, divisor, problem)


def custom_loss(
    input: Tensor,
    target: Tensor,
    h: Callable[[Tensor], Tensor],
    *,
    log_space: bool = False,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute ``sum(weight * y * h(softmax(input)))`` for your own ``h``.

    ``lambda p: 1 - p.sqrt()`` gives RJM and ``lambda p: -p.log()`` cross entropy. The other
    arguments are those of `rjm_loss`.

    Args:
        input: Logits of shape ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        target: Class indices or probabilities.
        h: A function or module of differentiable torch operations, which acts on each element
            alone. It gets a float64 column (float32 on MPS) of probabilities strictly between 0
            and 1. Those below 1e-150 come as 1e-150, and take the slope in ``log p`` found there.
        log_space: Give ``h`` the log-probabilities, which keep their digits at both ends.
        weight: One weight a class, shape ``(C)``.
        ignore_index: A target with this value gives no loss and no gradient, and is not counted.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: In [0, 1].

    Returns:
        The loss. It is float32, or float64 for float64 logits.

    Raises:
        IndexError: A target on the CPU is out of range. On a GPU or compiled, its row is NaN.

    Example:
        >>> custom_loss(torch.zeros(1, 4), torch.tensor([2]), lambda p: (1 - p) ** 2)
        tensor(0.5625)
    """
    options = _check_options(h, log_space, ignore_index, reduction, label_smoothing)
    if compat.is_dtensor(input):
        raise TypeError("input must not be a DTensor here: pass input.full_tensor()")
    tensors = checks.name_tensors(input, target, weight, None)
    # As for backend="torch", a compiler or an exporter gets ordinary operations.
    route = dispatch.forward_route("logits", tensors, "torch")
    options = read_tensors(options, input, traced=torch.compiler.is_dynamo_compiling())
    problem, positions = checks.check_problem(tensors, options)
    checks.check_classes("input", problem.logits.shape[1], empty_batch=False)
    formula.check_targets(problem)
    loss = _evaluate(problem, route, h, log_space)
    return loss if options.reduce else loss.reshape(positions)


class CustomLoss(compat.WeightedLoss):
    """The loss ``sum(weight * y * h(p))`` for your own ``h``, on logits.

    `custom_loss` has the details. Each argument is an attribute that may be changed between calls.
    ``weight`` is a buffer, and an ``h`` that is a module brings its parameters along.

    Args:
        h: A function or module of differentiable torch operations, which acts on each probability.
        log_space: Give ``h`` the log-probabilities, which keep their digits at both ends.
        weight: One weight a class, shape ``(C)``.
        ignore_index: A target with this value gives no loss and no gradient, and is not counted.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
        label_smoothing: In [0, 1].

    Shape:
        - Input: ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        - Target: the input's shape without ``C`` for class indices, or with it for probabilities.
        - Output: a scalar, or the input's shape without ``C`` for ``reduction="none"``.

    Example:
        >>> focal = CustomLoss(lambda log_p: -log_p.expm1().square() * log_p, log_space=True)
        >>> focal(torch.zeros(1, 2), torch.tensor([0]))
        tensor(0.1733)
    """

    def __init__(
        self,
        h: Callable[[Tensor], Tensor],
        *,
        log_space: bool = False,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, None, None, reduction)
        options = _check_options(h, log_space, ignore_index, reduction, label_smoothing)
        self.h, self.log_space = h, log_space
        self.ignore_index, self.label_smoothing = options.ignore_index, options.label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Return the loss."""
        return custom_loss(
            input,
            target,
            self.h,
            log_space=self.log_space,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
