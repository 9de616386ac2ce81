"""Types of command-line arguments, and how a command ends on bad input."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from rjm_fast._cli.arguments import positive_integer as positive_integer
from rjm_fast._cli.arguments import usable_device as usable_device


class InputError(Exception):
    """A fault in what the user passed, whose message says what to do."""


def add_shared_options(add: Callable[..., object]) -> None:
    """Those of both ``python -m benchmarks.kernels`` and ``pytest benchmarks``."""
    add("--device", type=usable_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--suite", choices=("cpu", "gpu"), help="default: as the device")
    add("--quick", action="store_true", help="tiny shapes, only to see that it works")
    meaning = "a folder with gsm8k/train.jsonl, for the real models (default: RJM_DATA_DIR)"
    add("--data", type=Path, default=os.environ.get("RJM_DATA_DIR") or None, help=meaning)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


@contextlib.contextmanager
def refusing_bad_input(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
