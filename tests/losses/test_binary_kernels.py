"""The binary loss's kernels of every backend, launched directly and held to float64."""

import pytest
import torch

import rjm_fast
from rjm_fast._backends.interface import Launch
from rjm_fast._base.layout import real_dtype
from rjm_fast._losses.binary import Binary
from rjm_fast._losses.loss import Result
from rjm_fast._losses.problem import Problem
from rjm_fast._losses.weighting import Weighting

from ..problems import reweighted, run_backward
from ..reference import assert_close
from ..samples import DTYPES
from ..subjects.subject import assert_same
from . import reference
from .layouts import layouts
from .reference import binary


def problem_of(kernel, z, y, weight=None, pos_weight=None, reduce=True):
    z, y, weight, pos_weight = (
        x if x is None else x.to(kernel.device) for x in (z, y, weight, pos_weight)
    )
    weighting = Weighting(reduce, float(z.numel()) if reduce else 1.0)
    return Problem(Binary(y, weight, pos_weight), z, weighting)


def step(kernel, problem, grad_output=0.75):
    z = problem.logits
    loss = z.new_empty(() if problem.weighting.reduce else z.shape, dtype=real_dtype(z.dtype))
    grad = torch.empty_like(z)
    if isinstance(grad_output, torch.Tensor):
        grad_output = grad_output.to(loss)
    kernel.backend.run(Launch(reweighted(problem, grad_output=grad_output), Result(loss), grad))
    return loss.cpu(), grad.cpu()


def check(kernel, z, y, weight=None, pos_weight=None, grad_output=0.75):
    """A grad_output for each logit asks for unreduced losses."""
    reduce = not isinstance(grad_output, torch.Tensor)
    loss, grad = step(kernel, problem_of(kernel, z, y, weight, pos_weight, reduce), grad_output)
    losses, slopes = reference.binary(z, y, weight, pos_weight)
    assert_close(loss, losses.mean() if reduce else losses, "loss")
    assert_close(grad, slopes * grad_output / (z.numel() if reduce else 1), "gradient")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values(kernel, dtype):
    z, y = (3 * torch.randn(33, 1003)).to(dtype), torch.rand(33, 1003).to(dtype)
    check(kernel, z, y, grad_output=1000.0)
    check(kernel, z[:3], y[:3].round(), grad_output=torch.rand(3, 1003))


@pytest.mark.parametrize(
    ("shape", "weight", "pos_weight"),
    [((), (), ()), ((170, 7), (170, 1), (7,)), ((3, 5, 9, 11), (9, 11), (5, 1, 1))],
    ids=str,
)
def test_weights_broadcast(kernel, shape, weight, pos_weight):
    weights = 3 * torch.rand(weight), 3 * torch.rand(pos_weight)
    check(kernel, 3 * torch.randn(shape), torch.rand(shape), *weights)


def test_each_tensor_has_a_dtype_of_its_own(kernel):
    z, y, weight = torch.randn(9, 70), torch.rand(9, 70), torch.rand(9, 70)
    check(kernel, z, y.half(), weight > 0.5, torch.randint(200, (70,), dtype=torch.uint8))
    check(kernel, z.bfloat16(), y.double(), weight.half(), weight[0].double())
    check(kernel, z.double(), y.bfloat16(), weight)
    # Narrowed first, this target would be 1.
    check(kernel, torch.full((20,), 40.0), torch.full((20,), 1 - 1e-10, dtype=torch.float64))


def test_each_tensor_has_strides_of_its_own(kernel):
    z, y, weight, grad_output = torch.rand(4, 3, 37, 11)
    given = layouts(6 * z - 3), layouts(y)[::-1], layouts(weight), layouts(grad_output)[::-1]
    for logits, target, weights, grad_outputs in zip(*given, strict=True):
        check(kernel, logits, target, weights, grad_output=grad_outputs)
    check(kernel, z[:1].expand_as(z), y[:, :1].expand_as(z), grad_output=z[0, 0, 0].expand_as(z))


@pytest.mark.parametrize(
    ("dtype", "far", "bound"), [(torch.float32, 80, 1e-6), (torch.float64, 700, 3e-15)], ids=str
)
def test_every_element_keeps_its_digits_in_both_tails(kernel, dtype, far, bound):
    if kernel.name in ("cpu-baseline", "cpu-sanitized-512"):
        bound *= far / 8  # with no fused multiply-add, the exponent's rounding stays
    z = torch.cat([torch.linspace(-far, far, 2001), torch.tensor([0, 2.0**-60])]).to(dtype)
    for label in (0.0, 1.0):
        y = torch.full_like(z, label)
        found = step(kernel, problem_of(kernel, z, y, reduce=False), 1.0)
        for ours, exact in zip(found, reference.binary(z, y), strict=True):
            assert (ours / exact - 1).abs().max() < bound


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_largest_infinite_and_nan_logits(kernel, dtype):
    largest = torch.finfo(dtype).max
    z = torch.tensor([[-torch.inf, -largest, largest, torch.inf, torch.nan]] * 3, dtype=dtype)
    y = torch.tensor([[0.0], [0.25], [1.0]], dtype=dtype).repeat(1, 5)
    loss, grad = step(kernel, problem_of(kernel, z, y, reduce=False), torch.ones(3, 5))
    assert loss[:, :4].tolist() == [[0, 0, 1, 1], [0.25, 0.25, 0.75, 0.75], [1, 1, 0, 0]]
    assert not grad[:, :4].any() and loss[:, 4].isnan().all() and grad[:, 4].isnan().all()


def test_every_stage_gives_the_same_bits(kernel):
    problem = problem_of(kernel, torch.randn(33, 1003), torch.rand(33, 1003))
    (loss, grad), logits = step(kernel, problem, 0.3), problem.logits
    again, written, scale = logits.new_empty(()), torch.zeros_like(logits), logits.new_tensor(0.3)
    kernel.backend.run(Launch(problem, Result(again)))
    assert_same(again.cpu(), loss)
    if kernel.backend.skips_right_guess:
        run_backward(kernel.backend, problem, None, None, written, scale, guess=float(scale))
        assert not written.any()
    run_backward(kernel.backend, problem, None, None, written, scale, guess=0.5)
    assert_same(written.cpu(), grad)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64], ids=str)
def test_labels_may_be_integers_or_booleans(kernel, dtype):
    logits, labels = torch.randn(5, 67), torch.randint(2, (5, 67))
    leaf, target = logits.to(kernel.device).requires_grad_(), labels.to(kernel.device, dtype)
    loss = rjm_fast.binary_rjm_loss_with_logits(leaf, target, reduction="sum", backend=kernel.name)
    exact, slopes = binary(logits, labels)
    assert_close(loss, exact.sum())
    assert_close(torch.autograd.grad(loss, leaf)[0], slopes)
