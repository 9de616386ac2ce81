"""The Monte Carlo estimate against exact values."""

import math

import pytest
import torch

from rjm_fast.theory import rademacher_complexity


def test_orthogonal_features_give_the_same_norm_on_every_draw():
    features = torch.tensor([[3.0, 0], [0, 4]])
    assert rademacher_complexity(features, draws=7) == pytest.approx(5 / 2)


def test_equal_features_give_a_random_walk():
    # Four steps end at a distance of 0, 2 or 4 in 6, 8 and 2 cases of 16.
    estimate = rademacher_complexity(torch.ones(4), draws=40_000)
    assert estimate == pytest.approx(1.5 / 4, rel=4 / math.sqrt(40_000))


def test_against_every_sign_vector():
    features = torch.randn(8, 2, 3).relu()
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 8)
    exact = (signs @ features.flatten(1)).norm(dim=1).mean().item() / 8
    estimate = rademacher_complexity(features, draws=40_000)
    assert estimate == pytest.approx(exact, rel=4 / math.sqrt(40_000))


def test_draws_in_several_chunks_with_a_short_last_one():
    features = torch.zeros(2**16)
    features[5] = 2**16
    assert rademacher_complexity(features, draws=70) == 1


def test_half_precision_does_not_overflow():
    features = (60_000 * torch.eye(4)).half().requires_grad_()
    assert rademacher_complexity(features, draws=3) == pytest.approx(30_000)


def test_generator_decides_the_draws_and_spares_the_global_one():
    features, state = torch.randn(20, 3), torch.get_rng_state()
    first, again, other = (
        rademacher_complexity(features, draws=5, generator=torch.Generator().manual_seed(seed))
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"features": [1.0]}, TypeError, "features must be a tensor"),
        ({"features": torch.ones(2, dtype=torch.int64)}, TypeError, "features must be float"),
        ({"features": torch.tensor(1.0)}, ValueError, r"features must have shape \(m, ...\)"),
        ({"features": torch.ones(0, 3)}, ValueError, "not be empty"),
        ({"features": torch.tensor([math.inf])}, ValueError, "features must be finite"),
        ({"features": torch.ones(2, device="meta")}, ValueError, "meta tensor"),
        ({"draws": 0}, ValueError, "draws must be at least 1"),
        ({"generator": 0}, TypeError, "generator must be a torch.Generator"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        rademacher_complexity(**{"features": torch.ones(2), **change})
