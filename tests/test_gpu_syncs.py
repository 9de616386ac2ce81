"""How often each loss makes the host wait for a GPU: what docs/api.md says, and no more."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rjm_fast

from .every_loss import HEADS, LOSSES, gradients, make_batch
from .syncs import counted_syncs

pytestmark = pytest.mark.gpu


def count_syncs(function, batch):
    """Count them in a step that is not the first, and return its results too."""
    gradients(function(batch), batch)
    with counted_syncs() as syncs:
        loss = function(batch)
        grads = gradients(loss, batch)
    return len(syncs), loss, grads


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("backend_name", ["auto", "torch"])
def test_every_loss_runs_on_the_last_gpu_without_a_sync(name, backend_name):
    """That GPU is not the current one, if there are several."""
    loss, batch = LOSSES[name], make_batch(torch.cuda.device_count() - 1)
    options = {"backend": backend_name} | ({"skip_ignored": False} if name in HEADS else {})
    count, value, grads = count_syncs(lambda batch: loss.ours(batch, **options), batch)
    assert count == 0
    assert {x.device for x in (value, *grads)} == {batch.hidden.device}
    loss.check(value, grads, batch)


@pytest.mark.parametrize("name", ["rjm", "rjm_head", "distillation", "distillation_head"])
@pytest.mark.parametrize("holder", ["cuda", "cpu"])
def test_a_schedule_in_tensors_costs_no_sync(name, holder):
    loss, batch, numbers = LOSSES[name], make_batch("cuda"), {"q": 0.25, "normalizer": 7}
    options = {option: torch.tensor(number, device=holder) for option, number in numbers.items()}
    options |= {"skip_ignored": False} if name in HEADS else {}
    count, value, grads = count_syncs(lambda batch: loss.ours(batch, **options), batch)
    assert count == 0
    loss.check(value, grads, batch, **numbers)


def _with_stats(batch, **options):
    return LOSSES["rjm_head"].ours(batch, return_stats=True, **options)[0]


def _checkpointed(batch, **options):
    return checkpoint(
        LOSSES["rjm_head"].ours, batch, use_reentrant=False, preserve_rng_state=False, **options
    )


def _entropy(batch, **options):
    given = batch.hidden, batch.matrix, batch.target
    return rjm_fast.linear_log_prob_and_entropy(*given, **options).entropy


def _unreduced(batch, **options):
    return LOSSES["rjm_head"].ours(batch, reduction="none", **options)


def _weighted(batch, **options):
    return LOSSES["rjm_head"].ours(batch, sample_weight=(batch.target % 2).float(), **options)


# A head, its dtype, and its syncs: one, and another for statistics or to compute the logits again.
HEAD_CALLS = {
    "rjm": (LOSSES["rjm_head"].ours, torch.float32, 1),
    "bfloat16": (LOSSES["rjm_head"].ours, torch.bfloat16, 1),
    "sample_weight": (_weighted, torch.float32, 1),
    "distillation": (LOSSES["distillation_head"].ours, torch.bfloat16, 1),
    "statistics": (_with_stats, torch.float32, 2),
    "unreduced": (_unreduced, torch.float32, 2),
    "float16": (LOSSES["rjm_head"].ours, torch.float16, 2),
    "checkpointed": (_checkpointed, torch.float32, 3),  # it runs forward twice
    "entropy": (_entropy, torch.float32, 2),
}
CHUNKS = {"max_scratch_bytes": 2000}  # a few rows each, so that a sync in every chunk would show


@pytest.mark.parametrize(("head", "dtype", "expected"), HEAD_CALLS.values(), ids=HEAD_CALLS)
@pytest.mark.parametrize("skip_ignored", [None, False])
def test_a_head_syncs_only_to_skip_ignored_rows(head, dtype, expected, skip_ignored):
    options = CHUNKS | {"skip_ignored": skip_ignored}
    count = count_syncs(lambda batch: head(batch, **options), make_batch("cuda", dtype))[0]
    assert count == (0 if skip_ignored is False else expected)


@pytest.mark.usefixtures("always_sampled")
@pytest.mark.parametrize(("head", "dtype", "most"), HEAD_CALLS.values(), ids=HEAD_CALLS)
@pytest.mark.parametrize(
    ("skip_ignored", "backend_name"), [(None, "auto"), (False, "auto"), (False, "torch")]
)
def test_sampling_adds_no_sync(head, dtype, most, skip_ignored, backend_name):
    options = CHUNKS | {"skip_ignored": skip_ignored, "backend": backend_name, "grad_samples": 8}
    batch = make_batch(torch.cuda.device_count() - 1, dtype)
    count, _, grads = count_syncs(lambda batch: head(batch, **options), batch)
    assert count <= (0 if skip_ignored is False else most)
    assert not torch.equal(grads[0], gradients(head(batch, **options), batch)[0]), "not sampled"
