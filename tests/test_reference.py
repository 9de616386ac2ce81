"""The reference is only worth something if it is right, and if its check can fail."""

import pytest
import torch
import torch.nn.functional as F

from .reference import assert_close, expect
from .samples import make_case


@pytest.mark.parametrize("shape", [(7,), (9, 5), (2, 5, 3, 4)], ids=str)
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_with_minus_log_it_is_cross_entropy(shape, probabilities, reduction):
    wanted = {"weight": True, "label_smoothing": 0.2, "probabilities": probabilities}
    logits, target, options = make_case(shape, torch.float64, {**wanted, "reduction": reduction})
    expected = expect(logits, target, h=lambda log_p, *_: -log_p, **options)
    loss = F.cross_entropy(logits.requires_grad_(), target, **options)
    loss.sum().backward()
    assert_close(loss, expected.loss)
    assert_close(logits.grad, expected.grad)


def test_a_worked_value():
    expected = expect(torch.tensor([[0.25, 0.75]], dtype=torch.float64).log(), torch.tensor([0]))
    assert expected.loss.item() == pytest.approx(0.5, rel=1e-14)
    assert expected.grad[0].tolist() == pytest.approx([-0.1875, 0.1875], rel=1e-14)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [0.0, 1.02, torch.nan])
def test_tiny_wrong_values_do_not_pass(dtype, factor):
    tiny = torch.rand(50, dtype=torch.float64) * 1e-20
    with pytest.raises(AssertionError):
        assert_close((tiny * factor).to(dtype), tiny)
