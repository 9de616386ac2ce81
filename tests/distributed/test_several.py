"""Several classes a row, offsets and a learned scale, on four ranks with uneven shards."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import rjm_fast

from ..reference import assert_close
from ..several import reference
from ..several.reference import layer, logits_of, slots, teacher, values_and_gradients
from .test_shards import CLASSES, part_of

ROWS = 9


def _losses(name):
    """Return a loss on logits, its head, their other arguments, and the float64 twin."""
    target = slots((ROWS,), 4, CLASSES)
    target[4, :2] = torch.tensor([1, CLASSES - 1])
    if name == "top-k":
        cache = teacher((ROWS,), 5, CLASSES)
        functions = rjm_fast.topk_distillation_loss, rjm_fast.linear_topk_distillation_loss
        return *functions, cache, lambda x, **given: reference.topk_distillation(x, *cache, **given)
    target = target[:, :1] if name == "one id" else target

    def exact(logits, **given):
        log_prob, entropy = reference.log_probs_and_entropy(logits, target, **given)
        return log_prob.squeeze(1), entropy

    functions = rjm_fast.log_prob_and_entropy, rjm_fast.linear_log_prob_and_entropy
    return *functions, (target.squeeze(1),), exact


def _assert_shard_matches(ours, exact, tensors, parts):
    """`parts` has this rank's index into each tensor."""
    expected = values_and_gradients(exact, [tensor.double() for tensor in tensors])
    found = values_and_gradients(ours, [x[part] for x, part in zip(tensors, parts, strict=True)])
    parts = [...] * (len(found) - len(parts)) + parts
    for actual, right, part in zip(found, expected, parts, strict=True):
        assert_close(actual, right[part])


def _check(rank, name, backend):
    on_logits, head, arguments, exact = _losses(name)
    given, mine = {"process_group": dist.group.WORLD, "backend": backend}, part_of(rank)
    scale = torch.tensor(0.8)
    _assert_shard_matches(
        lambda x, s: on_logits(x, *arguments, logit_scale=s, **given),
        lambda x, s: exact(x, logit_scale=s),
        [torch.randn(ROWS, CLASSES), scale],
        [(slice(None), mine), ...],
    )
    given["max_scratch_bytes"] = 4000
    _assert_shard_matches(
        lambda x, w, b, s: head(x, w, *arguments, linear_bias=b, logit_scale=s, **given),
        lambda x, w, b, s: exact(logits_of(x, w, b), logit_scale=s),
        [*layer((ROWS,), 4, CLASSES), scale],
        [..., mine, mine, ...],
    )


@pytest.mark.parametrize("name", ["one id", "ids", "top-k"])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_values_and_gradients(ranks, name, backend):
    ranks.run(_check, name, backend)


def _offsets_and_topk(rank):
    (hidden, matrix, bias), mine = layer((ROWS,), 4, CLASSES), part_of(rank)
    ids, values = slots((ROWS,), 3, CLASSES - 1, unused=-1), torch.randn(ROWS, 3)
    values[5, 0], target = -torch.inf, torch.full((ROWS,), CLASSES - 1)
    given = {"process_group": dist.group.WORLD, "max_scratch_bytes": 4000}
    _assert_shard_matches(
        lambda x, w, v: rjm_fast.linear_cross_entropy(
            x, w, target, logit_offsets=(ids, v), **given
        ),
        lambda x, w, v: F.cross_entropy(logits_of(x, w, None, (ids, v)), target),
        [hidden, matrix, values],
        [..., mine, ...],
    )
    logits = logits_of(hidden.double(), matrix.double(), bias.double(), (ids, values))
    given |= {"linear_bias": bias[mine], "logit_offsets": (ids, values)}
    for k in (5, CLASSES):
        found = rjm_fast.linear_topk(hidden, matrix[mine], k, **given)
        expected = logits.log_softmax(-1).topk(k)
        assert torch.equal(found.ids, expected.indices)
        assert_close(found.log_probs, expected.values)

    cache = torch.full((ROWS, 2), -3.0), torch.tensor([0, int(rank != 2)]).expand(ROWS, 2)
    with pytest.raises(ValueError, match="teacher_ids must not repeat"):
        rjm_fast.topk_distillation_loss(logits[:, mine], *cache, process_group=dist.group.WORLD)
    given["logit_offsets"] = ids + (CLASSES if rank == 1 else 0), values
    with pytest.raises(ValueError, match="must pass the same"):
        rjm_fast.linear_topk(hidden, matrix[mine], 2, **given)


def test_offsets_and_linear_topk(ranks):
    ranks.run(_offsets_and_topk)


def _dtensors(rank):
    mesh, target = init_device_mesh("cpu", (4,)), torch.arange(ROWS)
    (hidden, matrix, bias), scale = layer((ROWS,), 4, 22), torch.tensor(0.8)
    ids, values = slots((ROWS,), 3, 22, unused=-1), torch.randn(ROWS, 3)

    def exact(values, scale):
        layer = hidden.double(), matrix.double(), bias.double()
        return F.cross_entropy(scale * logits_of(*layer, (ids, values)), target)

    for spread_rows in (False, True):
        spread = [
            distribute_tensor(x, mesh, [Shard(0)]) if (x is hidden) == spread_rows else x
            for x in (hidden, matrix, bias)
        ]

        def ours(values, scale, spread=spread):
            given = {"linear_bias": spread[2], "logit_offsets": (ids, values), "logit_scale": scale}
            return rjm_fast.linear_cross_entropy(*spread[:2], target, **given).full_tensor()

        reference.assert_matches(ours, exact, [values, scale])


def test_dtensors_take_offsets_and_a_learned_scale(ranks):
    ranks.run(_dtensors)
