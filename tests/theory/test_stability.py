"""Theorems 1 to 6 by hand, as printed, and against torch's optimizers."""

import math

import numpy as np
import pytest
import torch

from rjm_fast.theory import (
    Stability,
    adam_stability,
    adamw_stability,
    generalization_bound,
    generalization_error_estimate,
    sgd_stability,
)

RATES = [0.4, 0.3, 0.2, 0.1, 0.0]
SGD = {"lipschitz": 3, "learning_rates": RATES, "samples": 100}
ADAM = {**SGD, "batch_size": 10, "c": 0.25}
ADAMW = {**ADAM, "weight_decay": 0.1, "max_parameter_norm": 20}
BOUND = {"stability": Stability(0.1, 0.2, 100, 5), "maximum": 1}
ESTIMATE = {"train_loss": 0.1, "validation_loss": 0.2}
VALID = {
    sgd_stability: SGD,
    adam_stability: ADAM,
    adamw_stability: ADAMW,
    generalization_bound: BOUND,
    generalization_error_estimate: ESTIMATE,
}


def test_constants_by_hand():
    assert sgd_stability(**SGD) == pytest.approx((0.18, 7.2, 100, 5))
    assert adam_stability(**ADAM) == pytest.approx((14.4, 1.152, 100, 5))
    assert adamw_stability(**ADAMW) == pytest.approx((42, 3.36, 100, 5))


def test_adam_takes_the_largest_rate_of_a_warm_up():
    assert adam_stability(**{**ADAM, "learning_rates": RATES[::-1]}).beta == pytest.approx(14.4)


@pytest.mark.parametrize("form", [iter, np.array, torch.tensor])
def test_rates_in_any_container(form):
    assert sgd_stability(3, form(RATES), samples=np.int64(100)).beta == pytest.approx(0.18)


def test_bounds_match_the_printed_theorems():
    gamma, n, b, t, c, log = 3, 100, 10, 5, 0.25, math.log(2 / 0.01)
    sampling = 7 * math.sqrt(log / (2 * n))

    def bound(stability):
        return generalization_bound(stability, maximum=7, delta=0.01)

    terms = 2 * math.sqrt(log / t) + math.sqrt(2 * log / n) + 1 / n
    assert bound(sgd_stability(**SGD)) == pytest.approx(
        2 * gamma**2 * sum(RATES) * terms + sampling
    )

    eta = 0.4
    terms = 4 * (b * gamma / n) ** 2 * math.sqrt(t * log)
    terms += b * t * gamma**2 / n * (1 + math.sqrt(2 * n * log))
    assert bound(adam_stability(**ADAM)) == pytest.approx(2 * eta / c * terms + sampling)

    alphas, decay, adamw = [rate / eta for rate in RATES], 0.1 * eta, adamw_stability(**ADAMW)
    terms = 4 * b / n * math.sqrt(t * log) + t * math.sqrt(2 * n * log)
    printed = 2 * b / n * (eta * gamma**2 / c + gamma * decay * 20) * terms * sum(alphas) + sampling
    assert bound(adamw) == pytest.approx(printed + adamw.beta)


def test_default_confidence_is_95_percent():
    assert generalization_bound(Stability(0, 0, 2, 1), maximum=2) == pytest.approx(1.9206456)


