"""Every kernel on the values that have broken other fused losses."""

import pytest
import torch
import torch.nn.functional as F

import rjm_fast
from rjm_fast._backends import row_math
from rjm_fast._backends.row_math import RowSums, sum_rows

from ..problems import problem_of, run_backward
from ..reference import assert_close, expect
from ..samples import DTYPES, MAIN_SHAPES, OPTIONS, make_case
from ..subjects.subject import assert_same

shapes = pytest.mark.parametrize("shape", MAIN_SHAPES, ids=str)


def one_hot(target, classes):
    return F.one_hot(target, classes).movedim(-1, 1).float()


@shapes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["index", "smoothed", "one_hot"])
def test_confident_rows_keep_their_digits(kernel, shape, dtype, form):
    logits, target, _ = make_case(shape, device=kernel.device)
    target = target.clamp(min=0)
    logits = (logits / 4 + 21 * one_hot(target, shape[1])).to(dtype)
    target = one_hot(target, shape[1]) if form == "one_hot" else target
    kernel.check(logits, target, label_smoothing=0.01 if form == "smoothed" else 0.0)


def confident_of_another_class(shape, device, tied=1):
    """Return logits whose top stands 30 above the rest, and targets that are never at the top."""
    logits, target, _ = make_case(shape, device=device)
    top = torch.randint(1, shape[1] - tied + 1, target.shape, device=device)
    for k in range(tied):
        logits.scatter_(1, (top + k).unsqueeze(1), 35.0)
    return logits, target.clamp(max=0)


def test_smoothing_on_a_row_that_is_confident_of_another_class(kernel):
    logits = torch.zeros(1, 10, device=kernel.device)
    logits[0, 3] = 30
    kernel.check(logits, torch.tensor([0], device=kernel.device), label_smoothing=0.1)


top_class_cases = pytest.mark.parametrize(
    ("tied", "options"),
    [
        (1, {}),
        (3, {"q": 0.7, "logit_scale": 0.9}),
        (1, {"q": 1.0, "logit_scale": 0.5}),  # or the reference would cancel too
        (1, {"q": 0.4, "weight": True}),
        (2, {"q": 0.6, "softcap": 50.0}),
    ],
    ids=str,
)


