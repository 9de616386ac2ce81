"""Trains a classifier on a pretrained backbone, with cross entropy and with RJM.

The protocol is that of Tables 1 and 2 in Lashkari and Gheibi (arXiv 2403.08408), for the Intel
scenes. Any folder of images works, with a folder for each class.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from typing import Any

from ...harness.cache import Recorder
from .. import command, loop, papers
from . import scenes

_ADAMW_DECAY = 0.1
# Table 1: the rate of each epoch.
_RATES = {
    "adam": [1e-4] * 9 + [1e-5] * 11,
    "adamw": [1e-4] * 9 + [1e-5] * 11,
    "sgd": [1e-3] * 9 + [2e-4] * 5 + [4e-5] * 6,
}


def _train(data: scenes.Scenes, job: dict[str, Any], rates: list[float]) -> dict[str, Any]:
    optimizer, seed = job["optimizer"], job["seed"]
    decay = _ADAMW_DECAY if optimizer == "adamw" else 0.0
    recipe = loop.Recipe(rates, scenes.BATCH, optimizer, decay, scenes.CLIP)
    task = data.task(seed)
    return loop.fit(data.model(seed), task, recipe, loop.criterion_of(job), seed)


def _experiment(options: argparse.Namespace) -> Recorder:
    data = scenes.Scenes(options)
    epochs = options.epochs or (2 if options.quick else papers.INTEL_EPOCHS)
    rates = {  # another number of epochs stretches the schedule
        optimizer: [schedule[epoch * len(schedule) // epochs] for epoch in range(epochs)]
        for optimizer, schedule in _RATES.items()
    }
    protocol = {**data.describe(), "epochs": epochs, "rates": rates, "adamw_decay": _ADAMW_DECAY}
    recorder = command.record("image", protocol, options, scenes.LIBRARIES, dataset=data.name)
    optimizers = options.optimizer or (["sgd"] if data.is_vgg else ["adam", "adamw"])
    for job in command.jobs(options, optimizer=optimizers):
        train = functools.partial(_train, data, job, rates[job["optimizer"]])
        recorder.add(recorder.obtain(job, train))
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    data = "a folder of images, its zip files, or a folder with intel/"
    parser = command.parser("image", __doc__, data, seeds="0-4")
    scenes.add_options(parser)
    usual = "default: adam and adamw, or sgd for a VGG"
    parser.add_argument("--optimizer", nargs="+", choices=_RATES, help=usual)
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
