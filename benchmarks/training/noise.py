"""Trains with cross entropy and with RJM on labels of which some are wrong.

Validation labels are as wrong as training labels, and test labels are clean. Each loss's learning
rate is chosen on validation data, with seed 0, for each amount of noise and way to stop. The wrong
labels are drawn at random, or for texts can be the mistakes that people made.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..harness.arguments import InputError, positive_integer
from ..harness.cache import Recorder
from ..harness.results import Run
from . import command, loop, texts, tuning
from .files import note
from .image import scenes
from .mnist import digits, networks

_RATES = [float(f"{digit}e{power}") for power in range(-7, -1) for digit in (1, 3)]
_DATASETS = ("intel", "mnist", "ag-news")
_STOPS = ("best", "last")
_HUMAN = "human"


class _Problem(NamedTuple):
    name: str
    protocol: dict[str, Any]
    classes: int
    task: Callable[[int], loop.Task]  # of the seed
    model: Callable[[int], nn.Module]
    first_rate: float
    human_labels: Callable[[str], Tensor] | None = None  # of the split


def _problem(options: argparse.Namespace) -> _Problem:
    if options.dataset == "intel":
        images = scenes.Scenes(options)
        return _Problem(
            images.name, images.describe(), images.classes, images.task, images.model, 1e-4
        )
    if options.dataset == "ag-news":
        news = texts.Texts(options)
        human = news.human_labels if news.has_mistakes else None
        return _Problem(
            news.name, news.describe(), news.classes, news.task, news.model, 1e-3, human
        )
    data = digits.load(options.data, options.cache, 100 if options.quick else None)
    samples = options.samples or (100 if options.quick else 5000)
    data.check_enough(samples)
    return _Problem(
        "mnist",
        {"data": data.describe(), "samples": samples, "batch": networks.BATCH, "clip": None},
        digits.CLASSES,
        lambda seed: data.task(samples, seed, options.device),
        lambda seed: networks.build("paper", seed, options.device),
        1e-3,
    )


def corrupt(labels: Tensor, percent: float, classes: int, generator: torch.Generator) -> Tensor:
    """Give just that share of the labels another class, each other class as likely."""
    order = torch.randperm(len(labels), generator=generator)
    shifts = torch.randint(1, classes, labels.shape, generator=generator)
    shifts[order[round(percent * len(labels) / 100) :]] = 0
    return (labels + shifts.to(labels.device)) % classes


def _train(problem: _Problem, settings: dict[str, Any], epochs: int) -> dict[str, Any]:
    seed, protocol = settings["seed"], problem.protocol
    task = problem.task(seed)
    # Not the seed itself: that orders the first epoch, which would put the wrong labels first.
    generator = torch.Generator().manual_seed(seed ^ 0x5EED)
    splits = dict(task.splits)
    for name in ("train", "validation"):
        if problem.human_labels and settings["noise"] == _HUMAN:
            labels = problem.human_labels(name)
        else:
            labels = corrupt(splits[name].labels, settings["noise"], problem.classes, generator)
        splits[name] = splits[name]._replace(labels=labels)
    rates, criterion = [settings["rate"]] * epochs, loop.criterion_of(settings)
    recipe = loop.Recipe(rates, protocol["batch"], clip=protocol["clip"], tracked=["validation"])
    work = problem.model(seed), task._replace(splits=splits), recipe, criterion, seed
    return loop.fit(*work, judge=lambda scores: -scores["validation"]["accuracy"])


def _levels(options: argparse.Namespace, problem: _Problem) -> list[int | str]:
    usual: list[int | str] = [0, 20, _HUMAN] if problem.human_labels else [0, 20, 40, 60]
    if options.quick and not problem.human_labels:
        usual = [0, 40]
    levels: list[int | str] = options.noise or usual
    if _HUMAN in levels and not problem.human_labels:
        raise InputError("--noise human needs texts whose column gt differs from their label")
    most = max((level for level in levels if isinstance(level, int)), default=0)
    if most * problem.classes >= 100 * (problem.classes - 1):
        note(f"at {most}% wrong labels, the true class is no longer the likeliest label")
    return levels


def _experiment(options: argparse.Namespace) -> Recorder:
    problem = _problem(options)
    levels = _levels(options, problem)
    epochs = options.epochs or (2 if options.quick else 10)
    protocol = {"dataset": options.dataset, **problem.protocol, "epochs": epochs}
    recorder = command.record("noise", protocol, options, scenes.LIBRARIES, dataset=problem.name)

    def obtain(job: dict[str, Any], rate: float) -> Run:
        """One training serves both ways to stop."""
        settings = {name: job[name] for name in job if name != "stop"} | {"rate": rate}
        run = recorder.obtain(settings, functools.partial(_train, problem, settings, epochs))
        if job["stop"] == "last":  # without its key, or it could be taken for the run it came from
            run = {name: run[name] for name in run if name != "key"}
            run |= loop.headline(run["last_scores"], epochs)
        return {**run, **job}

    first = _RATES.index(problem.first_rate)
    rates = options.rate or (_RATES[first : first + 2] if options.quick else _RATES)
    for job in command.jobs(options, stop=options.stop, noise=levels):
        trial = functools.partial(obtain, {**job, "seed": tuning.SEED})
        recorder.add(obtain(job, tuning.choose(recorder, rates, problem.first_rate, trial)))
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    data = "as for the image or the mnist experiment, or a folder with train.csv and test.csv"
    parser = command.parser("noise", __doc__, data, seeds="1-5")
    add = parser.add_argument
    kinds = "intel, the default, also stands for your own images, and ag-news for your own texts"
    add("--dataset", type=str.lower, choices=_DATASETS, default="intel", help=kinds)
    levels = "percent of wrong labels, or human (default: 0 20 40 60; for ag-news 0 20 human)"
    add("--noise", nargs="+", type=lambda x: x if x == _HUMAN else command.percent(x), help=levels)
    stops = "keep the epoch of best validation accuracy, or the last (default: both)"
    add("--stop", nargs="+", choices=_STOPS, default=_STOPS, help=stops)
    command.add_rate(parser)
    add("--encoder", default=texts.ENCODER, help="embeds the texts (default: %(default)s)")
    add("--samples", type=positive_integer, help="MNIST's training size (default: 5000)")
    scenes.add_options(parser)
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
