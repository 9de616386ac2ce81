"""`log_prob_and_entropy`: every kernel against float64, and every route through autograd."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rjm_fast
from rjm_fast._backends import records
from rjm_fast._backends.interface import Stage
from rjm_fast._losses.loss import Extras
from rjm_fast._losses.rjm import cross_entropy_times

from ..problems import problem_of, reweighted, run_backward, run_forward, run_step
from ..reference import assert_close
from ..samples import LAYOUTS, MAIN_SHAPES, SHORT_ROWS, make_case
from ..subjects.subject import assert_same

shapes = pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)


def reference(logits, target, logit_scale=1.0, softcap=None):
    """In the logits' dtype, differentiably."""
    counted = target != -100
    z = torch.where(counted[..., None], logits, 0.0)
    masked = z == -torch.inf
    x = logit_scale * z.masked_fill(masked, 0.0)
    x = x if softcap is None else softcap * torch.tanh(x / softcap)
    log_p = x.masked_fill(masked, -torch.inf).log_softmax(-1)
    log_prob = log_p.gather(-1, (target * counted).long()[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.masked_fill(masked, 0.0)).sum(-1)
    return torch.where(counted, log_prob, 0.0), torch.where(counted, entropy, 0.0)


def tokens(shape, dtype=torch.float32, device="cpu"):
    """Return a conformance case with its classes last."""
    logits, target, _ = make_case(shape, dtype, device=device)
    return logits.movedim(1, -1), target


def check(function, logits, target, used=((0,), (1,), (0, 1)), **options):
    """Hold both results to float64, and the gradient of each choice of them."""
    leaf, exact_leaf = logits.detach().requires_grad_(), logits.detach().cpu().double()
    actual = function(leaf, target, **options)
    expected = reference(exact_leaf.requires_grad_(), target.cpu(), **options)
    assert_close(actual[0], expected[0], "log_prob")
    assert_close(actual[1], expected[1], "entropy")
    weights = torch.randn(2, *target.shape).to(actual[0])
    for chosen in used:
        total = sum((actual[k] * weights[k]).sum() for k in chosen)
        exact = sum((expected[k] * weights[k].cpu()).sum() for k in chosen)
        (grad,) = torch.autograd.grad(total, leaf, retain_graph=len(used) > 1)
        assert grad.dtype == logits.dtype
        assert_close(grad, torch.autograd.grad(exact, exact_leaf, retain_graph=True)[0], chosen)


def on(driver):
    return lambda *given, **options: rjm_fast.log_prob_and_entropy(
        *given, backend=driver.name, **options
    )


@shapes
def test_ordinary_confident_and_nearly_uniform_rows(kernel, shape):
    logits, target = tokens(shape, device=kernel.device)
    check(on(kernel), logits, target, logit_scale=0.7)
    check(on(kernel), 5 + logits * 1e-4, target)
    first = torch.arange(shape[1], device=kernel.device) == 0
    check(on(kernel), logits / 4 + 24 * first, target.clamp(max=0))
    check(on(kernel), logits / 4 + 24 * first.flip(0), target.clamp(max=0))  # of another class


@pytest.mark.parametrize(
    ("shape", "dtype", "softcap"),
    [
        ((37, 10), torch.float16, 5.0),
        ((5, 1003), torch.bfloat16, None),
        ((5, 1003), torch.float32, 5.0),
        ((2, 21, 5, 7), torch.float64, 5.0),
        ((1, 70_001), torch.float32, None),
    ],
    ids=str,
)
def test_masked_classes_in_each_dtype(kernel, shape, dtype, softcap):
    logits, target = tokens(shape, dtype, kernel.device)
    logits[..., 1::3] = -torch.inf
    logits[..., 2] = torch.finfo(dtype).min
    logits[target == -100] = torch.nan
    target.view(-1)[0] = 0
    check(on(kernel), logits, target.clamp(max=0), used=[(0, 1)], softcap=softcap)


@pytest.mark.parametrize("shape", [(37, 10), SHORT_ROWS, (5, 1003), (2, 21, 35)], ids=str)
def test_the_single_step_in_place_has_the_bits_of_two_passes(kernel, shape):
    """A head differentiates its chunks this way."""
    logits, target, _ = make_case(shape, device=kernel.device)
    options = {"logit_scale": 0.7, "differentiable_entropy": True, **cross_entropy_times(-1)}
    problem = problem_of(logits, target, reduce=False, divisor=1.0, **options)
    of_log_prob, of_entropy = torch.randn(2, *target.shape, device=kernel.device)
    first, grad = (
        run_forward(kernel.backend, problem, Extras(entropy=True)),
        torch.empty_like(logits),
    )
    problem = reweighted(problem, grad_entropy=of_entropy)
    run_backward(kernel.backend, problem, first.state, None, grad, of_log_prob)
    second = run_step(kernel.backend, problem, logits, of_log_prob, Extras(entropy=True))
    assert_same((second.loss, second.entropy, logits), (first.loss, first.entropy, grad))


@pytest.mark.parametrize("layout", ["classes_last", "shifted_tokens", "unaligned"])
def test_layouts(kernel, layout):
    logits, target, _ = make_case((2, 203, 3), device=kernel.device)
    check(on(kernel), LAYOUTS[layout](logits).movedim(1, -1), target.int(), used=[(0, 1)])


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def under_autocast(function):
    return lambda *given, **options: torch.autocast(given[0].device.type, torch.bfloat16)(function)(
        *given, **options
    )


def checkpointed(function):
    return lambda *given, **options: checkpoint(function, *given, use_reentrant=False, **options)


@pytest.mark.parametrize("wrap", [compiled, under_autocast, checkpointed])
def test_routes(backend, wrap):
    logits, target = tokens((2, 11, 4), device=backend.device)
    check(on(backend), logits, target, used=[(0, 1)])  # compiled, "torch" takes the formula
    check(wrap(on(backend)), logits.contiguous(), target, used=[(0, 1)], softcap=5.0)
    check(wrap(on(backend)), logits, target, used=[(1,)], logit_scale=0.5)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_an_unused_entropy_never_reaches_the_backward_kernel(monkeypatch, wrap):
    launches, (layout, fields_of) = [], records.SOFTMAX
    watched = records.Record(layout, lambda x: launches.append(x) or fields_of(x))
    monkeypatch.setattr(records, "SOFTMAX", watched)
    logits, target = tokens((6, 131))  # enough classes that forward keeps a state
    for index in (0, 1):
        total = wrap(lambda z, k=index: rjm_fast.log_prob_and_entropy(z, target)[k].sum())
        total(logits.requires_grad_()).backward()
    assert [x.stage for x in launches] == [Stage.FORWARD, Stage.BACKWARD] * 2
    assert [x.problem.weighting.grad_entropy is not None for x in launches[1::2]] == [False, True]


def by_formula(logits, target, **options):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(logits, torch.zeros_like(logits))
        results = rjm_fast.log_prob_and_entropy(dual, target, **options)
        return [torch.autograd.forward_ad.unpack_dual(each).primal for each in results]


def test_the_formula_keeps_the_same_digits():
    logits, target = tokens((5, 1003))
    check(by_formula, 5 + logits * 1e-4, target)
    check(by_formula, logits / 4 + 24 * (torch.arange(1003) == 7), target)
    logits[:, 1::3], logits[:, 2] = -torch.inf, torch.finfo(torch.float32).min
    check(by_formula, logits, target.clamp(max=0), logit_scale=2.0)
    check(by_formula, logits, target.clamp(max=0), softcap=5.0)


def test_second_forward_mode_and_batched_derivatives():
    logits, target = tokens((2, 5, 3), torch.float64)

    def function(z):
        return tuple(rjm_fast.log_prob_and_entropy(z, target, softcap=5.0))

    leaf = logits.requires_grad_()
    assert torch.autograd.gradcheck(function, leaf, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, leaf)


def test_a_masked_target_leaves_the_entropy_and_its_gradient_finite(backend):
    logits, target = tokens((3, 7), device=backend.device)
    logits[0, 1], target[0] = -torch.inf, 1
    check(on(backend), logits, target, used=[(1,)])


@pytest.mark.parametrize("shape", [(7,), (0, 7), (2, 0, 7), (2, 3, 2, 7)], ids=str)
def test_any_number_of_positions(shape):
    target = torch.randint(7, shape[:-1])
    check(rjm_fast.log_prob_and_entropy, torch.randn(shape), target)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"input": torch.zeros(())}, ValueError, "input must have a last dimension of classes"),
        ({"input": torch.zeros(2, 7, 3)}, ValueError, r"target must have .* \(2, 7\), got"),
        ({"input": torch.zeros(2, 3, 7, dtype=torch.int64)}, TypeError, "input must be float"),
        ({"target": torch.zeros(2, 3, 7)}, TypeError, "target must hold class indices"),
        ({"target": [0, 1]}, TypeError, "target must be a tensor"),
        ({"target": torch.full((2, 3), 7)}, IndexError, "target 7 is out of bounds"),
        ({"logit_scale": 0.0}, ValueError, "logit_scale must be positive"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"backend": "fast"}, ValueError, "backend"),
    ],
)
def test_bad_input_is_named(changed, error, message):
    given = {"input": torch.zeros(2, 3, 7), "target": torch.zeros(2, 3, dtype=torch.int64)}
    with pytest.raises(error, match=message):
        rjm_fast.log_prob_and_entropy(**given | changed)
