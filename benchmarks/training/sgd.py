"""Shows that RJM needs another learning rate than cross entropy, with plain SGD and many classes.

A linear classifier learns 1,000 made-up clusters that are easy to tell apart.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..harness.cache import Recorder
from . import command, loop

_FEATURES, _BATCH, _SPREAD = 64, 100, 0.5
_RATES = [0.1, 1.0, 10.0, 100.0]
_SAMPLES_A_CLASS = {"train": 10, "validation": 1, "test": 1}


def _train(classes: int, epochs: int, device: torch.device, job: command.Job) -> dict[str, Any]:
    torch.manual_seed(job["seed"])
    centres, splits = torch.randn(classes, _FEATURES), {}
    for name, count in _SAMPLES_A_CLASS.items():
        labels = torch.arange(classes).repeat(count)
        inputs = centres[labels] + _SPREAD * torch.randn(len(labels), _FEATURES)
        splits[name] = loop.Split(labels.to(device), inputs.to(device).__getitem__)
    model = torch.nn.Linear(_FEATURES, classes).to(device)
    recipe = loop.Recipe([job["rate"]] * epochs, _BATCH, "sgd", tracked=())
    return loop.fit(model, loop.Task(splits), recipe, loop.criterion_of(job), job["seed"])


def _experiment(options: argparse.Namespace) -> Recorder:
    classes, epochs = 10 if options.quick else 1000, options.epochs or 5
    recorder = command.record("sgd", {"classes": classes, "epochs": epochs}, options)
    for job in command.jobs(options, rate=options.rate):
        train = functools.partial(_train, classes, epochs, options.device, job)
        recorder.add(recorder.obtain(job, train))
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.parser("sgd", __doc__, None, seeds="0-2")
    parser.add_argument("--rate", nargs="+", type=command.positive_number, default=_RATES)
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
