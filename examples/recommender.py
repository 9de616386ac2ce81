"""Trains a recommender over a million items with the full softmax, and measures its hit rate.

python examples/recommender.py [ITEMS [STEPS]]

The shoppers are synthetic. Each has a taste, which is a few items of the catalogue, and the model
predicts a purchase from the earlier ones. Those are masked, in training and in ranking.
"""

import sys

import torch
from torch import Tensor, nn

import rjm_fast

items = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
steps = int(sys.argv[2]) if sys.argv[2:] else 40
TASTES, ITEMS_A_TASTE, HISTORY, FEATURES, BATCH_SIZE, SHOWN = 50, 20, 8, 32, 256, 10
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
tastes = torch.randperm(items)[: TASTES * ITEMS_A_TASTE].view(TASTES, ITEMS_A_TASTE)


def shoppers() -> tuple[Tensor, Tensor]:
    """Return what each has bought, and what each buys next."""
    order = torch.rand(BATCH_SIZE, ITEMS_A_TASTE).argsort(1)[:, : HISTORY + 1]
    bought = tastes[torch.randint(TASTES, (BATCH_SIZE,))].gather(1, order).to(device)
    return bought[:, :-1], bought[:, -1]


def masking(seen: Tensor) -> tuple[Tensor, Tensor]:
    """Return offsets that mask the seen items."""
    return seen, torch.full(seen.shape, -torch.inf, device=device)


encoder = nn.EmbeddingBag(items, FEATURES, device=device)
head = rjm_fast.LinearCrossEntropyLoss(FEATURES, items, device=device)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=0.1, fused=True)
for step in range(steps):
    seen, target = shoppers()
    loss = head(encoder(seen), target, logit_offsets=masking(seen))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step + 1}: cross entropy {loss.item():.3f}")

seen, target = shoppers()
best = rjm_fast.linear_topk(encoder(seen), head.linear.weight, SHOWN, logit_offsets=masking(seen))
hit_rate = (best.ids == target.unsqueeze(1)).any(1).float().mean().item()
ceiling = SHOWN / (ITEMS_A_TASTE - HISTORY)
print(f"hit rate at {SHOWN}: {hit_rate:.1%}, where knowing each taste would give {ceiling:.1%}")
