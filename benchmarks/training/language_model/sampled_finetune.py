"""Fine-tunes a pretrained model on GSM8K with SFTTrainer, with exact and with sampled gradients.

It trains all weights, or LoRA. The exact gradient under bfloat16 autocast shows how large a gap
users accept already. The rate is chosen by the exact float32 run's validation perplexity, with
seed 0. The other seeds are scored on test problems, and on a text of another kind.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

import rjm_fast.hf

from ...harness.cache import Recorder
from .. import command, readers
from ..files import digest_tensors
from . import sampled, text

_RATES = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
_FIRST_RATES = {"full": 1e-4, "lora": 1e-3}
_CONTEXT, _LORA_RANK = 128, 16


def _train(
    tokenizer: Any, pretrained: Any, splits: dict[str, text.Batch], steps: int, job: command.Job
) -> dict[str, Any]:
    inputs = splits["train"].inputs
    torch.manual_seed(job["seed"])  # for the adapters
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        settings = SFTConfig(
            folder,
            max_steps=steps,
            warmup_steps=steps // 10,
            per_device_train_batch_size=1,
            learning_rate=job["rate"],
            seed=job["seed"],
            bf16=job["bfloat16"],
            use_cpu=inputs.is_cpu,
            gradient_checkpointing=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        adapters = LoraConfig(r=_LORA_RANK, target_modules="all-linear")
        trainer: Any = SFTTrainer(
            copy.deepcopy(pretrained),
            settings,
            train_dataset=Dataset.from_dict({"input_ids": inputs.tolist()}),
            processing_class=tokenizer,
            peft_config=adapters if job["trains"] == "lora" else None,
        )
        # At q=0 the loss is half of cross entropy, and ce_weight adds the other half.
        rjm_fast.hf.patch_trainer(trainer, q=0, ce_weight=0.5, grad_samples=job["samples"])
        trainer.train()
    # Every run is scored in float32.
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    held_out = ("validation", "test", "other")
    return {"scores": {name: sampled.scores(model, splits[name]) for name in held_out}}


def _experiment(options: argparse.Namespace) -> Recorder:
    other = readers.text(text.find(options))
    tokenizer, pretrained, identity = readers.pretrained(AutoModelForCausalLM, options.model)
    steps, held_out = (2, 1) if options.quick else (options.steps, 8)
    # The seed chooses among many more windows than a run takes.
    counts = {"train": 100 * steps, "validation": held_out, "test": 2 * held_out}
    splits = sampled.gsm8k(options, tokenizer, _CONTEXT, **counts)
    splits["other"] = sampled.windows_of(other, tokenizer, _CONTEXT, held_out, options.device)
    sizes = {name: split.targets.numel() for name, split in splits.items()}
    protocol = {
        "data": {**sizes, "digest": digest_tensors(*(split.targets for split in splits.values()))},
        "model": identity,
        "batch": [1, _CONTEXT],
        "steps": steps,
    }
    libraries = ["transformers", "trl", "peft"]
    recorder = command.record("sampled_finetune", protocol, options, libraries)
    train = functools.partial(_train, tokenizer, pretrained, splits, steps)
    compared = [*sampled.gradients(options), {"samples": None, "bfloat16": True}]
    for job in command.jobs(options, trains=_FIRST_RATES, compared=compared):
        start = _FIRST_RATES[job["trains"]]
        rates = options.rate or ([start] if options.quick else _RATES)
        sampled.add_at_rate_of_exact(recorder, job, rates, start, train)
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    data = f"a folder with gsm8k/train.jsonl, gsm8k/test.jsonl and text/{text.NAME}"
    parser = sampled.parser("sampled_finetune", __doc__, data, steps=30, samples=[2048])
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
