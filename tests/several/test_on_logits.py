"""Log-probabilities at several ids and top-k distillation, on every backend."""

import functools

import pytest
import torch

from rjm_fast import log_prob_and_entropy, topk_distillation_loss

from ..reference import assert_close
from . import reference
from .reference import assert_matches, slots, teacher

SCALES = [{}, {"logit_scale": 0.7, "softcap": 4.0}]


def logits_for(kernel, shape, dtype=torch.float32):
    logits = 2 * torch.randn(shape)
    return logits.to(kernel.device, dtype)


def check_log_probs(kernel, logits, target, view=lambda x: x, **options):
    def ours(values):
        ids = target.to(kernel.device)
        return tuple(log_prob_and_entropy(view(values), ids, backend=kernel.name, **options))

    exact = functools.partial(reference.log_probs_and_entropy, target=target, **options)
    assert_matches(ours, lambda values: exact(view(values)), [logits])


def check_distillation(kernel, logits, log_probs, ids, **options):
    def ours(values):
        moved = {k: v.to(kernel.device) if torch.is_tensor(v) else v for k, v in options.items()}
        cache = log_probs.to(kernel.device), ids.to(kernel.device)
        return topk_distillation_loss(values, *cache, backend=kernel.name, **moved)

    assert_matches(
        ours, lambda x: reference.topk_distillation(x, log_probs, ids, **options), [logits]
    )


@pytest.mark.parametrize("scales", SCALES, ids=["plain", "capped"])
def test_log_probs_with_repeated_and_unused_ids(kernel, scales):
    logits, target = logits_for(kernel, (6, 301)), slots((6,), 4, 300)
    logits[:, 300] = -torch.inf
    check_log_probs(kernel, logits, target, **scales)


def test_distillation_with_unused_slots_and_weights(kernel):
    weights, mask = torch.tensor([1, 2, 0, -1, 0.5, 3]), torch.arange(6) != 4
    logits, (log_probs, ids) = logits_for(kernel, (6, 301)), teacher((6,), 4, 301)
    ids[4] = 999  # a row that is masked may hold anything
    check_distillation(kernel, logits, log_probs, ids, q=0.5, mask=mask, sample_weight=weights)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dtypes(backend, dtype):
    logits = logits_for(backend, (2, 3, 50), dtype)
    check_log_probs(backend, logits, slots((2, 3), 4, 50).int())
    log_probs, ids = teacher((2, 3), 4, 50)
    check_distillation(backend, logits, log_probs.half(), ids.short(), reduction="none")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"q": 1.0, "reduction": "sum"},
        {"q": 0.2, "normalizer": 3.0, **SCALES[1]},
        {"jsd_beta": 0.3, "reduction": "none"},
    ],
    ids=str,
)
def test_each_divergence(backend, options):
    check_distillation(backend, logits_for(backend, (6, 40)), *teacher((6,), 5, 40), **options)


def test_sliced_logits_a_single_row_and_no_rows(backend):
    logits = logits_for(backend, (2, 4, 30))
    check_log_probs(backend, logits, slots((2, 3), 2, 30), view=lambda x: x[:, :-1])
    check_log_probs(backend, logits[0, 0], torch.tensor([3, 7, 3]))
    check_log_probs(backend, logits[0, :0], torch.zeros(0, 2, dtype=torch.int64))


def test_a_student_that_is_sure_of_the_teachers_top_class(backend):
    """Its rest is 1e-9, which 1 - sum(p) would lose."""
    logits, (log_probs, ids) = logits_for(backend, (4, 40)), teacher((4,), 3, 40)
    ids, log_probs = ids.abs() % 13 + torch.tensor([0, 13, 26]), log_probs.nan_to_num(-9.0)
    logits = logits.scatter(1, ids[:, :1].to(backend.device), 26.0)
    for q in (0.0, 1.0):
        check_distillation(backend, logits, log_probs, ids, q=q)
    log_p, _ = log_prob_and_entropy(logits, ids.to(backend.device), backend=backend.name)
    others = logits.cpu().double().sub(26).exp().scatter(1, ids[:, :1], 0.0).sum(1)
    assert_close(log_p[:, 0], -others.log1p())


def test_where_the_student_has_no_rest_the_teacher_has_none(backend):
    logits, ids = logits_for(backend, (3, 5)), torch.rand(3, 5).argsort(1)
    log_probs = torch.randn(3, 5).log_softmax(1) - 0.1
    check_distillation(backend, logits, log_probs, ids)
    check_log_probs(backend, logits, ids)
    logits = logits.scatter(1, ids[:, 3:].to(backend.device), -torch.inf)
    check_distillation(backend, logits, log_probs[:, :3], ids[:, :3])


