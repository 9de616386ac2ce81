"""The multi-label loss, against closed forms in float64 and torch's binary cross entropy."""

import copy
import functools
import pickle
from decimal import Decimal, localcontext

import pytest
import torch
import torch.nn.functional as F

from rjm_fast import BinaryRJMLoss, binary_rjm_loss_with_logits, rjm_loss

from ..reference import assert_close
from ..samples import DTYPES
from .reference import binary as closed_form


def check(z, y, reduction="mean", function=binary_rjm_loss_with_logits, **weights):
    z = z.detach().requires_grad_()
    loss = function(z, y, reduction=reduction, **weights)
    grad_output = 1 + torch.rand_like(loss)
    loss.backward(grad_output)
    exact, slope = closed_form(z, y, **weights)
    assert loss.dtype is torch.promote_types(z.dtype, torch.float32)
    assert_close(loss, exact if reduction == "none" else getattr(exact, reduction)())
    assert_close(
        z.grad, slope * grad_output.cpu() / (z.numel() if reduction == "mean" else 1), "gradient"
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_value_and_gradient(backend, reduction):
    function = functools.partial(binary_rjm_loss_with_logits, backend=backend.name)
    with torch.device(backend.device):
        for dtype in DTYPES:
            z, y = (3 * torch.randn(7, 5)).to(dtype), torch.rand(7, 5).to(dtype)
            check(z, y, reduction, function, weight=torch.rand(7, 1), pos_weight=torch.rand(5))
        check(torch.randn(()), torch.rand(()), reduction, function)
        check(torch.randn(2, 3, 4).mT, torch.rand(2, 4, 3), reduction, function)


def test_only_the_results_are_as_large_as_the_logits():
    z, y = torch.randn(64, 300, requires_grad=True), torch.rand(64, 300)
    weights = {"weight": torch.arange(64).view(-1, 1).expand_as(z), "pos_weight": torch.rand(300)}
    for reduction, allocations in (("mean", 1), ("none", 2)):
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = binary_rjm_loss_with_logits(z, y, reduction=reduction, **weights)
            torch.autograd.grad(loss.sum(), z)
        large = [x for x in profile.events() if x.self_cpu_memory_usage >= z.nbytes]
        assert len(large) == allocations
    check(z, y, **weights)


@pytest.mark.parametrize("label", [0.0, 1.0])
@pytest.mark.parametrize(("dtype", "far"), [(torch.float32, 80.0), (torch.float64, 700.0)], ids=str)
def test_each_logit_keeps_its_digits_in_two_derivatives(dtype, far, label):
    sizes = [0.0, 2.0**-60, 0.5, 5.0, 17.0, 40.0, far]
    z = torch.tensor(sizes + [-size for size in sizes], dtype=dtype, requires_grad=True)
    loss = binary_rjm_loss_with_logits(z, torch.full_like(z, label), reduction="none")
    (first,) = torch.autograd.grad(loss.sum(), z, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), z)

    def exact(logit):
        return 1 - (1 / (1 + (-logit if label else logit).exp())).sqrt()

    with localcontext() as context:
        context.prec, step = 360, Decimal("1e-12")
        for logit, *ours in zip(z.tolist(), loss, first, second, strict=True):
            low, mid, high = (exact(Decimal(logit) + k * step) for k in (-1, 0, 1))
            expected = mid, (high - low) / (2 * step), (high - 2 * mid + low) / step**2
            for value, truth in zip(ours, expected, strict=True):
                assert_close(value, torch.tensor(float(truth), dtype=torch.float64), f"at {logit}")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_largest_and_infinite_logits(dtype):
    largest = torch.finfo(dtype).max
    z = torch.tensor([[-torch.inf, -largest, largest, torch.inf]] * 3, dtype=dtype)
    y = torch.tensor([[0.0], [0.25], [1.0]]).expand(3, 4)

    def losses(logits):
        return binary_rjm_loss_with_logits(logits, y, reduction="none")

    loss, tangent = torch.func.jvp(losses, (z,), (torch.ones_like(z),))
    assert loss.tolist() == [[0, 0, 1, 1], [0.25, 0.25, 0.75, 0.75], [1, 1, 0, 0]]
    (first,) = torch.autograd.grad(losses(z.requires_grad_()).sum(), z, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), z)
    assert not (tangent.any() or first.any() or second.any())


