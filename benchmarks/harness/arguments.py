"""Types of command-line arguments, and how a command ends on bad input."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

import torch


class InputError(Exception):
    """A fault in what the user passed, whose message says what to do."""


def positive_integer(text: str) -> int:
    if text.isdecimal() and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")


def usable_device(text: str) -> torch.device:
    try:
        return torch.zeros((), device=text).device
    except Exception as error:  # its type depends on the device and on how torch was built
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r}: {summary(error)}") from error


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


@contextlib.contextmanager
def refusing_bad_input(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
