"""DeepSpeed's real engine on two ranks: ZeRO-3, Ulysses, and refusals before it steps."""

import copy
import os
from contextlib import nullcontext
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from accelerate import DistributedType, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedSequenceParallelConfig
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from rjm_fast.hf import patch_trainer

from ..distributed.ranks import Ranks
from ..reference import assert_close, expect
from . import test_trl_heads as heads
from .memory import HEAD_BYTES, step_bytes
from .test_patch_trainer import DroppedLoss, OwnLoss, watch_head
from .test_peft import lora
from .trainers import WEIGHTED, Reference, join, make_case, make_sft_trainer, make_trainer, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """DeepSpeed changes torch and Transformers for good, so it gets processes of its own."""
    pool = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


def with_deepspeed(rank, stage):
    """Let Accelerate run DeepSpeed on a CPU, and return the trainer's settings for it."""
    join(rank)
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # it would compile its own all-reduce
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    AcceleratorState._reset_state(True)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    zero = {"stage": stage, "reduce_bucket_size": 10_000}
    if stage == 3:  # every weight is sharded again as soon as it has been used
        names = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
        zero |= {f"stage3_{name}": 0 for name in names}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = {"zero_optimization": zero, "gradient_clipping": 0, **dict.fromkeys(automatic, "auto")}
    return {"deepspeed": config, "use_cpu": False, "dataloader_pin_memory": False}


ADAPTERS = {
    "frozen": {},
    "copy": {"modules_to_save": ["lm_head"]},
    "LoRA": {"target_modules": ["lm_head"]},
}


def _zero_3(rank, family, sft, head, folder):
    settings = with_deepspeed(rank, 3) | {"gradient_accumulation_steps": 2}
    model, reference, batch = make_case(family, dtype=torch.float32)
    if head in ADAPTERS:
        model = peft.get_peft_model(model, lora(**ADAPTERS[head]))
        reference = Reference(copy.deepcopy(model).double(), shifts=True)
    if head == "loaded":  # in shards, after which F.linear is a Function of DeepSpeed's
        model.save_pretrained(folder)
        torch.distributed.barrier()
        arguments = transformers.TrainingArguments(folder, **settings)
        model = type(model).from_pretrained(arguments.output_dir)
        assert "deepspeed" in torch.nn.functional.linear.__module__
    if head == "read":
        model.lm_head.register_forward_hook(lambda _, __, logits: logits + 0)
    built, maker = watch_head(model), make_sft_trainer if sft else make_trainer
    trainer = patch_trainer(maker(model, batch, folder, settings=settings), q=0.3)
    loss = reference.loss(batch, q=0.3)
    reference.step(loss)
    unfused = head in ("read", "LoRA")
    with pytest.warns(UserWarning, match="builds") if unfused else nullcontext():
        assert_close(torch.tensor(trainer.train().training_loss), loss)
        evaluated = trainer.evaluate()["eval_loss"]
    assert_close(torch.tensor(evaluated), reference.loss(batch, q=0.3))
    assert bool(built) == unfused and not model.get_output_embeddings().weight.numel()
    reference.assert_same_update(model, torch.float32)


@pytest.mark.parametrize(
    ("family", "sft", "head"),
    [
        ("phi", False, "plain"),
        ("gemma2", True, "tied"),
        ("llama", True, "frozen"),
        ("llama", True, "copy"),
        ("llama", False, "LoRA"),
        ("llama", False, "read"),
        ("llama", True, "loaded"),
    ],
)
def test_zero_3(ranks, family, sft, head, tmp_path):
    ranks.run(_zero_3, family, sft, head, tmp_path)


def _trls_other_trainer(rank, name, case, folder):
    # The ranks share precomputed scores through the data set's cache, which one in memory lacks.
    datasets.Dataset._get_cache_file_path = lambda _, fingerprint: f"{folder / fingerprint}.arrow"

    def make(place):
        return heads.make(name, folder / f"{place}{rank}", **case, **with_deepspeed(rank, 3))

    expected = heads.train(make("stock"))
    ours = heads.train_on_our_head if not case.get("use_weighting") else _train_patched
    heads.assert_same_training(ours(make("ours")), expected)


def _train_patched(trainer):
    return heads.train(patch_trainer(trainer))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *((name, {"family": "phi"}) for name in heads.TRAINERS),
        ("DPO", {"family": "gemma2", "config": {"unpadded_vocab_size": 60}}),
        ("DPO", {"lora": True, "gradient_checkpointing": True}),
        ("DPO", {"use_weighting": True}),
        ("DPO", {"precompute_ref_log_probs": True}),
        ("Distillation", {"teachers": 2}),
    ],
    ids=str,
)
def test_trls_other_trainers_under_zero_3(ranks, name, case, tmp_path):
    ranks.run(_trls_other_trainer, name, case, tmp_path)


def _memory(rank, name, folder):
    plain = step_bytes(name, folder, **with_deepspeed(rank, 0))
    sharded = step_bytes(name, folder, **with_deepspeed(rank, 3))
    assert sharded <= 1.2 * plain + HEAD_BYTES


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_the_memory_of_a_step_under_zero_3(ranks, name, tmp_path):
    ranks.run(_memory, name, tmp_path)


class OwnEngineStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.backward(loss := model(**inputs).loss)
        model.step()
        return loss.detach()


def _refusals(rank, folder):
    def settings():
        return with_deepspeed(rank, 2) | {"gradient_accumulation_steps": 1}

    for kind in (OwnLoss, DroppedLoss, OwnEngineStep, transformers.Trainer):
        given, (model, reference, batch) = settings(), make_case(dtype=torch.float32)
        error = pytest.raises(TypeError, match=f"{kind.__name__} trains on one")
        if kind is transformers.Trainer:
            stock, error = model.forward, pytest.raises(RuntimeError, match="are not the labels")
            model.forward = lambda input_ids, labels, f=stock: f(input_ids, labels=labels.flip(1))
        with error:
            patch_trainer(make_trainer(model, batch, folder, kind, given), q=0.1).train()
        assert torch.equal(weights(model), reference.start)

    class Own(trl.DistillationTrainer):
        def _compute_loss(self, student, *arguments):
            return student.lm_head.weight.sum(), *super()._compute_loss(student, *arguments)[1:]

    trainer = heads.make("Distillation", folder / str(rank), kind=Own, **settings())
    start = weights(trainer.model)
    with pytest.raises(TypeError, match="Own has a loss of its own"):
        patch_trainer(trainer).train()
    assert torch.equal(weights(trainer.model), start)


def test_every_refusal_comes_before_the_engine_steps(ranks, tmp_path):
    ranks.run(_refusals, tmp_path)


def _with_ulysses(rank, stage):
    settings = with_deepspeed(rank, stage)
    handler = DeepSpeedSequenceParallelConfig(
        sp_seq_length_is_variable=True, sp_attn_implementation="sdpa", sp_disable_in_eval=True
    )
    parallelism = ParallelismConfig(sp_size=2, sp_backend="deepspeed", sp_handler=handler)
    return settings | {"parallelism_config": parallelism}


def _router_loss(model, tokens):
    """Each rank balances the experts over its own half of a sequence."""
    (logits,) = model(tokens[None], output_router_logits=True).router_logits
    return sum(load_balancing_loss_func((half,), 3, 2) for half in logits.chunk(2)) / 2


def _ulysses(rank, family, stage, sft, folder):
    settings = _with_ulysses(rank, stage) | {"average_tokens_across_devices": sft}
    model, reference, batch = make_case(family, dtype=torch.float32, num_key_value_heads=2)
    batch["sample_weight"] = torch.rand(4, 12)
    logits, target, _ = reference.rows(batch)
    nll, loss = expect(logits, target).nll[target != -100].mean(), reference.loss(batch, q=0.3)
    if family == "mixtral":
        settings["router_aux_loss_coef"] = 0.5
        loss = loss + 0.5 * sum(_router_loss(reference.model, x) for x in batch["input_ids"]) / 4
    reference.step(loss)

    given = batch if sft else batch | {"position_ids": torch.arange(12).expand(4, 12)}
    built, maker = watch_head(model), make_sft_trainer if sft else make_trainer
    trainer = maker(model, given, folder, settings=settings)
    if stage == 3:
        old = mock.patch("deepspeed.__version__", "0.20.1")
        with old, pytest.raises(TypeError, match=r"upgrade to 0\.20\.2"):
            patch_trainer(trainer, **WEIGHTED, q=0.3)
    patch_trainer(trainer, **WEIGHTED, q=0.3).train()
    reference.assert_same_update(model, torch.float32)
    logs = trainer.state.log_history[0]
    assert_close(torch.tensor([logs["loss"], logs["nll"]]), torch.stack([loss, nll]))
    assert not built and logs.get("num_tokens") == (48 if sft else None)
    if family != "mixtral":
        reference.model.eval()  # or it would take Ulysses' attention too
        assert_close(torch.tensor(trainer.evaluate()["eval_loss"]), reference.loss(batch, q=0.3))


def _own_loader(rank, folder):
    settings = _with_ulysses(rank, 2)
    model, reference, batch = make_case(dtype=torch.float32, num_key_value_heads=2)
    batch |= {"sample_weight": torch.rand(4, 12), "position_ids": torch.arange(12).expand(4, 12)}
    trainer = patch_trainer(
        make_trainer(model, batch, folder, settings=settings), **WEIGHTED, q=0.3
    )
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(trainer.train_dataset)
    with pytest.raises(ValueError, match="only the trainer's own data loader"):
        trainer.train()
    assert torch.equal(weights(model), reference.start)


@pytest.mark.parametrize(
    "job",
    [
        (_ulysses, "llama", 2, False),
        (_ulysses, "llama", 3, True),
        (_ulysses, "mixtral", 1, True),
        (_own_loader,),
    ],
    ids=["ZeRO-2", "ZeRO-3 and TRL", "a router", "weights from the user's loader"],
)
def test_ulysses_with_accumulation_and_weights(ranks, job, tmp_path):
    try:
        ranks.run(*job, tmp_path)
    finally:
        ranks.stop()  # it has replaced Transformers' attention
