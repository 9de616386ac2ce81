"""The options and the frame that the experiments' commands share."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..harness import results
from ..harness.arguments import InputError, positive_integer, refusing_bad_input, usable_device
from ..harness.cache import Recorder, default_cache
from . import losses, tables

Job = dict[str, Any]  # the settings of one run


def _seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for word in text.split(","):
        match = re.fullmatch(r"\s*([-+]?\d{1,18})(?:-(\d{1,18}))?\s*", word)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise argparse.ArgumentTypeError(f"expected integers or ranges as 0-19, got {text!r}")
        seeds += range(int(match[1]), int(match[2] or match[1]) + 1)
    return seeds


def positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")


def percent(text: str) -> int:
    if not text.removesuffix("%").isdecimal() or int(text.removesuffix("%")) > 100:
        raise argparse.ArgumentTypeError(f"expected a whole percentage such as 40, got {text!r}")
    return int(text.removesuffix("%"))


def add_rate(parser: argparse.ArgumentParser) -> None:
    meaning = "the learning rate in place of a search, or several rates to search among"
    parser.add_argument("--rate", nargs="+", type=positive_number, help=meaning)


def base_parser(name: str, description: str | None, data: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.training.{name}", None, description)
    add, folder = parser.add_argument, os.environ.get("RJM_DATA_DIR") or None
    if data:
        meaning = f"{data} (default: RJM_DATA_DIR)"
        add("--data", type=lambda text: Path(text).expanduser(), default=folder, help=meaning)
    add("--device", type=usable_device, default="cpu")
    add("--json", type=Path, help="where to write the results, after each run")
    add("--cache", type=Path, default=default_cache(), help="default: ~/.cache/rjm_fast")
    return parser


def seeded_parser(
    name: str, description: str | None, data: str | None, seeds: str
) -> argparse.ArgumentParser:
    parser = base_parser(name, description, data)
    add = parser.add_argument
    add("--seeds", type=_seeds, nargs="+", help=f"the seeds, as 1 2, 1,2 or 0-19 (default {seeds})")
    add("--quick", action="store_true", help="a small form, only to see that it works")
    add("--fresh", action="store_true", help="train again what an earlier command finished")
    parser.set_defaults(default_seeds=_seeds(seeds))
    return parser


def parser(
    name: str, description: str | None, data: str | None, seeds: str, q: str = str(losses.PLAIN_Q)
) -> argparse.ArgumentParser:
    """For an experiment that compares losses."""
    parser = seeded_parser(name, description, data, seeds)
    add, powers = parser.add_argument, [losses.parse(word) for word in q.split()]
    meaning = f"the powers to try; 0:0.2 rises from 0 to 0.2 over the training (default: {q})"
    add("--q", nargs="+", type=losses.parse, default=powers, help=meaning)
    add("--epochs", type=positive_integer, help="in place of the protocol's")
    return parser


def record(
    name: str,
    protocol: dict[str, Any],
    options: argparse.Namespace,
    libraries: Iterable[str] = (),
    **fields: Any,
) -> Recorder:
    empty = results.new(name, protocol, options.device, libraries, **fields)
    return Recorder(empty, options.json, options.cache, options.fresh)


def jobs(
    options: argparse.Namespace,
    *settings: Iterable[Job],
    compared: Iterable[losses.Loss] = (),
    **values: Iterable[Any],
) -> Iterator[Job]:
    """Go through each combination once, by default with cross entropy and each ``--q``.

    Seeds change slowest, so that an interrupted grid is whole for its first seeds.
    """
    seeds = options.seeds or [options.default_seeds[: 2 if options.quick else None]]
    values = {"seed": itertools.chain(*seeds), **values}
    axes = [[{name: value} for value in values[name]] for name in values]
    grid = itertools.product(*axes, *settings, compared or [{"loss": "ce"}, *options.q])
    distinct = {tuple(item for part in parts for item in part.items()): None for parts in grid}
    bar = tqdm(map(dict, distinct), total=len(distinct), unit="run", mininterval=0, miniters=1)
    for job in bar:
        bar.set_postfix(job)
        yield job


def _check_writable(folder: Path, option: str) -> None:
    """Fail now, not after the first run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{option}: cannot write in {folder}: {error.strerror}") from error


def run(
    parser: argparse.ArgumentParser,
    experiment: Callable[[argparse.Namespace], Recorder],
    arguments: Sequence[str] | None,
) -> None:
    options = parser.parse_args(arguments)
    try:
        with refusing_bad_input(parser):
            _check_writable(options.cache, "--cache")
            if options.json and not results.is_stream(options.json):
                if options.json.is_dir():
                    raise InputError(f"--json {options.json}: it is a folder")
                _check_writable(options.json.resolve().parent, "--json")
            recorder = experiment(options)
    except torch.OutOfMemoryError as error:
        parser.exit(1, f"error: {error}\nFinished runs are kept.\n")
    except KeyboardInterrupt:
        parser.exit(130, "\ninterrupted; the same command goes on from the last whole run\n")
    if count := len(recorder.recalled):
        print(f"{count} runs were finished before; --fresh trains them again", file=sys.stderr)
    print(tables.describe(recorder.results))
