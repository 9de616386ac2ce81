"""Distils GPT-2 into DistilGPT-2 from a cache of its top classes, with the teacher long gone.

python examples/offline_distillation.py [FOLDER [STEPS]]

The text is GSM8K's. FOLDER holds train.jsonl. Without it the data comes from the Hugging Face Hub.
"""

import sys

import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import rjm_fast

TEACHER, STUDENT = "openai-community/gpt2", "distilbert/distilgpt2"
K, BATCH_SIZE, BATCHES = 64, 4, 8
device = "cuda" if torch.cuda.is_available() else "cpu"
steps = int(sys.argv[2]) if sys.argv[2:] else 40

data = load_dataset(sys.argv[1]) if sys.argv[1:] else load_dataset("openai/gsm8k", "main")
tokenizer = AutoTokenizer.from_pretrained(TEACHER)
tokenizer.pad_token = tokenizer.eos_token
batches = [
    tokenizer(rows["question"], padding=True, return_tensors="pt").to(device)
    for rows in data["train"].take(BATCH_SIZE * BATCHES).iter(BATCH_SIZE)
]

# The cache holds K log-probabilities and ids for each token, in place of the whole vocabulary.
teacher = AutoModelForCausalLM.from_pretrained(TEACHER, device_map=device)
matrix = teacher.get_output_embeddings().weight
with torch.no_grad():
    cache = [
        rjm_fast.linear_topk(teacher.base_model(**batch)[0], matrix, min(K, len(matrix)))
        for batch in batches
    ]
del teacher, matrix

student = AutoModelForCausalLM.from_pretrained(STUDENT, device_map=device)
optimizer, losses = torch.optim.AdamW(student.parameters(), lr=5e-5), []
for step in range(steps):
    batch, (log_probs, ids) = batches[step % BATCHES], cache[step % BATCHES]
    hidden, matrix = student.base_model(**batch)[0], student.get_output_embeddings().weight
    is_token = batch["attention_mask"].bool()
    loss = rjm_fast.linear_topk_distillation_loss(hidden, matrix, log_probs, ids, mask=is_token)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    print(f"step {step + 1}: KL divergence {losses[-1]:.4f}")
