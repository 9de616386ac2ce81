"""Trains a small language model at several values of q, on clean and on corrupted targets.

Each loss's learning rate is chosen by validation perplexity, with seed 0. The other seeds are
scored on a test text. Every loss is compared with q=0, which is half of cross entropy.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel

import rjm_fast

from ...harness.arguments import InputError, positive_integer
from ...harness.cache import Recorder
from .. import command, losses, readers, tuning
from ..files import digest_tensors
from . import text, training

_POWERS = "0 0.05 0.1 0.2 0.5 1 0:0.2"
_RATES = [0.01 * 2**power for power in range(-10, 6)]
_FIRST_RATE = 0.01
_ROWS, _CONTEXT, _LAYERS = 16, 32, 2
_HELD_OUT = 0.05  # of the text, for validation and again for the test
_GPT2 = {"n_layer": _LAYERS, "n_head": 2, "n_positions": _CONTEXT, "activation_function": "gelu"}
_UNUSED = {"bos_token_id": None, "eos_token_id": None}
_NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}


def tokenize(content: str, vocabulary: int) -> tuple[dict[str, torch.Tensor], int]:
    """Return each split's tokens and their number of kinds, learnt from the training text alone."""
    cut, end = (round(len(content) * (1 - parts * _HELD_OUT)) for parts in (2, 1))
    texts = {"train": content[:cut], "validation": content[cut:end], "test": content[end:]}
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([texts["train"]], vocabulary, show_progress=False)
    splits = {name: torch.tensor(tokenizer.encode(each).ids) for name, each in texts.items()}
    return splits, tokenizer.get_vocab_size()


def _train(
    splits: dict[str, text.Batch], protocol: dict[str, Any], job: command.Job
) -> dict[str, Any]:
    steps, classes, seed = protocol["steps"], protocol["classes"], job["seed"]
    torch.manual_seed(seed)
    sizes = {"vocab_size": classes, "n_embd": protocol["width"]}
    model: Any = GPT2LMHeadModel(GPT2Config.from_dict({**sizes, **_GPT2, **_UNUSED, **_NO_DROPOUT}))

    def loss(batch: text.Batch, done: float) -> torch.Tensor:
        hidden = model.transformer(batch.inputs, use_cache=False).last_hidden_state
        q = losses.q_at(job, done)
        return rjm_fast.linear_rjm_loss(hidden, model.lm_head.weight, batch.targets, q=q)

    batches = text.batches(splits["train"], classes, steps, _ROWS, job["noise"] / 100, seed)
    training.train(model.to(splits["train"].inputs.device), batches, job["rate"], loss)
    scores = {name: training.score(model, splits[name]) for name in ("validation", "test")}
    return {"scores": {name: {"nll": a, "accuracy": 100 * b} for name, (a, b) in scores.items()}}


def _experiment(options: argparse.Namespace) -> Recorder:
    if options.width % 2:
        raise InputError(f"--width must be even, for the two heads, and is {options.width}")
    path = text.find(options)
    content = readers.text(path)[: 10_000 if options.quick else None]
    tokens, classes = tokenize(content, options.vocabulary)
    splits = {name: text.windows(tokens[name].to(options.device), _CONTEXT) for name in tokens}
    steps = (options.epochs or 1) * max(len(splits["train"].inputs) // _ROWS, 1)
    sizes = {name: len(each) for name, each in tokens.items()}
    protocol = {
        "data": {**sizes, "digest": digest_tensors(*tokens.values())},
        "classes": classes,
        "width": options.width,
        "layers": _LAYERS,
        "batch": [_ROWS, _CONTEXT],
        "steps": min(steps, 3) if options.quick else steps,
    }
    recorder = command.record("sweep", protocol, options, ["transformers"], dataset=path.name)
    train = functools.partial(_train, splits, protocol)
    rates = options.rate or ([_FIRST_RATE, 2 * _FIRST_RATE] if options.quick else _RATES)
    for job in command.jobs(options, noise=options.noise, compared=[losses.parse("0"), *options.q]):
        tuning.add_at_best_rate(recorder, job, rates, _FIRST_RATE, train)
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser("language_model.sweep", __doc__, text.DATA, seeds="1-3", q=_POWERS)
    add = parser.add_argument
    corrupted = "percent of the training targets to draw at random (default: 0 30)"
    add("--noise", nargs="+", type=command.percent, default=[0, 30], help=corrupted)
    add("--vocabulary", type=positive_integer, default=4096, help="default: %(default)s")
    add("--width", type=positive_integer, default=64, help="of the model (default: %(default)s)")
    command.add_rate(parser)
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
