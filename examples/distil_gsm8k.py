"""Distils GPT-2 into DistilGPT-2: python examples/distil_gsm8k.py [FOLDER [STEPS]]

The prompts are GSM8K's questions. FOLDER holds train.jsonl. Without it the data comes from the
Hugging Face Hub. With several GPUs, start it with torchrun.
"""

import sys

import torch
from datasets import load_dataset
from trl.trainer.distillation_config import DistillationConfig
from trl.trainer.distillation_trainer import DistillationTrainer

import rjm_fast

data = load_dataset(sys.argv[1]) if sys.argv[1:] else load_dataset("openai/gsm8k", "main")
prompts = data["train"].take(1000).rename_column("question", "prompt").select_columns("prompt")
settings = DistillationConfig(
    "build/distil_gsm8k",
    max_steps=int(sys.argv[2]) if sys.argv[2:] else 100,
    per_device_train_batch_size=2,
    max_completion_length=32,
    learning_rate=1e-5,
    logging_steps=1,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),  # most CPUs are far slower in it
)
trainer = DistillationTrainer(
    "distilbert/distilgpt2",
    teacher_model="openai-community/gpt2",
    args=settings,
    train_dataset=prompts,
)
rjm_fast.hf.patch_trainer(trainer, q=0.5)  # the Jeffries-Matusita distance; without q, TRL's loss

trainer.train()
