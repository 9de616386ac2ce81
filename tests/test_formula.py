"""The differentiable formula, which serves what the kernels cannot, against float64."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import rjm_fast

from .reference import assert_close, expect
from .samples import MAIN_SHAPES, OPTIONS, make_case


def by_formula(logits, target, **options):
    def loss(values):
        value, stats = rjm_fast.rjm_loss(values, target, return_stats=True, **options)
        return value.sum(), (value, *stats)

    grad, (value, nll, prediction) = torch.func.grad(loss, has_aux=True)(logits)
    return value, grad, nll, prediction


def check(logits, target, **options):
    *values, prediction = by_formula(logits, target, **options)
    expected = expect(logits, target, **options)
    for value, exact in zip(values, expected, strict=False):
        assert_close(value, exact)
    assert torch.equal(prediction, expected.prediction)


@pytest.mark.parametrize("shape", [(7,), *MAIN_SHAPES], ids=str)
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_options(shape, name, dtype):
    logits, target, options = make_case(shape, dtype, OPTIONS[name])
    check(logits, target, **options)


@pytest.mark.parametrize("margin", [-120.0, 21.0])
def test_extreme_rows_keep_their_digits(margin):
    target = torch.arange(6)
    check(torch.randn(6, 6).round() + margin * torch.eye(6), target)


def test_saturated_softcap():
    check(10 * torch.randn(4, 9) - 150, torch.arange(4), softcap=30.0)


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"ce_weight": 0.1, "softcap": 9.0}])
def test_masked_classes_and_ignored_rows(options):
    logits, target = torch.randn(4, 6), torch.tensor([0, -100, 2, -100])
    logits[:, 5], logits[1], logits[3] = -torch.inf, torch.nan, -torch.inf
    loss, grad, *_ = by_formula(logits, target, **options)
    assert_close(loss, expect(logits, target, **options).loss)
    assert_close(grad, expect(logits, target, **options).grad)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_row_without_a_distribution_gives_nan(poison):
    assert by_formula(torch.full((1, 3), poison), torch.tensor([0]))[0].isnan()


def test_nothing_counted():
    loss, grad, *_ = by_formula(torch.randn(3, 4), torch.arange(3), weight=torch.zeros(4), z_loss=1)
    assert loss.isnan()
    assert not grad.any()


@pytest.mark.parametrize("shape", [(0, 3), (0, 0)], ids=str)
def test_an_empty_batch(shape):
    step = torch.func.grad_and_value(rjm_fast.rjm_loss)
    grad, loss = step(torch.empty(shape), torch.empty(0, dtype=torch.long), reduction="sum")
    assert (grad.shape, loss) == (shape, 0)


def test_a_bad_target_raises():
    logits, target = torch.randn(2, 4), torch.tensor([1, 4])
    with pytest.raises(IndexError, match="target 4"):
        by_formula(logits, target)
    with pytest.raises(IndexError, match="target 4"):
        torch.func.vmap(rjm_fast.rjm_loss)(logits, target.int())


def test_a_subclass_without_storage_never_reaches_a_kernel():
    (first, target, _), second = make_case((7, 5)), torch.randn(7, 5)
    logits = TwoTensor(first, second).requires_grad_()
    rjm_fast.rjm_loss(logits, target, inplace_backward=True).backward()
    _, stepped = rjm_fast.rjm_loss_and_grad(logits, target)
    for grad in (logits.grad, stepped):
        assert_close(grad.a, expect(first, target).grad)
        assert_close(grad.b, expect(second, target).grad)
    with pytest.raises(RuntimeError, match="'cpu' cannot read a TwoTensor"):
        rjm_fast.rjm_loss(logits, target, backend="cpu")


def test_lazily_negated_and_zero_tensors():
    logits, target, _ = make_case((7, 5))
    assert_close(rjm_fast.rjm_loss(torch._neg_view(logits), target), expect(-logits, target).loss)
    zeros = torch._efficientzerotensor((7, 5))
    assert_close(rjm_fast.rjm_loss(zeros, target), expect(torch.zeros(7, 5), target).loss)


def test_meta_tensors():
    logits = torch.empty(7, 5, 3, device="meta", dtype=torch.bfloat16, requires_grad=True)
    target = torch.empty(7, 3, device="meta", dtype=torch.long)
    loss = rjm_fast.rjm_loss(logits, target, reduction="none")
    loss.sum().backward()
    assert (loss.shape, loss.dtype, logits.grad.shape) == ((7, 3), torch.float32, (7, 5, 3))
