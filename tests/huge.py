"""Logits of more than 2**31 elements, on any device."""

import torch

from .reference import assert_close, expect
from .samples import make_case

HUGE_SHAPES = [(65536, 50257), (2**27 + 64, 17), (130, 17, 1000, 1000)]


def check_the_last_rows(step, shape, device):
    logits = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    target = torch.zeros(shape[:1] + shape[2:], dtype=torch.long, device=device)
    last = slice(-3, None) if len(shape) == 2 else slice(-1, None)
    logits[last], target[last], _ = make_case(logits[last].shape, torch.bfloat16, device=device)
    expected = expect(logits[last], target[last], reduction="none")
    loss, grad = step(logits, target, out=logits, reduction="none")
    assert_close(loss[last], expected.loss)
    assert_close(grad[last], expected.grad)
    assert_close(grad[:1], expect(torch.zeros_like(grad[:1]), target[:1], reduction="sum").grad)
