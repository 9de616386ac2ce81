"""The losses that an experiment compares, as the settings that its runs record.

Cross entropy is ``{"loss": "ce"}`` and plain RJM ``{"loss": "rjm"}``. Another power adds ``q``, and
a schedule also ``q_start``.
"""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Mapping
from typing import Any

Loss = dict[str, Any]

PLAIN_Q = 0.5
SETTINGS = ("loss", "q", "q_start")


def power(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return abs(float(text))  # or -0 would be a setting of its own
    raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")


def parse(text: str) -> Loss:
    """Read a power, or a schedule such as 0:0.2."""
    start, colon, end = text.rpartition(":")
    q = power(end)
    if colon and power(start) != q:
        return {"loss": "rjm", "q": q, "q_start": power(start)}
    return {"loss": "rjm"} if q == PLAIN_Q else {"loss": "rjm", "q": q}


def q_at(loss: Mapping[str, Any], done: float = 1.0) -> float:
    """The power when this share of the training is done."""
    end = loss.get("q", PLAIN_Q)
    return end + (1 - done) * (loss.get("q_start", end) - end)


def spelled(loss: Mapping[str, Any]) -> str:
    start = f"{loss['q_start']:g} to " if "q_start" in loss else ""
    return f"{start}{q_at(loss):g}"
