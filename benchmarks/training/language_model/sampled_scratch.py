"""Trains a small language model from scratch on GSM8K, with exact and with sampled gradients.

It has the whole vocabulary of --model, and embeddings that are tied or untied. The rate is chosen
by the exact run's validation perplexity, with seed 0. The other seeds are scored on test problems.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import rjm_fast
from rjm_fast._cli.measurement import clock

from ...harness.arguments import InputError, positive_integer
from ...harness.cache import Recorder
from .. import command
from ..files import digest_tensors
from . import sampled, text, training

_RATES = [0.004 * 2**power for power in range(-6, 5)]
_FIRST_RATE = 0.004
_ROWS, _CONTEXT, _LAYERS, _HEADS, _CHECKPOINTS = 2, 64, 2, 2, 5
# By how often a token is a target in the training text.
_FREQUENCIES = {"0": 0, "1 to 9": 1, "10 to 99": 10, "100 to 999": 100, "1,000 or more": 1000}


def _clock(device: torch.device) -> float:
    """On a CPU it counts the time of this process's threads, which other programs do not add to."""
    return time.process_time() if device.type == "cpu" else clock(device)


def _frequency_groups(splits: dict[str, text.Batch], classes: int) -> dict[str, Tensor]:
    """Return which test targets each group has."""
    counts = splits["train"].targets.flatten().bincount(minlength=classes)
    least = counts.new_tensor([*_FREQUENCIES.values()])
    groups = torch.bucketize(counts[splits["test"].targets.flatten()], least, right=True) - 1
    return {name: groups == number for number, name in enumerate(_FREQUENCIES)}


def _train(
    splits: dict[str, text.Batch], protocol: dict[str, Any], job: command.Job
) -> dict[str, Any]:
    steps, classes, width = (protocol[name] for name in ("steps", "classes", "width"))
    device = splits["train"].inputs.device
    sizes = {"vocab_size": classes, "hidden_size": width, "intermediate_size": 2 * width}
    sizes |= {"num_hidden_layers": _LAYERS, "num_attention_heads": _HEADS}
    torch.manual_seed(job["seed"])
    config = LlamaConfig.from_dict({**sizes, "tie_word_embeddings": job["tied"]})
    model: Any = LlamaForCausalLM(config)
    batches = text.batches(splits["train"], classes, steps, _ROWS, 0.0, job["seed"])
    curves: dict[str, list[float]] = {"seconds": [], "nll": []}
    started = _clock(device)

    def checkpoint() -> dict[str, float]:
        nonlocal started
        curves["seconds"].append(_clock(device) - started)
        scores = sampled.scores(model, splits["validation"])
        curves["nll"].append(scores["nll"])
        model.train()
        started = _clock(device) - curves["seconds"][-1]
        return scores

    def loss(numbered: tuple[int, text.Batch], done: float) -> Tensor:
        step, (inputs, targets) = numbered
        if step and step % -(-steps // _CHECKPOINTS) == 0:
            checkpoint()
        head = model.model(inputs, use_cache=False).last_hidden_state, model.lm_head.weight
        return rjm_fast.linear_cross_entropy(*head, targets, grad_samples=job["samples"])

    training.train(model.to(device), [*enumerate(batches)], job["rate"], loss)
    scores: dict[str, Any] = {"validation": checkpoint()}
    nll, hits = training.score_tokens(model, splits["test"])
    scores["test"] = {"nll": float(nll.mean()), "accuracy": 100 * float(hits.float().mean())}
    groups = _frequency_groups(splits, classes)
    scores["by_frequency"] = {name: float(nll[group].mean()) for name, group in groups.items()}
    return {"scores": scores, "curves": curves}


def _experiment(options: argparse.Namespace) -> Recorder:
    if options.width % (2 * _HEADS):
        raise InputError(f"--width must be a multiple of {2 * _HEADS}, and is {options.width}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        raise InputError(f"could not load the tokenizer of {options.model}: {error}") from error
    steps, held_out = (3, 1) if options.quick else (options.steps, 32)
    counts = {"train": steps * _ROWS, "validation": held_out, "test": 4 * held_out}
    splits = sampled.gsm8k(options, tokenizer, _CONTEXT, **counts)
    sizes = {name: split.targets.numel() for name, split in splits.items()}
    groups = _frequency_groups(splits, len(tokenizer))
    protocol = {
        "data": {**sizes, "digest": digest_tensors(*(split.targets for split in splits.values()))},
        "test_tokens": {name: int(group.sum()) for name, group in groups.items()},
        "classes": len(tokenizer),
        "width": options.width,
        "layers": _LAYERS,
        "batch": [_ROWS, _CONTEXT],
        "steps": steps,
    }
    recorder = command.record("sampled_scratch", protocol, options, ["transformers"])
    rates = options.rate or ([_FIRST_RATE] if options.quick else _RATES)
    train = functools.partial(_train, splits, protocol)
    for job in command.jobs(options, tied=(True, False), compared=sampled.gradients(options)):
        sampled.add_at_rate_of_exact(recorder, job, rates, _FIRST_RATE, train)
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    data = "a folder with gsm8k/train.jsonl and test.jsonl"
    parser = sampled.parser("sampled_scratch", __doc__, data, steps=1000, samples=[2048, 512, 128])
    parser.add_argument("--width", type=positive_integer, default=96, help="default: %(default)s")
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
