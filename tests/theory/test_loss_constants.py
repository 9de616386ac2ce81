"""The constants are the numerical maxima of the real losses."""

import math

import pytest
import torch
import torch.nn.functional as F

import rjm_fast
from rjm_fast.theory import loss_constants

LOSSES = {"rjm": rjm_fast.rjm_loss, "cross_entropy": F.cross_entropy}


def losses_and_slopes(loss, probabilities, with_respect_to):
    point = probabilities.log() if with_respect_to == "logits" else probabilities.clone()
    point.requires_grad_()
    if with_respect_to == "logits":
        values = LOSSES[loss](point, torch.zeros(len(point), dtype=torch.int64), reduction="none")
    else:
        values = 1 - point[:, 0].sqrt() if loss == "rjm" else -point[:, 0].log()
    return values.detach(), torch.autograd.grad(values.sum(), point)[0].norm(dim=1)


@pytest.mark.parametrize("p_min", [1e-6, 0.1, 0.6])
@pytest.mark.parametrize("with_respect_to", ["logits", "probabilities"])
@pytest.mark.parametrize("loss", LOSSES)
def test_constants_are_reached_and_not_exceeded(loss, with_respect_to, p_min):
    target = torch.linspace(p_min, 1 - 1e-9, 5001, dtype=torch.float64)[:, None]
    spread_rivals = (3 * torch.randn(len(target), 4, dtype=torch.float64)).softmax(1)
    one_rival = torch.tensor([50.0, 0, 0, 0], dtype=torch.float64).softmax(0)
    probabilities = torch.cat(
        [torch.cat([target, (1 - target) * rivals], 1) for rivals in (spread_rivals, one_rival)]
    )
    values, slopes = losses_and_slopes(loss, probabilities, with_respect_to)
    constants = loss_constants(loss, with_respect_to=with_respect_to, p_min=p_min)
    assert constants.lipschitz == pytest.approx(slopes.max().item(), rel=1e-7)
    assert constants.maximum == pytest.approx(values.max().item(), rel=1e-12)


@pytest.mark.parametrize(
    ("loss", "with_respect_to", "expected"),
    [
        ("rjm", "logits", (math.sqrt(2 / 27), 1)),
        ("rjm", "probabilities", (math.inf, 1)),
        ("cross_entropy", "logits", (math.sqrt(2), math.inf)),
        ("cross_entropy", "probabilities", (math.inf, math.inf)),
    ],
)
def test_without_a_floor(loss, with_respect_to, expected):
    assert loss_constants(loss, with_respect_to=with_respect_to) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"loss": "ce"}, ValueError, "loss must be 'rjm' or 'cross_entropy', got 'ce'"),
        ({"with_respect_to": "weights"}, ValueError, "with_respect_to must be 'logits' or"),
        ({"p_min": 1}, ValueError, r"p_min must be in \[0, 1\)"),
        ({"p_min": -0.1}, ValueError, "p_min must be in"),
        ({"p_min": math.nan}, ValueError, "p_min must be in"),
        ({"p_min": "0.1"}, TypeError, "p_min must be a number"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        loss_constants(**{"loss": "rjm", "with_respect_to": "logits", **change})
