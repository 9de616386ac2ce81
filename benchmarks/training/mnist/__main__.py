"""Trains on MNIST with cross entropy and with RJM, each with and without the coherence penalty.

This is Figure 1 of Sokolić, Giryes, Sapiro and Rodrigues, "Lessons from the Rademacher Complexity
for Deep Learning". The penalty's strength is chosen on validation data, with seed 0.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import torch

from rjm_fast import theory

from ...harness.arguments import positive_integer
from ...harness.cache import Recorder
from ...harness.results import Run
from .. import command, loop, tuning
from . import digits, networks

_SAMPLES = [250, 500, 1000, 2000, 5000]
_BOUNDED_SAMPLES = _SAMPLES[:3]  # for the networks that are only there for their bounds
_STRENGTHS = [float(f"1e{power}") for power in range(-10, 0)]
_RATE = 1e-3


def _complexity(name: str, network: Any, train: loop.Split) -> dict[str, float]:
    features = loop.outputs(network[:-1], train, networks.BATCH)
    if not features.isfinite().all():
        return {}
    signs = torch.Generator().manual_seed(0)
    figures = {
        "complexity": theory.rademacher_complexity(features, generator=signs),
        # The penalty can shrink the features, and let the classifier grow to make up for it.
        "classifier_norm": float(torch.linalg.matrix_norm(network[-1].weight.detach().cpu(), 2)),
    }
    if name in networks.BOUNDS:
        inputs = train.inputs(torch.arange(len(train.labels)))
        figures["bound"] = networks.BOUNDS[name](network[:-1], inputs)
    return figures


def _train(
    data: digits.Digits, settings: dict[str, Any], epochs: int, device: torch.device
) -> dict[str, Any]:
    seed, name = settings["seed"], settings["network"]
    task, network = data.task(settings["samples"], seed, device), networks.build(name, seed, device)
    tracked = ("train", "test") if settings["watched"] else ()
    recipe = loop.Recipe(
        [_RATE] * epochs,
        networks.BATCH,
        penalty=settings["penalty"],
        tracked=tracked,
        track_every=4,
    )
    outcome = loop.fit(network, task, recipe, loop.criterion_of(settings), seed)
    return {**outcome, **_complexity(name, network, task.splits["train"])}


def _experiment(options: argparse.Namespace) -> Recorder:
    data = digits.load(options.data, options.cache, 100 if options.quick else None)
    chosen = options.samples or ([50, 100] if options.quick else None)
    sizes = {
        name: sorted(chosen or (_BOUNDED_SAMPLES if name in networks.BOUNDS else _SAMPLES))
        for name in options.network
    }
    data.check_enough(max(map(max, sizes.values())))
    epochs = options.epochs or (2 if options.quick else 40)
    protocol = {"data": data.describe(), "epochs": epochs, "batch": networks.BATCH, "rate": _RATE}
    recorder = command.record("mnist", protocol, options)

    def obtain(job: dict[str, Any], penalty: float, watched: bool = False) -> Run:
        settings = {**job, "penalty": penalty, "watched": watched}
        train = functools.partial(_train, data, settings, epochs, options.device)
        return recorder.obtain(settings, train)

    tasks = [{"network": name, "samples": count} for name in sizes for count in sizes[name]]
    for job in command.jobs(options, tasks):
        trial = functools.partial(obtain, {**job, "seed": tuning.SEED})
        strength = options.strength or tuning.choose(
            recorder, _STRENGTHS[5:7] if options.quick else _STRENGTHS, 1e-5, trial
        )
        in_left_panel = job["network"] == "paper" and job["samples"] == sizes["paper"][-1]
        for penalty in (0.0, strength):
            recorder.add(obtain(job, penalty, in_left_panel))
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    data = "a folder with MNIST's four files, or with mnist/; without one, they are downloaded"
    parser = command.parser("mnist", __doc__, data, seeds="1-5")
    add = parser.add_argument
    sizes = f"training sizes (default: {_SAMPLES} for paper, else {_BOUNDED_SAMPLES})"
    add("--samples", nargs="+", type=positive_integer, help=sizes)
    add("--network", nargs="+", choices=networks.NAMES, default=networks.NAMES, help="default: all")
    add("--strength", type=command.positive_number, help="the penalty's, in place of a search")
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