@pytest.mark.parametrize("shape", [(37, 10), (5, 1003), (2, 21, 5, 7), (1, 70_001)], ids=str)
@top_class_cases
def test_the_top_class_keeps_its_gradient_under_smoothing(kernel, shape, tied, options):
    options = make_case(shape, options=options, device=kernel.device)[2]
    kernel.check(
        *confident_of_another_class(shape, kernel.device, tied), label_smoothing=0.1, **options
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_the_top_class_keeps_its_gradient_across_shards(kernel, weighted):
    logits, target = confident_of_another_class((9, 600), kernel.device)
    weight = torch.rand(600, device=kernel.device) + 0.1 if weighted else None
    options = {"label_smoothing": 0.1, "reduce": False, "divisor": 1.0, "class_total": 600}
    shards = [
        problem_of(logits[:, part], target, weight if weight is None else weight[part],
                   class_start=part.start, **options)
        for part in (slice(0, 7), slice(7, 300), slice(300, 600))
    ]  # fmt: skip
    sums = RowSums(
        *torch.stack([sum_rows(kernel.backend, shard, with_moment=False)[0] for shard in shards], 1)
    )
    whole = row_math.combine_shards(sums, torch.ones_like(sums.top, dtype=torch.bool), shards[0])
    state = torch.cat([row_math.finish_rows(whole, shards[0]).state.view(-1), logits.new_ones(1)])
    grads = [torch.empty_like(shard.logits) for shard in shards]
    for shard, grad in zip(shards, grads, strict=True):
        run_backward(kernel.backend, shard, state, None, grad, 1.0)
    expected = expect(logits, target, weight=weight, label_smoothing=0.1, reduction="sum")
    assert_close(torch.cat(grads, 1), expected.grad)


@pytest.mark.parametrize("shape", [(37, 10), (5, 1003)], ids=str)
@top_class_cases
def test_the_top_class_keeps_its_gradient_in_the_formula(shape, tied, options):
    logits, target = confident_of_another_class(shape, "cpu", tied)
    options = {"label_smoothing": 0.1, **make_case(shape, options=options)[2]}
    grad = torch.func.grad(lambda z: rjm_fast.rjm_loss(z, target, **options))(logits)
    assert_close(grad, expect(logits, target, **options).grad)


@shapes
def test_hopeless_targets_keep_their_tiny_gradient(kernel, shape):
    logits, target, _ = make_case(shape, device=kernel.device)
    target = target.clamp(min=0)
    logits = (logits.round() - 120 * one_hot(target, shape[1])).contiguous()  # p underflows
    _, grad = kernel.check(logits, target)
    assert grad.any()


@shapes
@pytest.mark.parametrize("offset", [-3e4, 3e4])
def test_large_logits(kernel, shape, offset):
    logits, target, _ = make_case(shape, device=kernel.device)
    kernel.check(logits + offset, target, logit_scale=0.7)


@shapes
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_classes_masked_with_the_lowest_number(kernel, shape, dtype):
    logits, target, _ = make_case(shape, dtype, device=kernel.device)
    logits[:, 1::3] = torch.finfo(dtype).min
    kernel.check(logits, target.clamp(max=0), grad_output=64.0)


def test_smoothed_cross_entropy_over_such_classes_does_not_overflow(kernel):
    logits, target, _ = make_case((2, 2000), torch.float32, device=kernel.device)
    logits[:, 1::3] = torch.finfo(torch.float32).min
    loss, _ = kernel.check(logits, target.clamp(max=0), label_smoothing=0.1, ce_weight=0.5)
    assert loss.isfinite()


@pytest.mark.parametrize("shape", [(9, 12), (3, 20011), (2, 600, 9)], ids=str)
@pytest.mark.parametrize("name", ["default", "smoothing", "softcap", "probabilities"])
def test_long_runs_of_masked_classes(kernel, shape, name):
    logits, target, options = make_case(shape, torch.float32, OPTIONS[name], kernel.device)
    classes = shape[1]
    masked = torch.ones(classes, dtype=torch.bool, device=kernel.device)
    masked[classes // 2 : classes // 2 + 3] = False
    logits[:, masked] = -torch.inf
    if not target.is_floating_point():
        target[0], target[1] = classes // 2, 0  # the second is itself masked
    loss, grad = kernel.check(logits, target, **options)
    assert loss.isfinite()
    assert not grad[:, masked].any()


@shapes
def test_a_masked_class_without_weight_adds_zero_to_cross_entropy(kernel, shape):
    logits, target, options = make_case(shape, options=OPTIONS["everything"], device=kernel.device)
    logits[:, 1] = -torch.inf
    options["weight"][1] = 0
    target[0] = 1
    loss, _ = kernel.check(logits, target, **options)
    assert loss.isfinite()


@shapes
def test_a_masked_target_makes_cross_entropy_infinite(kernel, shape):
    logits, target, _ = make_case(shape, device=kernel.device)
    logits[0, 1], target[0] = -torch.inf, 1
    loss, grad = kernel.check(logits, target, ce_weight=0.1)
    assert loss == torch.inf
    assert grad.isfinite().all()


@pytest.mark.parametrize("classes", [5, 17, 65, 1025, 4097])
def test_softcap_gives_padding_lanes_no_probability(kernel, classes):
    logits, target, _ = make_case((4, classes), device=kernel.device)
    kernel.check(10 * logits - 150, target, softcap=30.0)


@shapes
@pytest.mark.parametrize("name", ["default", "everything"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_an_ignored_row_is_zero_whatever_it_holds(kernel, shape, name, poison):
    logits, target, options = make_case(shape, torch.float32, OPTIONS[name], kernel.device)
    logits[1], target[1] = poison, -100
    out = torch.full_like(logits, torch.nan)
    _, grad = kernel.step(logits, target, out=out, **options)
    assert not grad[1].any()
    assert_close(grad, expect(logits, target, **options).grad)

    grad_output = torch.rand(target.shape, device=kernel.device)
    grad_output[1] = torch.inf
    leaf = logits.clone().requires_grad_()
    rows, stats = kernel.loss(leaf, target, reduction="none", return_stats=True, **options)
    assert not rows[1].any() and not stats.nll[1].any()
    assert not torch.autograd.grad(rows, leaf, grad_output)[0][1].any()


@shapes
@pytest.mark.parametrize("name", ["default", "everything", "probabilities"])
@pytest.mark.parametrize("where", [0, 3, -1])
def test_nan_in_a_counted_row_gives_nan(kernel, shape, name, where):
    logits, target, options = make_case(shape, torch.bfloat16, OPTIONS[name], kernel.device)
    logits[0, where] = torch.nan
    if not target.is_floating_point():
        target[0] = 3
    (rows, stats), grad = kernel.step(
        logits, target, reduction="none", return_stats=True, **options
    )
    assert rows[0].isnan().all() and grad[0].isnan().all() and stats.nll[0].isnan().all()
    assert rows[1:].isfinite().all() and grad[1:].isfinite().all()
    assert torch.equal(stats.prediction, logits.argmax(1))
    assert kernel.loss(logits, target, **options).isnan()


@shapes
def test_a_row_without_a_distribution_gives_nan(kernel, shape):
    logits, target, _ = make_case(shape, device=kernel.device)
    logits[0], logits[1, 2], target[:2] = -torch.inf, torch.inf, 1
    rows, grad = kernel.step(logits, target, reduction="none")
    assert rows[:2].isnan().all() and grad[:2].isnan().all()


@shapes
def test_nothing_counted(kernel, shape):
    logits, target, _ = make_case(shape, device=kernel.device)
    cancelling = torch.zeros(shape[1], device=kernel.device)
    cancelling[:2] = torch.tensor([1.0, -1.0])
    balanced = torch.full_like(target, -100)
    balanced.view(-1)[:2] = torch.tensor([0, 1])
    cases = [
        (torch.full_like(target, -100), {}),
        (target, {"weight": torch.zeros_like(cancelling), "label_smoothing": 0.1, "z_loss": 0.1}),
        (balanced, {"weight": cancelling}),
        (target, {"normalizer": 0}),
    ]
    for case_target, options in cases:
        loss, grad = kernel.loss_and_grad(logits, case_target, 3.0, **options)
        assert loss.isnan()
        assert not grad.any()
        assert not kernel.step(logits, case_target, **options)[1].any()
    for options in ({"normalizer": 4}, {"reduction": "sum"}):
        loss, grad = kernel.loss_and_grad(logits, cases[0][0], **options)
        assert loss == 0
        assert not grad.any()


@shapes
def test_ties_predict_the_lowest_class(kernel, shape):
    logits, target, _ = make_case(shape, device=kernel.device)
    logits = logits.clamp(max=1.0)
    logits[0] = 0.5
    kernel.check(logits, target)
    kernel.check(logits, logits.flip(1).softmax(1))


@pytest.mark.parametrize("shape", [(2, 300_007), (1, 100_003, 2)], ids=str)
def test_a_very_long_row_does_not_drift(kernel, shape):
    logits = torch.full(shape, -1.0, device=kernel.device)
    logits[:, 77] = 0.0
    target = torch.full((shape[0], *shape[2:]), 5, device=kernel.device)
    kernel.check(logits, target, ce_weight=0.1, label_smoothing=0.1)


def test_float16_gradients_survive_under_a_grad_scale(kernel):
    logits, target, _ = make_case((4, 32000), torch.float16, device=kernel.device)
    # The normalizer stands in for a batch of 4096.
    _, grad = kernel.check(logits, target, grad_output=65536.0, normalizer=4096)
    assert (grad[0] != 0).float().mean() > 0.5


def test_every_float16_value_is_read_exactly(kernel):
    values = torch.arange(-(2**15), 2**15, 7, device=kernel.device).short().view(torch.float16)
    logits = torch.stack([values, torch.zeros_like(values)], 1)
    target = torch.ones(len(values), dtype=torch.long, device=kernel.device)
    options = {"reduction": "none", "ce_weight": 1.0, "logit_scale": 100.0}
    assert_same(
        kernel.loss(logits, target, **options), kernel.loss(logits.float(), target, **options)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1e-3, 1.0, 3e5])
def test_16_bit_gradients_are_rounded_to_nearest(kernel, dtype, scale):
    """Float16's subnormals and its overflow to infinity are within these scales."""
    logits, target, _ = make_case((64, 9), dtype, device=kernel.device)
    _, grad = kernel.step(logits, target, reduction="sum", grad_scale=scale)
    exact = expect(logits, target, scale, reduction="sum").grad
    assert (grad.cpu() != exact.to(dtype)).float().mean() < 0.01


@shapes
@pytest.mark.parametrize("bad", [lambda classes: classes, lambda _: -1, lambda _: 2**32 + 1])
def test_targets_out_of_range(kernel, shape, bad):
    logits, target, options = make_case(shape, options=OPTIONS["weight"], device=kernel.device)
    good, _ = kernel.step(logits, target, reduction="none", **options)
    target.view(-1)[-1] = bad(shape[1])
    if kernel.device == "cpu":
        before = logits.clone()
        with pytest.raises(IndexError, match=f"target {bad(shape[1])} .* {shape[1]} classes"):
            kernel.step(logits, target, out=logits, **options)
        assert_same(logits, before)
    else:
        rows, _ = kernel.step(logits, target, reduction="none", **options)
        assert rows.view(-1)[-1].isnan()
        assert_same(rows.view(-1)[:-1], good.view(-1)[:-1])
