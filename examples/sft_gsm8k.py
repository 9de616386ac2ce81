"""Fine-tunes a small chat model on GSM8K with TRL: python examples/sft_gsm8k.py [FOLDER [STEPS]]

FOLDER holds train.jsonl and test.jsonl. Without it the data comes from the Hugging Face Hub.
It takes one GPU if there is any. To use them all, start it with torchrun --nproc-per-node gpu.
"""

import os
import sys

import torch
from datasets import load_dataset
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

import rjm_fast


def as_chat(row: dict[str, str]) -> dict[str, list[dict[str, str]]]:
    return {
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }


if "LOCAL_RANK" not in os.environ:  # TRL refuses several GPUs in one process
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

data = load_dataset(sys.argv[1]) if sys.argv[1:] else load_dataset("openai/gsm8k", "main")
data = data.map(as_chat, remove_columns=["question", "answer"])
settings = SFTConfig(
    "build/sft_gsm8k",
    max_steps=int(sys.argv[2]) if sys.argv[2:] else 100,
    per_device_train_batch_size=4,
    learning_rate=1e-4,
    eval_on_start=True,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),  # most CPUs are far slower in it
)
trainer = SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    settings,
    train_dataset=data["train"],
    eval_dataset=data["test"].take(32),
)
rjm_fast.hf.patch_trainer(trainer, q=0.1)  # the one new line

trainer.train()
before = trainer.state.log_history[0]["eval_perplexity"]
print(f"Perplexity of the answers: {before:.2f}, then {trainer.evaluate()['eval_perplexity']:.2f}")
