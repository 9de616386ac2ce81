"""Vocabulary parallelism through `process_group`, on four ranks against one float64 process."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rjm_fast import RJMLoss, linear_rjm_loss, rjm_loss, rjm_loss_and_grad
from rjm_fast._base import compat

from ..linear.cases import make_head, unfused
from ..reference import assert_close, expect
from ..samples import OPTIONS, make_case

SIZES = [3, 200, 0, 17]  # uneven, and one rank has nothing
CLASSES = sum(SIZES)


def part_of(rank):
    return slice(sum(SIZES[:rank]), sum(SIZES[: rank + 1]))


def local_options(options, rank):
    sliced = {"weight": options["weight"][part_of(rank)]} if "weight" in options else {}
    return {**options, **sliced, "process_group": dist.group.WORLD}


def check_logits(rank, logits, target, options, **extra):
    part = part_of(rank)
    expected = expect(logits, target, 96.0, **options)
    options = local_options(options, rank) | extra
    local_target = target[:, part] if target.is_floating_point() else target
    leaf = logits[:, part].clone().requires_grad_()
    loss, stats = rjm_loss(leaf * 1, local_target, return_stats="all", **options)
    (loss * 96).sum().backward()
    assert_close(loss, expected.loss)
    assert_close(stats.nll, expected.nll)
    assert torch.equal(stats.prediction, expected.prediction)
    assert_close(stats.entropy, expected.entropy)
    likeliest = target.argmax(1) if target.is_floating_point() else target
    assert_close(stats.accuracy, (expected.prediction == likeliest)[stats.counted].double().mean())
    whole = expected.grad.to(logits.dtype).clone()
    whole[:, part] = leaf.grad
    assert_close(whole, expected.grad)
    options.pop("inplace_backward", None)
    _, grad = rjm_loss_and_grad(leaf, local_target, grad_scale=96, **options)
    torch.testing.assert_close(grad, leaf.grad, equal_nan=True, rtol=0, atol=0)
    if logits.element_size() > 2:
        assert_close(leaf.grad, expected.grad[:, part])


def _options(rank, name):
    for dtype, shape in [
        (torch.float32, (9, CLASSES)),
        (torch.float64, (2, CLASSES, 3, 2)),
        (torch.bfloat16, (9, CLASSES)),
    ]:
        logits, target, options = make_case(shape, dtype, OPTIONS[name])
        if not target.is_floating_point():
            target.view(-1)[:2] = torch.tensor([1, CLASSES - 1])
        check_logits(rank, logits, target, options, backend="cpu")
    known = (part_of(rank).start, CLASSES)
    extra = {"class_range": known, "inplace_backward": True, "backend": "torch"}
    check_logits(rank, logits.float(), target, options, **extra)


@pytest.mark.parametrize("name", OPTIONS)
def test_options(ranks, name):
    ranks.run(_options, name)


def _extremes(rank):
    logits, target, _ = make_case((6, CLASSES))
    masked = logits.clone()
    masked[:, part_of(1)], masked[2] = -torch.inf, torch.nan
    target[0], target[1] = 0, 50
    check_logits(rank, masked, target, {"label_smoothing": 0.1, "softcap": 9.0})
    check_logits(rank, logits.clamp(max=0.5), target, {})  # ties across ranks
    one_hot = torch.nn.functional.one_hot(target.clamp(min=0), CLASSES).float()
    for form in (target.clamp(min=0), one_hot):
        check_logits(rank, (logits / 4 + 21 * one_hot).bfloat16(), form, {})

    options = local_options({}, rank)
    poisoned = logits.clone()
    poisoned[0, 1] = torch.nan
    assert rjm_loss(poisoned[:, part_of(rank)], target, **options).isnan()
    for rows in (6, 0):
        ignored = torch.full((rows,), -100)
        loss, grad = rjm_loss_and_grad(logits[:rows, part_of(rank)], ignored, **options)
        assert loss.isnan() and not grad.any()


def test_masked_slices_ties_confident_rows_and_nothing_counted(ranks):
    ranks.run(_extremes)


def _head(rank, name):
    case, part = make_head(classes=CLASSES, options=OPTIONS[name]), part_of(rank)
    exact_loss, (of_hidden, of_matrix, of_bias), nll, logits = unfused(case, 0.3)
    matrix, bias = (x.detach()[part].requires_grad_() for x in (case.matrix, case.bias))
    target = case.target[..., part] if case.target.is_floating_point() else case.target
    options = local_options(case.options, rank) | {"max_scratch_bytes": 5000, "return_stats": True}
    loss, stats = linear_rjm_loss(case.hidden, matrix, target, linear_bias=bias, **options)
    assert_close(loss, exact_loss)
    assert_close(stats.nll, nll)
    assert torch.equal(stats.prediction, logits.argmax(-1))
    for _ in range(2):
        inputs = (case.hidden, matrix, bias)
        grads = torch.autograd.grad((loss * 0.3).sum(), inputs, retain_graph=True)
        for grad, exact in zip(grads, (of_hidden, of_matrix[part], of_bias[part]), strict=True):
            assert_close(grad, exact)


@pytest.mark.parametrize(
    "name", ["none", "weighted_tokens", "everything", "everything_probabilities"]
)
def test_the_head(ranks, name):
    ranks.run(_head, name)


def _traffic(rank):
    case = make_head((32,), classes=CLASSES)
    case.target.clamp_(min=0)
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        options = local_options({"class_range": (part_of(rank).start, CLASSES)}, rank)
        linear_rjm_loss(case.hidden, case.matrix[part_of(rank)], case.target, **options).backward()
    assert [call.args[1].numel() for call in gather.call_args_list] == [40, 15 * 32]
    assert [call.args[0].shape for call in reduce.call_args_list] == [case.hidden.shape]


def test_ranks_exchange_only_row_statistics_and_the_hidden_gradient(ranks):
    ranks.run(_traffic)


def _failures(rank):
    case = make_head((6,), classes=CLASSES)
    matrix, options = case.matrix[part_of(rank)], local_options({}, rank)
    calls = [
        lambda target, **more: rjm_loss(case.hidden @ matrix.t(), target, **options, **more),
        lambda target, **more: linear_rjm_loss(case.hidden, matrix, target, **options, **more),
    ]
    for call, culprits in itertools.product(calls, [range(4), [2]]):
        with pytest.raises(IndexError, match=f"target {CLASSES} .* {CLASSES} classes"):
            call(
                case.target.index_fill(0, torch.tensor(4), CLASSES)
                if rank in culprits
                else case.target
            )
    for call in calls:
        with pytest.raises(ValueError, match="same targets"):
            call(case.target.roll(rank // 3))
        with pytest.raises(ValueError, match="consecutive slices"):
            call(case.target, class_range=(part_of(rank).start + (rank == 1), CLASSES))
        with pytest.raises(RuntimeError, match="create_graph"):
            torch.autograd.grad(call(case.target), case.hidden, create_graph=True)


def test_what_is_wrong_on_one_rank_raises_on_all(ranks):
    ranks.run(_failures)


def _disagreements(rank):
    """As on a GPU, and as NCCL needs it: until they raise, all ranks make the same collectives."""
    logits, target, _ = make_case((6, CLASSES))
    given = {"input": logits[:, part_of(rank)], "target": target, "backend": "torch"}
    known = {"class_range": (part_of(rank).start, CLASSES)}
    differences = {
        "shape of the batch": {"input": given["input"][:5], "target": target[:5]},
        "dtype": {"input": given["input"].double()},
        "kind of target": {"target": given["input"].sigmoid()},
        "q is": {"q": 0.25},
        "reduction": {"reduction": "sum"},
        "sample_weight is": {"sample_weight": torch.ones(6)},
        "return_stats": {"return_stats": "all"},
        "same targets": {"target": target.roll(1)},
    }
    cases = [*itertools.product(differences.items(), [{}, known]), (("or none may", known), {})]
    for (message, difference), shared in cases:
        with (
            mock.patch.object(torch.Tensor, "is_cpu", False),
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
            pytest.raises(ValueError, match=message),
        ):
            rjm_loss(**local_options(given | shared | (difference if rank == 1 else {}), rank))
        assert {call.args[1].numel() for call in gather.call_args_list} == {40}


def test_ranks_agree_in_messages_of_one_size_before_any_other(ranks):
    ranks.run(_disagreements)


def _under_capture(rank):
    logits, target, _ = make_case((6, CLASSES))
    known = {"backend": "torch", "class_range": (part_of(rank).start, CLASSES)}
    options, local = local_options(known, rank), logits[:, part_of(rank)]
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError("a host sync")),
        mock.patch.object(compat, "is_capturing", return_value=True),
    ):
        assert_close(rjm_loss(local, target, **options), expect(logits, target).loss)
        for culprits in (range(4), [2]):
            bad = target.index_fill(0, torch.tensor(4), CLASSES) if rank in culprits else target
            loss, grad = rjm_loss_and_grad(local, bad, **options)
            assert loss.isnan() and grad[4].isnan().all()


def test_under_a_capture_a_bad_target_gives_nan_on_every_rank(ranks):
    ranks.run(_under_capture)


def _overwriting_on_some_ranks(rank):
    logits, target, _ = make_case((6, CLASSES))
    leaf = logits[:, part_of(rank)].clone().requires_grad_()
    options = local_options({"inplace_backward": True}, rank)
    rjm_loss(leaf if rank else leaf * 1, target, **options).backward()
    assert_close(leaf.grad, expect(logits, target).grad[:, part_of(rank)])


def test_ranks_need_not_agree_on_whether_their_logits_can_be_overwritten(ranks):
    ranks.run(_overwriting_on_some_ranks)


def _scheduled_normalizer(rank):
    """As on a GPU, where it stays a tensor."""
    logits, target, _ = make_case((6, CLASSES))
    weights, normalizer = torch.ones(6, requires_grad=True), torch.tensor(4.0)
    given = {"sample_weight": weights, "normalizer": normalizer, "backend": "torch"}
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        loss = rjm_loss(logits[:, part_of(rank)], target, **local_options(given, rank))
        normalizer.fill_(9.0)
        loss.backward()
    assert_close(weights.grad, expect(logits, target, reduction="none").loss / 4)


def test_a_normalizer_may_change_before_backward(ranks):
    ranks.run(_scheduled_normalizer)


def _module(rank):
    logits, target, _ = make_case((6, CLASSES))
    module = copy.deepcopy(RJMLoss(process_group=dist.group.WORLD))
    for each in (module, torch.compile(module, backend="aot_eager")):
        leaf = logits[:, part_of(rank)].clone().requires_grad_()
        each(leaf, target).backward()
        assert_close(leaf.grad, expect(logits, target).grad[:, part_of(rank)])


@pytest.mark.slow
def test_a_module_copies_and_compiles(ranks):
    ranks.run(_module)