def test_one_slot_is_the_plain_target(backend):
    logits, target = logits_for(backend, (5, 20)), torch.tensor([3, -100, 0, 19, 7])
    logits[0, 3], target = -torch.inf, target.to(backend.device)

    def results(ids):
        def function(values):
            log_prob, entropy = log_prob_and_entropy(values, ids, backend=backend.name)
            return log_prob.flatten(), entropy

        return reference.values_and_gradients(function, [logits])

    for several, one in zip(results(target[:, None]), results(target), strict=True):
        assert_close(several, one.double())


def test_rows_that_do_not_count_may_hold_nan_and_the_logits_stay_as_they_were(backend):
    logits, (log_probs, ids) = logits_for(backend, (6, 40)), teacher((6,), 5, 40)
    logits[1] = torch.nan
    before, cache = logits.clone(), (log_probs.to(backend.device), ids.to(backend.device))
    with torch.no_grad():
        assert topk_distillation_loss(logits, *cache, backend=backend.name).isfinite()
    loss = topk_distillation_loss(logits.requires_grad_(), *cache, backend=backend.name)
    (grad,) = torch.autograd.grad(loss, logits)
    assert grad.isfinite().all() and not grad[1].any()
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)


def test_backward_may_run_in_inference_mode():
    logits, target = torch.randn(4, 9, requires_grad=True), slots((4,), 3, 9)
    log_probs, _ = log_prob_and_entropy(logits, target)
    exact, _ = reference.log_probs_and_entropy(logits.double(), target)
    with torch.inference_mode():
        (grad,) = torch.autograd.grad(log_probs, logits, torch.ones(4, 3))
    assert_close(grad, torch.autograd.grad(exact.sum(), logits)[0].double())


def test_higher_derivatives():
    logits, cache = torch.randn(4, 9).double().requires_grad_(), teacher((4,), 3, 9)
    weights = torch.rand(4).double().requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda x, w: topk_distillation_loss(x, *cache, q=0.5, sample_weight=w), (logits, weights)
    )
    target = slots((4,), 3, 9)
    assert torch.autograd.gradgradcheck(lambda x: tuple(log_prob_and_entropy(x, target)), (logits,))


SPOILED = {
    "out of range": (lambda p, ids: (p, ids.index_fill(1, torch.tensor(0), 9)), IndexError, "ids"),
    "repeated": (lambda p, ids: (p, ids[:, :1].expand(-1, 3)), ValueError, "ids must not repeat"),
    "raw logits": (lambda p, ids: (p + 3, ids), ValueError, "log_probs must be log-prob"),
}


def valid_cache():
    return torch.full((4, 3), 0.25).log(), torch.arange(3).repeat(4, 1)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        *SPOILED.values(),
        (lambda p, ids: (p, ids.float()), TypeError, "ids must hold class indices"),
        (lambda p, ids: (p.long(), ids), TypeError, "log_probs must be float"),
        (lambda p, ids: (p[:, :2], ids), ValueError, "log_probs must have one value for each"),
        (lambda p, ids: (p[:3], ids[:3]), ValueError, r"ids must have shape \(4, K\)"),
        (lambda p, ids: (p.tolist(), ids), TypeError, "log_probs must be a tensor"),
    ],
)
def test_a_bad_teacher_is_named(spoil, error, message):
    with pytest.raises(error, match=f"teacher_{message}"):
        topk_distillation_loss(torch.randn(4, 9), *spoil(*valid_cache()))


@pytest.mark.parametrize("bad", [9, -1])
def test_a_bad_target_is_named(bad):
    with pytest.raises(IndexError, match=f"target has the id {bad}, .* 9 classes"):
        log_prob_and_entropy(torch.randn(1, 9), torch.tensor([[0, bad]]))


@pytest.mark.gpu
@pytest.mark.parametrize("fault", SPOILED)
def test_on_a_gpu_a_bad_row_is_nan(fault):
    pairs = zip(SPOILED[fault][0](*valid_cache()), valid_cache(), strict=True)
    cache = [torch.cat([bad[:1], good[1:]]).to("cuda") for bad, good in pairs]
    logits = torch.randn(4, 9, device="cuda", requires_grad=True)
    losses = topk_distillation_loss(logits, *cache, reduction="none")
    (grad,) = torch.autograd.grad(losses.sum(), logits)
    assert losses.isnan().tolist() == grad.isnan().any(1).tolist() == [True, False, False, False]
