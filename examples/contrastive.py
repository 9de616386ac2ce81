"""Trains two encoders as CLIP does, with a learned scale, and never holds the similarities.

python examples/contrastive.py [BATCH_SIZE [STEPS]]

The pairs are synthetic: two noisy views of one hidden vector.
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rjm_fast

batch_size = int(sys.argv[1]) if sys.argv[1:] else 8192
steps = int(sys.argv[2]) if sys.argv[2:] else 40
CONTENT, INPUTS, FEATURES = 24, 96, 32
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
views = torch.randn(2, CONTENT, INPUTS, device=device) / math.sqrt(CONTENT)
encoders = nn.ModuleList(nn.Linear(INPUTS, FEATURES, device=device) for _ in views)
log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07), device=device))
partner = torch.arange(batch_size, device=device)


def encoded_pairs() -> list[Tensor]:
    clean = torch.randn(batch_size, CONTENT, device=device) @ views
    noisy = clean + 0.5 * torch.randn_like(clean)
    return [F.normalize(encoder(view)) for encoder, view in zip(encoders, noisy, strict=True)]


optimizer = torch.optim.Adam([*encoders.parameters(), log_scale], lr=0.02)
for step in range(steps):
    (images, texts), scale = encoded_pairs(), log_scale.exp()
    # Each side is the other's head: its rows are the classes.
    to_texts = rjm_fast.linear_cross_entropy(images, texts, partner, logit_scale=scale)
    to_images = rjm_fast.linear_cross_entropy(texts, images, partner, logit_scale=scale)
    loss = (to_texts + to_images) / 2
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step + 1}: loss {loss.item():.3f}, scale {scale.item():.1f}")

images, texts = encoded_pairs()
found = rjm_fast.linear_topk(images, texts, 1).ids.squeeze(1)
recall = (found == partner).float().mean().item()
print(f"{recall:.1%} of new images find their own text among {batch_size}")
