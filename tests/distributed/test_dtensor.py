"""DTensor logits and heads, on four ranks against one float64 process."""

import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from rjm_fast import LinearRJMLoss, linear_rjm_loss, rjm_loss

from ..linear.cases import make_head, unfused
from ..reference import assert_close, expect
from ..samples import OPTIONS, make_case

names = pytest.mark.parametrize("name", ["sum", "everything", "everything_probabilities"])


@functools.cache
def mesh_of(dimensions):
    return init_device_mesh("cpu", (4,) if dimensions == 1 else (2, 2))


def spread(tensor, placements):
    whole = distribute_tensor(tensor.detach(), mesh_of(len(placements)), placements)
    return whole.requires_grad_(tensor.requires_grad)


def _logits(_, name):
    for shape, placements in [
        ((7, 13), [Shard(1)]),
        ((7, 5), [Shard(1)]),  # the last rank has no class
        ((3, 13, 5), [Shard(2), Shard(1)]),
        ((7, 13), [Shard(0)]),
        ((7, 13), [Replicate()]),
    ]:
        logits, target, options = make_case(shape, options=OPTIONS[name])
        expected = expect(logits, target, 0.3, **options)
        sharded = spread(logits.requires_grad_(), placements)
        loss, stats = rjm_loss(sharded, target, return_stats=True, **options)
        (loss * 0.3).sum().backward()
        assert isinstance(loss, DTensor)
        if placements == [Shard(1)] or loss.dim() == 0:
            assert all(placement.is_replicate() for placement in loss.placements)
        assert_close(loss.full_tensor(), expected.loss)
        assert_close(sharded.grad.full_tensor(), expected.grad)
        assert torch.equal(stats.prediction.full_tensor(), expected.prediction)


@names
def test_logits(ranks, name):
    ranks.run(_logits, name)


def _head(_, name):
    for of_hidden, of_matrix in [
        (None, [Shard(0)]),
        ([Replicate()], [Shard(0)]),
        ([Shard(1)], [Shard(0)]),  # sequence parallel
        ([Shard(0), Replicate()], [Replicate(), Shard(0)]),  # data and tensor parallel
    ]:
        case = make_head(options=OPTIONS[name])
        exact_loss, exact_grads, *_ = unfused(case, 0.3)
        hidden = case.hidden if of_hidden is None else spread(case.hidden, of_hidden)
        matrix, bias = spread(case.matrix, of_matrix), spread(case.bias, of_matrix)
        options = {"linear_bias": bias, "max_scratch_bytes": 1000, **case.options}
        loss = linear_rjm_loss(hidden, matrix, case.target, **options)
        (loss * 0.3).sum().backward()
        assert_close(loss.full_tensor(), exact_loss)
        for tensor, exact in zip((hidden, matrix, bias), exact_grads, strict=True):
            assert_close(
                tensor.grad.full_tensor() if isinstance(tensor, DTensor) else tensor.grad, exact
            )


@names
def test_the_head(ranks, name):
    ranks.run(_head, name)


def _parallelized(_):
    case, module = make_head(), LinearRJMLoss(8, 50, bias=True)
    module.linear.load_state_dict({"weight": case.matrix, "bias": case.bias})
    parallelize_module(module, mesh_of(1), {"linear": ColwiseParallel(use_local_output=False)})
    exact_loss, exact_grads, *_ = unfused(case)
    module(case.hidden, case.target).backward()
    assert_close(module.linear.weight.grad.full_tensor(), exact_grads[1])
    logits = module.linear(case.hidden).transpose(1, 2)
    assert_close(rjm_loss(logits, case.target).to_local(), exact_loss)
    with pytest.raises(IndexError, match="target 50"):
        rjm_loss(logits, torch.full_like(case.target, 50))


def test_a_column_parallel_layer(ranks):
    ranks.run(_parallelized)


def _bad_row(_):
    for placements in ([Shard(0)], [Shard(0), Shard(1)]):
        with pytest.raises(IndexError, match="target 99"):
            rjm_loss(spread(torch.zeros(4, 6), placements), torch.tensor([0, 1, 2, 99]))


def test_a_bad_target_in_one_ranks_rows_raises_on_all(ranks):
    ranks.run(_bad_row)


def _pending(_):
    case, whole = make_head(), [Replicate()]
    sharded = spread(case.hidden, [Shard(1)])
    hidden = sharded.redistribute(placements=whole, async_op=True).to_local()
    options = {"linear_bias": case.bias, "backend": "cpu"}
    linear_rjm_loss(hidden, case.matrix, case.target, **options).backward()
    assert_close(sharded.grad.full_tensor(), unfused(case)[1][0])


def test_hidden_states_from_an_unfinished_collective_reach_the_kernel(ranks):
    ranks.run(_pending)
