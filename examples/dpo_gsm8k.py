"""Teaches a small chat model to prefer right answers: python examples/dpo_gsm8k.py [FOLDER [STEPS]]

Each GSM8K answer is preferred to the answer of the next question. FOLDER holds train.jsonl.
Without it the data comes from the Hugging Face Hub. With several GPUs, start it with torchrun.
"""

import itertools
import sys

import torch
from datasets import Dataset, load_dataset
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer

import rjm_fast

data = load_dataset(sys.argv[1]) if sys.argv[1:] else load_dataset("openai/gsm8k", "main")
problems = data["train"].take(1000).to_list()
pairs = [
    {
        "prompt": [{"role": "user", "content": own["question"]}],
        "chosen": [{"role": "assistant", "content": own["answer"]}],
        "rejected": [{"role": "assistant", "content": other["answer"]}],
    }
    for own, other in itertools.pairwise(problems)
]
settings = DPOConfig(
    "build/dpo_gsm8k",
    max_steps=int(sys.argv[2]) if sys.argv[2:] else 100,
    per_device_train_batch_size=1,
    learning_rate=1e-5,
    logging_steps=1,
    save_strategy="no",
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),  # most CPUs are far slower in it
)
trainer = DPOTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct", args=settings, train_dataset=Dataset.from_list(pairs)
)
rjm_fast.hf.patch_trainer(trainer)  # the one new line

trainer.train()
