"""The loss ``sum(y * h(p))`` for the user's own ``h``: Lemma 1 of Lashkari and Gheibi."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import compat
from .._base.checks import describe, given
from .._base.layout import Layout, widest_dtype
from .._losses import counting
from .._losses.problem import Problem
from .._losses.rjm import Rjm
from .._ops import routes
from .._ops.form import Call
from .._ops.options import TABLE, checked, keep_tensors, read_tensors
from . import calls
from .docstrings import documented
from .rjm import cross_entropy

# h's argument stays between 1 / limit and limit in size. The limit's square is finite, so the first
# two derivatives of a logarithm or a root are too.
_LIMITS = {torch.float64: 1e150, torch.float32: 1e18}


def check_function(h: Any, log_space: Any) -> None:
    if not callable(h):
        raise TypeError(f"h must be a function or a module, got {describe(h)}")
    if not isinstance(log_space, bool):
        raise TypeError(f"log_space must be True or False, got {describe(log_space)}")


def _argument_of_h(log_p: Tensor, masked: Tensor, log_space: bool) -> Tensor:
    """Return p or log p, kept off both ends of its range, where h may be singular."""
    wide = widest_dtype(log_p.device)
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
    silent: Tensor | None  # the rows that give no gradient


def _terms_by_formula(problem: Problem[Rjm]) -> _Terms:
    loss, (logits, silent) = problem.loss, problem.silenced()
    softmax = loss.softmax(logits)
    log_p, masked, shares = softmax.log_p, softmax.masked, loss.class_shares(logits, silent)
    if not loss.is_soft():
        index = loss.target.unsqueeze(1).clamp(0, log_p.shape[1] - 1)
        log_p, masked, shares = (each.gather(1, index) for each in (log_p, masked, shares))
    return _Terms(log_p, masked, shares, 0 * softmax.logsumexp.detach(), silent)


def _terms_by_kernel(problem: Problem[Rjm]) -> _Terms:
    loss, silent = problem.loss, problem.silent(problem.active())
    assert silent is not None
    target = loss.target.masked_fill(silent, loss.ignore_index)
    # Backward needs a tensor of this size anyway, and the caller stays free to change the logits.
    logits, ignore_index = problem.logits.clone(), loss.ignore_index
    nll = cross_entropy(
        logits, target, ignore_index=ignore_index, reduction="none", inplace_backward=True
    )
    shares = counting.shares(target, loss.weight, ignore_index, nll.dtype)
    undefined = torch.zeros_like(nll).masked_fill(nll.isnan(), torch.nan)
    log_p = -nll.unsqueeze(1)
    return _Terms(log_p, log_p.isinf(), shares.unsqueeze(1), undefined, silent)


def _evaluate(
    problem: Problem[Rjm], route: routes.Route, h: Callable[[Tensor], Tensor], log_space: bool
) -> Tensor:
    by_formula = problem.loss.is_soft() or route == routes.FORMULA
    log_p, masked, shares, undefined, silent = (
        _terms_by_formula(problem) if by_formula else _terms_by_kernel(problem)
    )
    # h may overflow at a class with no share, so it gets p = 1/2 there. Not so if the shares may be
    # differentiated: their gradient is the true h.
    if not (shares.requires_grad or compat.is_transformed((shares,))):
        log_p, masked = log_p.masked_fill(shares == 0, -math.log(2)), masked & (shares != 0)
    terms = shares * _apply(h, _argument_of_h(log_p, masked, log_space))
    return problem.reduce(problem.weigh(terms.sum(1).to(shares.dtype) + undefined, silent))


@documented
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

    ``lambda p: 1 - p.sqrt()`` gives RJM and ``lambda p: -p.log()`` cross entropy.

    Args:
        input: Logits of shape ``(C)``, ``(N, C)`` or ``(N, C, d1, ...)``.
        target: Class indices or probabilities.
        h: A function or module of differentiable torch operations, which acts on each element
            alone. It gets a float64 column (float32 on MPS) of probabilities strictly between 0
            and 1. Those below 1e-150 come as 1e-150, and take the slope in ``log p`` found there.
        log_space: Give ``h`` the log-probabilities, which keep their digits at both ends.

    Returns:
        The loss. It is float32, or float64 for float64 logits.

    Raises:
        IndexError: A target on the CPU is out of range. On a GPU or compiled, its row is NaN.

    Example:
        >>> custom_loss(torch.zeros(1, 4), torch.tensor([2]), lambda p: (1 - p) ** 2)
        tensor(0.5625)
    """
    check_function(h, log_space)
    options = {name: TABLE[name].default for name in Rjm.options}
    options |= checked(reduction, ignore_index=ignore_index, label_smoothing=label_smoothing)
    if compat.is_dtensor(input):
        raise TypeError("input must not be a DTensor here: pass input.full_tensor()")
    tensors = {"input": input, "target": target, **given(weight=weight)}
    # As for backend="torch", a compiler or an exporter gets ordinary operations.
    route = routes.forward_route("logits", tensors, "torch", ["input"])
    if torch.compiler.is_dynamo_compiling():
        options = keep_tensors(options, input)
    else:
        options = read_tensors(options, input.device)
    problem: Any = calls.RJM.form.problem(Call(options, "torch"), tensors)
    if problem.logits.shape[1] == 0:
        raise ValueError("input must have 1 or more classes, got 0")
    problem.check_values()
    loss = _evaluate(problem, route, h, log_space)
    return loss if options["reduce"] else loss.reshape(Layout(input, 1).positions)
