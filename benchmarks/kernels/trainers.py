"""A whole step of a TRL trainer on a real model: forward, backward and the optimiser's update."""

from __future__ import annotations

import contextlib
import itertools
import sys
import tempfile
from typing import Any
from unittest import mock

import torch
from datasets import Dataset
from transformers import Trainer
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

import rjm_fast.hf
from rjm_fast._cli.measurement import Trial

from ..training import readers
from . import cases as c
from . import real


def _trainer(contender: str, case: c.Case, device: torch.device, folder: str) -> Any:
    """TRL's defaults hold, such as gradient checkpointing, and the data is one batch."""
    batch, model = case.shape[0], real.HUB + case.models[0]
    problems = readers.problems(case.data, "train")
    # A rejected answer is the next problem's.
    rows = [(f"{x[0]}\n", x[1], y[1]) for x, y in itertools.pairwise(problems[: batch + 1])]
    settings: dict[str, Any] = {
        "max_steps": 1,
        "per_device_train_batch_size": batch,
        "learning_rate": 0.0,  # or the model would learn its one batch by heart
        "bf16": c.AUTOCAST in case.options,
        "use_cpu": device.type == "cpu",
        "save_strategy": "no",
        "disable_tqdm": True,
        "model_init_kwargs": {"dtype": "float32"},
    }
    options: dict[str, Any] = {"grad_samples": c.GRAD_SAMPLES} if c.SAMPLED in case.options else {}
    trainer: Any
    if case.job == c.DPO:
        data = Dataset.from_list([{"prompt": x, "chosen": y, "rejected": z} for x, y, z in rows])
        trainer = DPOTrainer(model, args=DPOConfig(folder, **settings), train_dataset=data)
    else:
        data = Dataset.from_list([{"prompt": x, "completion": y} for x, y, _ in rows])
        trainer = SFTTrainer(model, SFTConfig(folder, **settings), train_dataset=data)
        options |= {"q": 0, "ce_weight": 0.5}  # cross entropy, as the peers train
    if contender == c.TRAINER:
        return Trainer(trainer.model, trainer.args, trainer.data_collator, trainer.train_dataset)
    if contender.startswith(c.OURS):
        rjm_fast.hf.patch_trainer(trainer, backend=c.backend_of(contender), **options)
    return trainer


def trial_for(contender: str, case: c.Case, device: torch.device) -> Trial:
    """The first call is the trainer's own loop, which sets up what the later ones repeat."""
    folder = tempfile.TemporaryDirectory()
    trainer = _trainer(contender, case, device, folder.name)
    (batch,), targets = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, device)
    route: Any = contextlib.nullcontext()
    if contender == c.TRL_DROPPING:
        # Its forward then takes the GPU's route, and its kernel does not.
        route = mock.patch("trl.trainer.utils._use_triton", return_value=True)

    def train() -> float:
        with folder, route, contextlib.redirect_stdout(sys.stderr):
            return trainer.train().training_loss

    def step() -> float:
        with route:
            loss = trainer.training_step(trainer.model, dict(batch), targets)
        trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        return loss.item()

    return itertools.chain([train], itertools.repeat(step)).__next__
