"""`grad_samples` with the classes sharded among four ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rjm_fast._linear import sampled

from ..reference import assert_close
from ..sampling import reference
from ..sampling.cases import POINTS, ROWS, is_unbiased, make_case, next_draws

SIZES = [30, 1500, 0, 470]  # uneven, and one rank has nothing


def _sharded(rank, case, dtype=torch.float64, **options):
    """Return what computes this rank's gradients, and its classes."""
    part = slice(sum(SIZES[:rank]), sum(SIZES[: rank + 1]))
    hidden, weight, bias = (x.detach() for x in case.leaves(dtype))
    leaves = [x.requires_grad_() for x in (hidden, weight[part], bias[part])]
    options["process_group"] = dist.group.WORLD
    return lambda: case.backward(case.loss(leaves, **options), leaves), part


def _fixed_draws(rank, name, scratch):
    case = make_case(name, classes=sum(SIZES))
    gradients, part = _sharded(rank, case, max_scratch_bytes=scratch)
    draws, shards = next_draws(ROWS), case.logits_gradient().split(SIZES, 1)
    grad = torch.cat([reference.sampled(x, draws, POINTS) for x in shards if x.numel()], 1)
    of_hidden, of_weight, of_bias = case.through_layer(grad)
    for found, exact in zip(gradients(), (of_hidden, of_weight[part], of_bias[part]), strict=True):
        assert_close(found, exact)

    following = [None] * len(SIZES)
    dist.all_gather_object(following, torch.rand(()).item())
    assert len(set(following)) == 1


@pytest.mark.parametrize("name", ["rjm", "by row", "smoothing", "entropy"])
@pytest.mark.parametrize("scratch", [None, 60_000])
def test_each_rank_samples_its_own_shard_and_draws_as_many_numbers(ranks, name, scratch):
    ranks.run(_fixed_draws, name, scratch)


def _many_draws(rank):
    case = make_case("cross entropy", classes=sum(SIZES))
    gradients, _ = _sharded(rank, case, torch.bfloat16)
    exact = case.through_layer(case.logits_gradient())
    torch.manual_seed(rank)
    with mock.patch.object(sampled, "pays", return_value=True):
        assert is_unbiased(lambda: gradients()[:1], exact[:1])


@pytest.mark.slow
def test_the_mean_of_many_draws_nears_the_exact_gradient(ranks):
    ranks.run(_many_draws)


def _disagreeing(rank):
    gradients, _ = _sharded(rank, make_case("rjm", classes=sum(SIZES)), grad_samples=8 + rank)
    with pytest.raises(ValueError, match="but grad_samples is"):
        gradients()


def test_ranks_must_agree_on_the_option(ranks):
    ranks.run(_disagreeing)