def test_it_is_the_two_class_loss():
    z, y = torch.randn(9, dtype=torch.float64), torch.rand(9, dtype=torch.float64)
    weight = torch.tensor([1.0, 3.0])
    two = rjm_loss(torch.stack([0 * z, z], 1), torch.stack([1 - y, y], 1), weight)
    assert_close(binary_rjm_loss_with_logits(z, y, pos_weight=weight[1]), two)


def test_forms_that_torch_takes():
    z, y = torch.randn(4, 3), torch.rand(4, 3)
    check(z, y.half(), weight=y > 0.5, pos_weight=torch.tensor([1, 2, 3]))
    check(z.T, y.double().T, weight=torch.rand(4).double())
    check(torch.full((1,), 40.0), torch.tensor([1 - 1e-10], dtype=torch.float64))
    for reduction in ("mean", "sum", "none"):
        assert_close(
            binary_rjm_loss_with_logits(z[:0], y[:0], reduction=reduction),
            F.binary_cross_entropy_with_logits(z[:0], y[:0], reduction=reduction),
        )
    assert binary_rjm_loss_with_logits(z.to("meta"), y.to("meta"), pos_weight=y[0, 0]).is_meta
    with pytest.warns(UserWarning, match="reduction='sum'"):
        assert_close(binary_rjm_loss_with_logits(z, y, None, False), closed_form(z, y)[0].sum())
    with pytest.warns(UserWarning, match="reduction='none'"):
        assert BinaryRJMLoss(reduce=False)(z, y).shape == (4, 3)


def test_higher_derivatives_and_transforms():
    z, y, weight, pos_weight = torch.rand(4, 2, 3, dtype=torch.float64)
    z = (4 * z - 2).index_fill(1, torch.tensor(0), 0.0)

    def loss(z, y, weight, pos_weight):
        return binary_rjm_loss_with_logits(z, y, weight, reduction="sum", pos_weight=pos_weight)

    each = torch.func.vmap(torch.func.grad(loss))(z, y, weight, pos_weight)
    assert_close(each, closed_form(z, y, weight, pos_weight)[1])
    tensors = [tensor.clone().requires_grad_() for tensor in (z, y, weight, pos_weight)]
    assert torch.autograd.gradcheck(loss, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, tensors, fast_mode=True)


def test_the_module_takes_torchs_state_and_survives_copying():
    z, y, weight, pos_weight = torch.randn(4, 3), torch.rand(4, 3), torch.rand(4, 1), torch.rand(3)
    module = BinaryRJMLoss(torch.ones(4, 1), reduction="sum", pos_weight=torch.ones(3))
    module.load_state_dict(torch.nn.BCEWithLogitsLoss(weight, pos_weight=pos_weight).state_dict())
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(each(z, y), closed_form(z, y, weight, pos_weight)[0].sum())
    assert module.double().pos_weight.dtype is torch.float64
    assert not BinaryRJMLoss().state_dict()
    with pytest.raises(ValueError, match="reduction must be"):
        BinaryRJMLoss(reduction="avg")
    with pytest.raises(ValueError, match="backend must be"):
        BinaryRJMLoss(backend="fast")


def test_the_module_runs_on_its_backend(backend):
    z, y = torch.rand(2, 4, 3, device=backend.device)
    assert_close(BinaryRJMLoss(backend=backend.name)(z, y), closed_form(z, y)[0].mean())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.ones(4, 3).long()}, TypeError, "input must be float16.*int64"),
        ({"target": [1.0]}, TypeError, "target must be a tensor"),
        ({"target": torch.ones(4, 3).cfloat()}, TypeError, "target must be real.*complex64"),
        ({"target": torch.ones(4, 1)}, ValueError, r"input's shape, \(4, 3\), got \(4, 1\)"),
        ({"target": torch.ones(4, 3, device="meta")}, ValueError, "target must be on input's"),
        ({"weight": torch.ones(4)}, ValueError, r"^weight must broadcast .*\(4, 3\).* \(4,\)"),
        ({"weight": torch.ones(3, device="meta")}, ValueError, "weight must be on input's"),
        ({"weight": torch.ones(3) * 1j}, TypeError, "weight must be real"),
        ({"pos_weight": torch.ones(1, 4, 3)}, ValueError, "pos_weight must broadcast"),
        ({"pos_weight": 2.0}, TypeError, "pos_weight must be a tensor, got 2.0"),
        ({"reduction": "avg"}, ValueError, "'mean', 'sum' or 'none', got 'avg'"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"input": torch.ones(4, 3), "target": torch.ones(4, 3), **changes}
    with pytest.raises(error, match=message):
        binary_rjm_loss_with_logits(**arguments)
