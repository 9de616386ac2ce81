"""Distils a pretrained teacher into a small student on GSM8K, with each divergence.

The divergences are linear_distillation_loss at each --q, from forward KL at 0 to reverse KL at 1,
and Jensen-Shannon. Cross entropy on the text alone is the control. Each loss's learning rate is
chosen by validation perplexity, with seed 0, and the other seeds are scored on test problems.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

import rjm_fast

from ...harness.arguments import positive_integer
from ...harness.cache import Recorder
from .. import command, losses, tuning
from . import training
from .teacher import Example, Teacher

_RATES = [0.002 * 2**power for power in range(-5, 6)]
_FIRST_RATE = 0.002
_BATCH, _EPOCHS = 2, 2
_STUDENT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}


@torch.no_grad()
def score(teacher: Teacher, logits_of: Callable[[Example], Tensor]) -> dict[str, Any]:
    """Take means over the held-out tokens. By torch alone, so our kernels do not judge."""
    scores = {}
    for name in ("validation", "test"):
        measures: dict[str, list[Tensor]] = {"nll": [], "accuracy": [], "agreement": []}
        for example in teacher.examples[name]:
            logits, theirs = logits_of(example), example.teacher_states @ teacher.weight.T
            predicted = logits.argmax(1)
            measures["nll"].append(F.cross_entropy(logits, example.targets, reduction="none"))
            measures["accuracy"].append(100.0 * (predicted == example.targets))
            measures["agreement"].append(100.0 * (predicted == theirs.argmax(1)))
        scores[name] = {key: float(torch.cat(each).mean()) for key, each in measures.items()}
    return {"scores": scores}


def _train(teacher: Teacher, epochs: int, job: command.Job) -> dict[str, Any]:
    torch.manual_seed(job["seed"])
    config = LlamaConfig.from_dict({"vocab_size": len(teacher.weight), **_STUDENT})
    student: Any = LlamaForCausalLM(config)
    examples = teacher.examples["train"]
    orders = [torch.randperm(len(examples)).split(_BATCH) for _ in range(epochs)]
    batches = [[examples[index] for index in some] for order in orders for some in order]

    def loss(batch: list[Example], done: float) -> Tensor:
        inputs, targets, teacher_states = zip(*batch, strict=True)
        # Padding follows the text, so causal attention keeps it out.
        padded = student.model(pad_sequence([*inputs], batch_first=True), use_cache=False)[0]
        hidden = torch.cat([states[: len(row)] for states, row in zip(padded, inputs, strict=True)])
        head = hidden, student.lm_head.weight
        if job["loss"] == "ce":
            return rjm_fast.linear_cross_entropy(*head, torch.cat(targets))
        q = 0.0 if "jsd_beta" in job else losses.q_at(job, done)
        return rjm_fast.linear_distillation_loss(
            *head, torch.cat(teacher_states), teacher.weight, q=q, jsd_beta=job.get("jsd_beta")
        )

    training.train(student.to(teacher.weight.device), batches, job["rate"], loss)
    return score(teacher, lambda each: student.eval()(each.inputs[None], use_cache=False).logits[0])


def _experiment(options: argparse.Namespace) -> Recorder:
    sizes = {"train": options.problems, "validation": 64, "test": 128}
    teacher = Teacher(options, dict.fromkeys(sizes, 4) if options.quick else sizes)
    epochs = options.epochs or _EPOCHS
    protocol = {**teacher.describe(), "student": _STUDENT, "batch": _BATCH, "epochs": epochs}
    recorder = command.record("distillation", protocol, options, ["transformers"])
    itself = functools.partial(score, teacher, lambda each: each.teacher_states @ teacher.weight.T)
    recorder.add(recorder.obtain({"loss": "teacher"}, itself))
    compared = [{"loss": "ce"}, losses.parse("0"), *options.q, {"loss": "jsd", "jsd_beta": 0.5}]
    rates = options.rate or ([_FIRST_RATE] if options.quick else _RATES)
    train = functools.partial(_train, teacher, epochs)
    for job in command.jobs(options, compared=compared):
        tuning.add_at_best_rate(recorder, job, rates, _FIRST_RATE, train)
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    name, data = "language_model.distillation", "a folder with gsm8k/train.jsonl and test.jsonl"
    parser = command.parser(name, __doc__, data, seeds="1-3", q="0 0.25 0.5 0.75 1")
    add = parser.add_argument
    add("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--problems", type=positive_integer, default=512, help="to train on (default: %(default)s)")
    command.add_rate(parser)
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
