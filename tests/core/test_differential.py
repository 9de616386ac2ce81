"""Wherever F.cross_entropy's gradient is right, ours is right or we raise."""

import collections
import contextlib
import functools
import os
import random

import torch
import torch.nn.functional as F
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rjm_fast
from rjm_fast._ops import guess

from ..reference import relative_error

CONTEXTS = ["checkpoint", "reentrant", "offload", "strides", "mode"]
# The first value of each is the plain one.
CHOICES = {
    "around_producer": [None, *CONTEXTS],
    "around_loss": [None, *CONTEXTS],
    "around_all": [None, *CONTEXTS],
    "producer": ["linear", "tanh", "scaled", "compiled", "compiled with penalty"],
    "shared": [None, "before", "after", "closure", "second loss"],
    "change": [None, "logits", "target", "loss", "logits before"],
    "backward": ["once", "twice", "compiled autograd"],
    "loss": ["logits", "compiled", "head"],
    "reduction": ["mean", "none"],
    "grad_output": [1.0, 0.25],
    "cold": [False, True],
}


def draw(seed):
    generator = random.Random(seed)
    drawn = {
        name: generator.choice(values[1:]) if generator.random() < 0.3 else values[0]
        for name, values in CHOICES.items()
    }
    return drawn | {"inplace": generator.random() < 0.6}


def within(context, function, *arguments):
    if context in ("checkpoint", "reentrant"):
        return checkpoint(function, *arguments, use_reentrant=context == "reentrant")
    manager = {
        None: contextlib.nullcontext,
        "offload": save_on_cpu,
        "strides": lambda: saved_tensors_hooks(
            torch.Tensor.detach, lambda x: torch.stack([x, x], -1)[..., 0]
        ),
        "mode": lambda: FlopCounterMode(display=False),
    }[context]
    with manager():
        return function(*arguments)


def penalty(logits):
    return logits.logsumexp(-1).square().mean() / 8


def produce(kind, hidden, matrix):
    logits = F.linear(hidden, matrix)
    logits = logits.tanh() if kind == "tanh" else logits.mul_(0.5) if kind == "scaled" else logits
    return logits, penalty(logits) if "penalty" in kind else hidden.sum() * 0


def our_loss(rows, target, reduction, inplace):
    return rjm_fast.cross_entropy(rows, target, reduction=reduction, inplace_backward=inplace)


def our_head(rows, target, reduction, inplace):
    identity = torch.eye(rows.shape[-1], dtype=rows.dtype)
    return rjm_fast.linear_cross_entropy(rows, identity, target, reduction=reduction)


def torchs_loss(rows, target, reduction, inplace):
    return F.cross_entropy(rows, target, reduction=reduction)


@functools.cache
def compiled(function):
    return torch.compile(function, backend="aot_eager", dynamic=False)


def gradient(criterion, drawn, plain=False):
    """Return the gradient of one step. A plain one leaves out all that should not change it."""
    generator = torch.Generator().manual_seed(0)
    hidden, matrix = (
        torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 4, 5), (20, 5))
    )
    labels = torch.randint(20, (8,), generator=generator)
    around = (lambda _, function, *arguments: function(*arguments)) if plain else within
    kind, shared, change = drawn["producer"], drawn["shared"], drawn["change"]
    producer = functools.partial(produce if plain or "compiled" not in kind else compiled(produce))

    def step(hidden, matrix):
        target = labels.clone()
        logits, other = around(drawn["around_producer"], producer, kind, hidden, matrix)
        if change == "logits before":
            logits = logits / 2 if plain else logits.div_(2)
        if shared == "before":
            other = other + penalty(logits)
        elif shared == "closure":
            other = other + around("checkpoint", lambda: penalty(logits))

        def loss_of(logits):
            return criterion(logits.view(8, 20), target, drawn["reduction"], drawn["inplace"])

        loss = around(drawn["around_loss"], loss_of, logits)
        if shared == "after":
            other = other + penalty(logits)
        elif shared == "second loss":
            other = other + 3 * loss_of(logits).sum()
        if change == "loss":
            loss = loss * 2 if plain else loss.mul_(2)
        elif change == "logits" and not plain:
            logits.div_(2)
        elif change == "target" and not plain:
            target.zero_()
        return loss.sum() + other

    loss = around(drawn["around_all"], step, hidden, matrix) * drawn["grad_output"]
    if drawn["backward"] == "twice":
        loss.backward(retain_graph=True)
    with contextlib.ExitStack() as stack:
        if drawn["backward"] == "compiled autograd" and not plain:
            compiler = torch.compile(backend="eager")
            stack.enter_context(torch._dynamo.compiled_autograd._enable(compiler))
        loss.backward()
    return torch.cat([hidden.grad.flatten(), matrix.grad.flatten()])


def outcome(criterion, drawn):
    expected = gradient(torchs_loss, drawn, plain=True)
    if drawn["loss"] == "compiled":
        criterion = compiled(criterion)
    try:
        actual = gradient(criterion, drawn)
    except RuntimeError:
        return "raised"
    return "right" if relative_error(actual, expected) < 1e-12 else "wrong"


@torch._dynamo.config.patch(recompile_limit=1000, accumulated_recompile_limit=1000)
def test_composed_contexts():
    seeds = range(int(os.environ.get("RJM_TEST_CONTEXTS", 120)))
    torch.compiler.reset()
    counts = collections.Counter()
    for drawn in map(draw, seeds):
        if outcome(torchs_loss, drawn) != "right":
            continue
        if drawn["cold"]:
            guess.histories.clear()
        ours = outcome(our_head if drawn["loss"] == "head" else our_loss, drawn)
        # Compiled autograd unpacks a Python node's tensors twice inside a reentrant checkpoint.
        nested = drawn["backward"] == "compiled autograd" and "reentrant" in drawn.values()
        may_raise = nested or drawn["change"] in ("logits", "target")
        assert ours == "right" or (ours == "raised" and may_raise), (ours, drawn)
        counts[ours] += 1
    assert counts["right"] > len(seeds) / 2
