"""The stability constants of SGD, Adam and AdamW: Theorems 1, 3 and 5 of Lashkari and Gheibi."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from .._base.checks import describe
from .._ops.options import non_negative
from ._arguments import check_count, check_fraction, check_loss_constant


class Stability(NamedTuple):
    """What the paper's theorems claim of a training run.

    Attributes:
        beta: Uniform stability: how far replacing one batch of the data moves the expected loss.
        rho: Bounded difference: how far drawing other batches at two steps moves the loss.
        samples: The size of the training set.
        steps: The number of optimizer steps.
    """

    beta: float
    rho: float
    samples: int
    steps: int


def sgd_stability(
    lipschitz: float,
    learning_rates: Iterable[float],
    *,
    samples: int,
    smoothness: float | None = None,
) -> Stability:
    """Return the constants of Theorem 1, for plain SGD on one sample a step.

    The theorem assumes a convex, smooth loss. Its `rho` can be exceeded if the rate decays.

    Args:
        lipschitz: The loss's Lipschitz constant.
        learning_rates: One rate for each step, never rising.
        samples: The size of the training set.
        smoothness: The Lipschitz constant of the gradient. If it is given, a rate above
            `2 / smoothness`, at which a step may drive two runs apart, is refused.

    Returns:
        The constants, for `generalization_bound`.
    """
    lipschitz = check_loss_constant("lipschitz", lipschitz)
    rates = _check_rates(learning_rates)
    samples = check_count("samples", samples)
    for step, (before, rate) in enumerate(itertools.pairwise(rates), start=1):
        if rate > before:
            raise ValueError(
                f"Theorem 1 needs an annealing rate, but learning_rates[{step}] rises from "
                f"{before} to {rate}"
            )
    if smoothness is not None and rates[0] * non_negative("smoothness", smoothness) > 2:
        raise ValueError(
            f"learning_rates must be at most 2 / smoothness, {2 / smoothness}, got {rates[0]}"
        )
    drift = lipschitz * lipschitz * math.fsum(rates)
    return Stability(2 * drift / samples, 4 * drift / len(rates), samples, len(rates))


def adam_stability(
    lipschitz: float, learning_rates: Iterable[float], *, samples: int, batch_size: int, c: float
) -> Stability:
    """Return the constants of Theorem 3, for Adam without weight decay.

    The theorem assumes a convex loss. Its `rho` can be exceeded on a large training set.

    Args:
        lipschitz: The loss's Lipschitz constant.
        learning_rates: One rate for each step. As in the paper, the largest stands for them all.
        samples: The size of the training set.
        batch_size: At most `samples`.
        c: The theorem's constant in (0, 1), for which the paper gives no value.

    Returns:
        The constants, for `generalization_bound`.
    """
    lipschitz = check_loss_constant("lipschitz", lipschitz)
    rates = _check_rates(learning_rates)
    drift = max(rates) * lipschitz * lipschitz / check_fraction("c", c)
    return _batch_stability(drift, samples, batch_size, len(rates))


def adamw_stability(
    lipschitz: float,
    learning_rates: Iterable[float],
    *,
    samples: int,
    batch_size: int,
    c: float,
    weight_decay: float,
    max_parameter_norm: float,
) -> Stability:
    """Return the constants of Theorem 5, for AdamW.

    What `adam_stability` says of the assumptions and of `rho` holds here too.

    Args:
        lipschitz: The loss's Lipschitz constant.
        learning_rates: One rate for each step: the paper's `alpha_t * eta`.
        samples: The size of the training set.
        batch_size: At most `samples`.
        c: The theorem's constant in (0, 1), for which the paper gives no value.
        weight_decay: As `torch.optim.AdamW` takes it: the paper's `lambda / eta`.
        max_parameter_norm: A bound on the Euclidean norm of all parameters together.

    Returns:
        The constants, for `generalization_bound`.
    """
    lipschitz = check_loss_constant("lipschitz", lipschitz)
    rates = _check_rates(learning_rates)
    decay = non_negative("weight_decay", weight_decay)
    radius = non_negative("max_parameter_norm", max_parameter_norm)
    drift = math.fsum(rates) * lipschitz * (lipschitz / check_fraction("c", c) + decay * radius)
    return _batch_stability(drift, samples, batch_size, len(rates))


def _batch_stability(drift: float, samples: int, batch_size: int, steps: int) -> Stability:
    """The form that Theorems 3 and 5 share."""
    samples, batch_size = check_count("samples", samples), check_count("batch_size", batch_size)
    if batch_size > samples:
        raise ValueError(f"batch_size must be at most samples, {samples}, got {batch_size}")
    share = batch_size / samples
    return Stability(2 * share * steps * drift, 8 * share**2 * drift, samples, steps)


def _check_rates(learning_rates: Iterable[float]) -> list[float]:
    try:
        given = iter(learning_rates)
    except TypeError:
        raise TypeError(
            "learning_rates must hold one rate for each step, such as [1e-3] * steps, "
            f"got {describe(learning_rates)}"
        ) from None
    rates = [non_negative(f"learning_rates[{step}]", rate) for step, rate in enumerate(given)]
    if not rates:
        raise ValueError("learning_rates must hold one rate for each step, got none")
    return rates
