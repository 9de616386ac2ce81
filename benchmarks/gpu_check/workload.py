"""A small visit to every kind of kernel, for compute-sanitizer to watch."""

from __future__ import annotations

import argparse
import itertools
from typing import Any

import torch

import rjm_fast

from ..harness.arguments import usable_device

# Few classes, rows that fit on chip, odd rows, very wide rows, and planes of few and many classes.
SHAPES = ((301, 10), (37, 1003), (140, 50257), (2, 1_000_003), (2, 21, 9, 31), (2, 700, 33))
_SOFT: dict[str, Any] = {"label_smoothing": 0.1, "softcap": 20.0, "reduction": "none"}


def visit(backend: str, device: torch.device) -> None:
    forms = ((torch.bfloat16, False), (torch.float32, True))
    for shape, (dtype, soft) in itertools.product(SHAPES, forms):
        leaf = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
        target = torch.randint(shape[1], shape[:1] + shape[2:], device=device)
        target.view(-1)[1::4] = -100
        loss = rjm_fast.rjm_loss(
            leaf * 1,
            leaf.detach().softmax(1) if soft else target,
            inplace_backward=soft,
            backend=backend,
            **(_SOFT if soft else {}),
        )
        (grad,) = torch.autograd.grad((loss * 3).sum(), leaf)
        if not (loss.isfinite().all() and grad.isfinite().all() and grad.any()):
            raise SystemExit(f"{backend} is wrong at {shape}, {dtype}")
        if not soft:
            if device.type == "cuda":
                target.view(-1)[0] = 2**32 + 1  # must not be followed
            logits, weight = leaf.detach(), leaf.new_ones(shape[1])
            rjm_fast.rjm_loss_and_grad(logits, target, out=logits, weight=weight, backend=backend)


def visit_heads(backend: str, device: torch.device) -> None:
    """With an odd vocabulary, exact and sampled. Distillation has no CUDA kernel."""
    hidden, weight = (
        torch.randn(rows, 1024, dtype=torch.bfloat16, device=device, requires_grad=True)
        for rows in (140, 50257)
    )
    target = torch.randint(len(weight), (len(hidden),), device=device)
    for samples in (None, 256):
        options: dict[str, Any] = {"grad_samples": samples, "backend": backend}
        loss = rjm_fast.linear_cross_entropy(hidden, weight, target, **options)
        if backend != "cuda":
            teacher = hidden.detach() / 2, weight.detach()
            loss = loss + rjm_fast.linear_distillation_loss(hidden, weight, *teacher, **options)
        if not all(
            x.isfinite().all() and x.any() for x in torch.autograd.grad(loss, (hidden, weight))
        ):
            raise SystemExit(f"{backend}'s head is wrong with grad_samples={samples}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("--device", type=usable_device, default="cuda")
    arguments = vars(parser.parse_args())
    visit(**arguments)
    visit_heads(**arguments)
