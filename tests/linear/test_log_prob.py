"""linear_log_prob_and_entropy, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from rjm_fast import linear_log_prob_and_entropy
from rjm_fast._functional.log_prob import score_targets

from ..losses.reference import log_probabilities
from ..reference import assert_close, relative_error
from .cases import make_head

USES = {"log_prob": (0,), "entropy": (1,), "both": (0, 1)}
every_use = pytest.mark.parametrize("used", USES.values(), ids=USES)


def fused(case, function=linear_log_prob_and_entropy, **options):
    return function(case.hidden, case.matrix, case.target, linear_bias=case.bias, **options)


def unfused(case, dtype=torch.float64, logit_scale=1.0, softcap=None):
    logits, target = F.linear(*(x.to(dtype) for x in case.inputs)).double(), case.target
    log_p = log_probabilities(logits, -1, scale=logit_scale, softcap=softcap)
    chosen = log_p.gather(-1, target.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return [x * (target != -100) for x in (chosen, -(log_p.exp() * log_p).sum(-1))]


def gradients(results, case, used):
    scales = torch.linspace(-1, 2, 2 * case.target.numel(), device=case.target.device)
    total = sum((results[at] * scales.view(2, *case.target.shape)[at]).sum() for at in used)
    return torch.autograd.grad(total, [x for x in case.inputs if x.requires_grad])


def assert_right(results, case, used, **options):
    exact = unfused(case, **options)
    grads = (gradients(each, case, used) for each in (results, exact))
    for pair in (*zip(results, exact, strict=True), *zip(*grads, strict=True)):
        assert_close(*pair)


@every_use
def test_values_on_every_backend(backend, used):
    case, options = make_head(device=backend.device), {"logit_scale": 1.3, "softcap": 3.0}
    results = fused(case, backend=backend.name, max_scratch_bytes=5000, **options)
    assert_right(results, case, used, **options)
    assert results.log_prob.shape == results.entropy.shape == (3, 7) and backend.launches


@every_use
@pytest.mark.parametrize("kind", ["trained", "frozen", "few rows"])
def test_an_unused_entropy_costs_no_product(skips, products, used, kind):
    case = make_head((2, 3) if kind == "few rows" else (5, 8))
    if kind == "frozen":
        case = case._replace(matrix=case.matrix.detach(), bias=case.bias.detach())
    assert_right(fused(case), case, used)
    rows = int((case.target != -100).sum()) if skips else case.target.numel()
    expected = 4 if 1 in used else {"trained": 4, "frozen": 2, "few rows": 3}[kind]
    assert sum(products) == expected * rows * case.matrix.numel()


def test_ignored_rows_give_zeros_whatever_they_hold_and_get(skips):
    case = make_head((21,))
    ignored = case.target == -100
    hidden = case.hidden.detach().masked_fill(ignored[:, None], torch.nan).requires_grad_()
    results, exact = fused(case._replace(hidden=hidden)), unfused(case)
    scale = torch.ones(21).masked_fill(ignored, torch.inf)
    grads = torch.autograd.grad(results, (hidden, case.matrix), (scale, scale))
    exact_grads = torch.autograd.grad(sum(exact).sum(), case.inputs[:2])
    for pair in zip((*results, *grads), (*exact, *exact_grads), strict=True):
        assert_close(*pair)


def test_the_predictions_for_trainers(skips):
    case = make_head()
    *results, prediction = fused(case, score_targets, with_prediction=True, max_scratch_bytes=2000)
    assert_right(results, case, (0, 1))
    counted = case.target != -100
    assert torch.equal(prediction[counted], F.linear(*case.inputs).argmax(-1)[counted])


def test_autocast_is_as_good_as_unfused():
    case = make_head((64,), 16, 300)
    with torch.autocast("cpu", torch.bfloat16):
        results = fused(case, max_scratch_bytes=30_000)
    every = results, unfused(case, torch.bfloat16), unfused(case)
    for ours, plain, exact in zip(*(gradients(x, case, (0, 1)) for x in every), strict=True):
        assert 1e-5 < relative_error(ours, exact) <= 2 * relative_error(plain, exact)


@every_use
def test_compiled_checkpointed_and_transformed(used):
    case = make_head((2, 3))
    torch.compiler.reset()

    def used_results():
        return [x if at in used else x.detach() for at, x in enumerate(fused(case))]

    assert_right(torch.compile(used_results, backend="aot_eager", fullgraph=True)(), case, used)
    assert_right(checkpoint(used_results, use_reentrant=False), case, used)
    by_func = torch.func.grad(lambda x: fused(case._replace(hidden=x))[used[-1]].sum())(case.hidden)
    assert_close(by_func, torch.autograd.grad(unfused(case)[used[-1]].sum(), case.hidden)[0])


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        (torch.ones(3, 7, 50), TypeError, "target must hold class indices"),
        (torch.zeros(21).long(), ValueError, r"target must have .*\(3, 7\)"),
        (torch.full((3, 7), 50), IndexError, "target 50 .* 50 classes"),
    ],
)
def test_bad_targets_are_named(target, error, message):
    with pytest.raises(error, match=message):
        fused(make_head()._replace(target=target))
