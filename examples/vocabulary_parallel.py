"""Trains a head whose classes are shared out among the ranks.

torchrun --standalone --nproc-per-node 2 examples/vocabulary_parallel.py
"""

import os

import torch
import torch.distributed as dist

import rjm_fast

CLASSES, FEATURES, TOKENS, STEPS = 20_001, 64, 256, 30


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank has the same body and the same batch.
    torch.manual_seed(0)
    body = torch.nn.Embedding(CLASSES, FEATURES).to(device)
    tokens = torch.randint(CLASSES, (TOKENS,)).to(device)
    target = (7 * tokens + 1) % CLASSES

    # Each has its own classes, and its own rows of the head.
    torch.manual_seed(1 + rank)
    start, stop = CLASSES * rank // ranks, CLASSES * (rank + 1) // ranks
    head = rjm_fast.LinearRJMLoss(
        FEATURES,
        stop - start,
        device=device,
        ce_weight=0.1,
        return_stats=True,
        process_group=dist.group.WORLD,
        class_range=(start, CLASSES),
    )

    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=0.01)
    for step in range(1, STEPS + 1):
        # The loss and the body's gradient are whole on every rank: nothing more to reduce.
        loss, stats = head(body(tokens), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            accuracy = (stats.prediction == target).float().mean()
            print(f"step {step}: loss {loss:.3f}, accuracy {accuracy:.0%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
