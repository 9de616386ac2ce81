"""Types of command-line arguments, and how a command ends on bad input."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

from rjm_fast._cli.arguments import positive_integer as positive_integer
from rjm_fast._cli.arguments import usable_device as usable_device


class InputError(Exception):
    """A fault in what the user passed, whose message says what to do."""


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


@contextlib.contextmanager
def refusing_bad_input(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
