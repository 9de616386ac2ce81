"""What the experiments on the sampled gradient share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...harness.arguments import positive_integer
from ...harness.cache import Recorder
from ...harness.results import Run
from .. import command, readers, tuning
from . import text, training

_VALIDATION_SHARE = 20  # one training problem in so many


def parser(
    name: str, description: str | None, data: str, steps: int, samples: list[int]
) -> argparse.ArgumentParser:
    parser = command.seeded_parser(f"language_model.{name}", description, data, seeds="1-3")
    add, default = parser.add_argument, "default: %(default)s"
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=default)
    add("--steps", type=positive_integer, default=steps, help=default)
    meaning = f"the values of grad_samples to compare with the exact gradient ({default})"
    add("--samples", nargs="*", type=positive_integer, default=samples, help=meaning)
    command.add_rate(parser)
    return parser


def windows_of(
    content: str, tokenizer: Any, context: int, count: int, device: torch.device
) -> text.Batch:
    """Return up to `count` windows from the start of a text."""
    tokens = tokenizer(content, verbose=False).input_ids[: count * context + 1]
    return text.windows(torch.tensor(tokens, device=device), context)


def run_on(problems: list[tuple[str, str]]) -> str:
    return "".join(f"{question}\n{answer}\n\n" for question, answer in problems)


def gsm8k(
    options: argparse.Namespace, tokenizer: Any, context: int, **counts: int
) -> dict[str, text.Batch]:
    """Return so many windows of "train", "validation" and "test"."""
    train, test = (readers.problems(options.data, split) for split in ("train", "test"))
    cut = len(train) // _VALIDATION_SHARE + 1
    splits = {}
    for name, problems in {"train": train[cut:], "validation": train[:cut], "test": test}.items():
        splits[name] = windows_of(
            run_on(problems), tokenizer, context, counts[name], options.device
        )
    return splits


def scores(model: Any, windows: text.Batch) -> dict[str, float]:
    nll, hits = training.score(model, windows)
    return {"nll": nll, "accuracy": 100 * hits}


def add_at_rate_of_exact(
    recorder: Recorder,
    job: command.Job,
    rates: Sequence[float],
    start: float,
    train: Callable[[command.Job], Run],
) -> None:
    """Record a run at the rate that is best for the exact gradient in float32.

    So a pair differs in nothing else, and any advantage of tuning goes to the exact run.
    """

    def obtain(settings: command.Job) -> Run:
        return recorder.obtain(settings, lambda: train(settings))

    exact = {**job, "seed": tuning.SEED, "samples": None, "bfloat16": False}
    rate = tuning.choose(recorder, rates, start, lambda x: obtain({**exact, "rate": x}), "nll")
    recorder.add(obtain({**job, "rate": rate}))


def gradients(options: argparse.Namespace) -> list[command.Job]:
    return [{"samples": samples, "bfloat16": False} for samples in (None, *options.samples)]