def final_loss(optimizer_class, slopes, rates):
    """Train on losses `slope * theta`, which are convex and 1-Lipschitz; test on slope 1."""
    theta = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = optimizer_class([theta])
    for slope, rate in zip(slopes, rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        theta.grad = torch.full_like(theta, slope)
        optimizer.step()
    return theta.item()


def test_sgd_constants_are_reached_at_a_constant_rate():
    rates = [0.1] * 3
    stability = sgd_stability(1, rates, samples=2)

    def moved(slopes):
        return final_loss(torch.optim.SGD, slopes, rates) - final_loss(
            torch.optim.SGD, [1, 1, 1], rates
        )

    # One of the two samples has its slope flipped, and each step draws either.
    draws = torch.cartesian_prod(*[torch.tensor([1, -1])] * 3).tolist()
    assert np.mean([moved(slopes) for slopes in draws]) == pytest.approx(stability.beta)
    assert moved([-1, 1, -1]) == pytest.approx(stability.rho)


def swap_moves_loss_by(optimizer_class, rates):
    slopes = [1] + [0] * (len(rates) - 2) + [-1]
    first, second = (final_loss(optimizer_class, order, rates) for order in (slopes, slopes[::-1]))
    return abs(first - second)


def test_sgd_exceeds_the_printed_rho_under_decay_as_the_docs_say():
    rates = [1 / step for step in range(1, 21)]
    assert swap_moves_loss_by(torch.optim.SGD, rates) == pytest.approx(1.9)
    assert sgd_stability(1, rates, samples=20).rho == pytest.approx(0.72, abs=0.005)


def test_adam_exceeds_the_printed_rho_on_many_samples_as_the_docs_say():
    rates = [1.0, 1.0]
    assert swap_moves_loss_by(torch.optim.Adam, rates) == pytest.approx(1.89, abs=0.005)
    assert adam_stability(1, rates, samples=10**6, batch_size=1, c=1e-8).rho == pytest.approx(8e-4)


def test_smoothness_allows_the_limiting_rate():
    assert sgd_stability(**SGD, smoothness=5) == sgd_stability(**SGD)


def test_estimate():
    assert generalization_error_estimate(0.25, torch.tensor(1.0)) == 0.75
    assert generalization_error_estimate(1, 0.25) == 0.75


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        (sgd_stability, {"learning_rates": [1, 1, 2]}, ValueError, r"annealing.*rates\[2\] rises"),
        (sgd_stability, {"smoothness": 8}, ValueError, "at most 2 / smoothness, 0.25, got 0.4"),
        (sgd_stability, {"smoothness": -1}, ValueError, "smoothness must be finite"),
        (sgd_stability, {"learning_rates": 0.1}, TypeError, "one rate for each step"),
        (sgd_stability, {"learning_rates": torch.tensor(0.1)}, TypeError, "one rate for each"),
        (sgd_stability, {"learning_rates": []}, ValueError, "one rate for each step"),
        (sgd_stability, {"samples": 0}, ValueError, "samples must be at least 1"),
        (sgd_stability, {"samples": 1e4}, TypeError, "samples must be an integer"),
        (sgd_stability, {"lipschitz": math.inf}, ValueError, "lipschitz must be finite.*p_min"),
        (adam_stability, {"lipschitz": -1}, ValueError, "lipschitz must be finite and at least"),
        (adam_stability, {"learning_rates": [1, math.nan]}, ValueError, r"learning_rates\[1\]"),
        (adam_stability, {"c": 1}, ValueError, r"c must be in \(0, 1\)"),
        (adam_stability, {"batch_size": 101}, ValueError, "batch_size must be at most samples"),
        (adam_stability, {"batch_size": True}, TypeError, "batch_size must be an integer"),
        (adamw_stability, {"lipschitz": math.nan}, ValueError, "lipschitz must be finite"),
        (adamw_stability, {"c": 0}, ValueError, r"c must be in \(0, 1\)"),
        (adamw_stability, {"weight_decay": -1}, ValueError, "weight_decay must be"),
        (adamw_stability, {"max_parameter_norm": math.inf}, ValueError, "max_parameter_norm must"),
        (generalization_bound, {"maximum": math.inf}, ValueError, "maximum must be finite.*p_min"),
        (generalization_bound, {"delta": 1}, ValueError, r"delta must be in \(0, 1\)"),
        (generalization_bound, {"stability": 0.1}, TypeError, "stability must be a Stability"),
        (generalization_bound, {"stability": Stability(-1, 0, 1, 1)}, ValueError, "stability.beta"),
        (generalization_error_estimate, {"train_loss": torch.ones(3)}, TypeError, "train_loss"),
        (generalization_error_estimate, {"validation_loss": math.nan}, ValueError, "validation_"),
    ],
)
def test_conditions_are_named(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**{**VALID[function], **change})
