"""Fine-tunes a pretrained language model with each loss, on clean and on corrupted targets."""

from __future__ import annotations

import argparse
import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import rjm_fast

from ...harness.cache import Recorder, digest
from .. import command, losses, readers
from . import text, training

_STEPS, _ROWS, _CONTEXT, _RATE, _VALIDATION_ROWS = 20, 4, 64, 1e-4, 64


def _loss(model: Any, job: command.Job, batch: text.Batch, done: float) -> torch.Tensor:
    logits = model(batch.inputs, use_cache=False).logits.flatten(0, 1)
    if job["loss"] == "ce":
        return F.cross_entropy(logits, batch.targets.flatten())
    q, ce_weight = losses.q_at(job, done), job.get("ce_weight", 0.0)
    return rjm_fast.rjm_loss(logits, batch.targets.flatten(), q=q, ce_weight=ce_weight)


def _experiment(options: argparse.Namespace) -> Recorder:
    path = text.find(options)
    content = readers.text(path)
    tokenizer, pretrained, identity = readers.pretrained(AutoModelForCausalLM, options.model)
    tokens = torch.tensor(tokenizer(content, verbose=False).input_ids, device=options.device)
    cut, context = len(tokens) - len(tokens) // 10, 16 if options.quick else _CONTEXT
    train, held_out = text.windows(tokens[:cut], context), text.windows(tokens[cut:], context)
    count = min(4 if options.quick else _VALIDATION_ROWS, len(held_out.inputs))
    spread = torch.arange(count) * len(held_out.inputs) // count
    steps = -(-options.epochs * len(train.inputs) // _ROWS) if options.epochs else _STEPS
    steps = 2 if options.quick else steps
    protocol = {"data": digest(content), "model": identity, "steps": steps, "context": context}
    recorder = command.record(
        "language_model", protocol, options, ["transformers"], dataset=path.name
    )

    def fit(job: command.Job) -> dict[str, Any]:
        model = copy.deepcopy(pretrained).to(options.device)
        if job["loss"]:
            torch.manual_seed(job["seed"])
            batches = text.batches(
                train, len(tokenizer), steps, _ROWS, job["corrupted"], job["seed"]
            )
            training.train(model, batches, _RATE, functools.partial(_loss, model, job))
        nll, top1 = training.score(model, text.Batch(*(part[spread] for part in held_out)))
        return {"nll": nll, "top1": top1}

    compared = [{"loss": "ce"}, *options.q, {"loss": "rjm", "ce_weight": 0.1}]
    untrained = {"loss": None, "corrupted": 0.0, "seed": 0}
    recorder.add(recorder.obtain(untrained, functools.partial(fit, untrained)))
    for job in command.jobs(options, corrupted=(0.0, 0.3), compared=compared):
        recorder.add(recorder.obtain(job, functools.partial(fit, job)))
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser("language_model", __doc__, text.DATA, seeds="0-2", q="0.5 0.1")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name, or a folder")
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
