"""The coherence penalty, against the N x N matrix of products in float64."""

import pickle

import pytest
import torch

from rjm_fast import CoherencePenalty, coherence_penalty

from .reference import assert_close
from .samples import DTYPES


def check(features, strength=1.0, reduction="sum", function=coherence_penalty):
    exact = features.double().reshape(len(features), -1).detach().requires_grad_()
    pairs = (exact @ exact.T)[~torch.eye(len(exact), dtype=torch.bool)]
    expected = float(strength) * getattr(pairs, reduction)()
    expected.backward()
    features = features.detach().requires_grad_()
    penalty = function(features, strength, reduction=reduction)
    penalty.backward()
    assert penalty.dtype is torch.promote_types(features.dtype, torch.float32)
    assert_close(penalty, expected)
    for row, exact_row in zip(features.grad, exact.grad, strict=True):
        assert_close(row.flatten(), exact_row, "gradient")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 3), (5,), (33, 17), (6, 3, 4, 5)], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_value_and_gradient(dtype, shape, reduction):
    check((torch.randn(shape) + 0.5).to(dtype), 0.3, reduction)


def test_near_orthogonal_features_keep_their_digits():
    check(100 * torch.eye(16) + 1e-6 * torch.rand(16, 16))
    assert coherence_penalty(torch.diag(1e4 * torch.rand(16))) == 0


def test_one_large_sample_does_not_swamp_its_own_gradient():
    features = torch.rand(5, 8)
    features[2] *= 1e8
    check(features)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_beyond_float16_under_autocast(dtype):
    with torch.autocast("cpu", dtype):
        check((6e4 * torch.rand(40, 8)).to(dtype), 1e-5)
        check(6e4 * torch.rand(40, 8), 1e-5)


@pytest.mark.parametrize("samples", [0, 1])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_no_pairs_give_zero(samples, reduction):
    features = torch.full((samples, 2, 3), torch.inf, requires_grad=True)
    penalty = coherence_penalty(features, reduction=reduction)
    penalty.backward()
    assert penalty == 0
    assert torch.equal(features.grad, torch.zeros_like(features))


def test_higher_derivatives_and_transforms():
    features = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        coherence_penalty, features, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(coherence_penalty, features)


def test_compiled_with_any_batch_size():
    compiled = torch.compile(coherence_penalty, fullgraph=True, dynamic=True, backend="aot_eager")
    for samples in (5, 9):
        check(torch.rand(samples, 4), torch.tensor(0.1 * samples), "mean", compiled)


def test_the_module():
    features, strength = torch.ones(4, 3), torch.tensor(0.5)
    module = CoherencePenalty(strength, reduction="mean")
    assert pickle.loads(pickle.dumps(module))(features) == 1.5
    strength.fill_(2.0)
    assert module(features) == 6
    assert repr(CoherencePenalty(2)) == "CoherencePenalty(strength=2.0, reduction='sum')"
    with pytest.raises(ValueError, match="strength must be finite"):
        CoherencePenalty(-1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"features": [1.0]}, TypeError, "features must be a tensor"),
        ({"features": torch.ones(2, 2).long()}, TypeError, "features must be float16.*int64"),
        ({"features": torch.ones(())}, ValueError, r"shape \(N, ...\), got a 0-d"),
        ({"strength": torch.nan}, ValueError, "strength must be finite and at least 0, got nan"),
        ({"strength": "1"}, TypeError, "strength must be a number"),
        ({"strength": torch.ones(2)}, ValueError, "strength must be a number or a real 0-d"),
        ({"reduction": "none"}, ValueError, "'sum' or 'mean', got 'none'"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        coherence_penalty(**{"features": torch.ones(2, 2), **changes})
