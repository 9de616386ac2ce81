"""Transformers' tensor parallelism on two ranks: each keeps its own classes of the head."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from accelerate import ParallelismConfig
from accelerate.state import AcceleratorState
from torch.profiler import ProfilerActivity, profile
from transformers.distributed import DistributedConfig

from rjm_fast.hf import patch, patch_trainer

from ..reference import assert_close
from . import test_trl_heads as heads
from .models import CLASSES, assert_trains_right, make_pair
from .test_fallback import UNPADDED, Custom
from .test_patch_trainer import watch_head
from .trainers import WEIGHTED, join, make_case, make_sft_trainer, make_trainer

EVEN_HEADS = {"num_key_value_heads": 2}


def sharded(model, folder, **how):
    """Load the model again, as users do, with its head shared between the ranks."""
    model.save_pretrained(folder)
    torch.distributed.barrier()
    config = DistributedConfig(**how or {"tp_size": 2})
    model = type(model).from_pretrained(folder, distributed_config=config, dtype=model.dtype)
    torch.distributed.barrier()
    assert len(model.lm_head.weight.to_local()) <= len(model.lm_head.weight) // 2 + 1
    return model.train()


@contextlib.contextmanager
def nothing_gathered():
    """Fail if a collective gathers a shard of the head, or of its logits."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as events:
        yield
    collectives = [x for x in events.events() if x.name.startswith(("gloo:", "c10d::"))]
    shards = {CLASSES // 2, CLASSES // 2 + 1}
    assert collectives and not [
        (x.name, x.input_shapes)
        for x in collectives
        if any(shards & set(y) for y in x.input_shapes)
    ]


def _on_rank(rank, function, *arguments):
    """Accelerate offers tensor parallelism only on accelerators, and remembers its settings."""
    join(rank)
    AcceleratorState._reset_state(True)
    with mock.patch.object(ParallelismConfig, "_validate_accelerator"):
        function(*arguments)
    AcceleratorState._reset_state(True)


def _train(family, sft, folder):
    model, reference, batch = make_case(family, **EVEN_HEADS)
    batch["sample_weight"] = torch.rand(4, 12)
    options = {"q": 0.3, "label_smoothing": 0.1, "weight": torch.rand(CLASSES, dtype=torch.float64)}
    model, maker = sharded(model, folder), make_sft_trainer if sft else make_trainer
    built = watch_head(model)
    trainer = patch_trainer(maker(model, batch, folder), **WEIGHTED, **options)
    loss = reference.loss(batch, **options)
    reference.step(loss)
    with nothing_gathered():
        assert_close(torch.tensor(trainer.train().training_loss), loss)
        evaluated = trainer.evaluate()["eval_loss"]
    reference.assert_same_update(model, torch.float32)  # in which the norms compute
    assert_close(torch.tensor(evaluated), reference.loss(batch, **options))
    assert not built
    with pytest.raises(AssertionError), nothing_gathered():
        model(batch["input_ids"])


@pytest.mark.parametrize(
    ("family", "sft"), [("llama", True), pytest.param("gemma2", False, marks=pytest.mark.slow)]
)
def test_a_step_and_an_evaluation(ranks, family, sft, tmp_path):
    ranks.run(_on_rank, _train, family, sft, tmp_path)


def _own_loop(case, folder):
    model, stock = make_pair(dtype=torch.float32, vocab_size=80, **EVEN_HEADS)
    model = sharded(model, folder)
    for each in (model, stock):
        if case == "read":
            each.lm_head.register_forward_hook(lambda _, __, logits: logits.sin())
        else:
            each.__class__ = Custom
            each.finish = lambda model, hidden: UNPADDED[case](model.lm_head(hidden))
    with pytest.warns(UserWarning, match="builds") if case == "read" else contextlib.nullcontext():
        assert_trains_right(patch(model), stock, fused=case != "read")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["slice", "read"])
def test_a_padded_vocabulary_and_a_hook_that_reads_the_logits(ranks, case, tmp_path):
    ranks.run(_on_rank, _own_loop, case, tmp_path)


def _make(name, how, folder):
    change = functools.partial(sharded, folder=folder / "saved", **how)
    place = folder / str(torch.distributed.get_rank())
    return heads.make(name, place, sizes=EVEN_HEADS, change=change)


def _trls_other_trainer(name, how, folder):
    expected, trainer = heads.train(_make(name, how, folder)), _make(name, how, folder)
    stock, sharded_classes = trainer.training_step, "tp_size" in how and name in heads.COLUMNS

    def training_step(*arguments):  # the other trainers generate in it, which needs all logits
        with nothing_gathered() if sharded_classes else contextlib.nullcontext():
            return stock(*arguments)

    trainer.training_step = training_step
    heads.assert_same_training(heads.train_on_our_head(trainer), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, {"tp_size": 2}) for name in heads.TRAINERS if name != "Distillation"),
        *((name, {"fsdp_size": 2}) for name in ("DPO", "GRPO", "Distillation")),
    ],
    ids=str,
)
def test_trls_other_trainers(ranks, name, how, tmp_path):
    ranks.run(_on_rank, _trls_other_trainer, name, how, tmp_path)


def _distil(expected, folder):
    update, logs = heads.train_on_our_head(_make("Distillation", {"tp_size": 2}, folder))
    heads.assert_same_training((update, logs["loss"]), (expected[0], expected[1]["loss"]))


@pytest.mark.slow
def test_distillation_equals_that_in_one_process(ranks, tmp_path):
    """The stock trainer fails in backward under tensor parallelism."""
    expected = heads.train(heads.make("Distillation", tmp_path, sizes=EVEN_HEADS))
    ranks.run(_on_rank, _distil, expected, tmp_path)
