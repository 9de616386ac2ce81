"""Finds the text, and cuts its tokens into batches."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...harness.arguments import InputError
from .. import readers

NAME = "tinyshakespeare.txt"
URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
DATA = f"a text file, or a folder with text/{NAME}; without one, that is downloaded"


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor  # the token after each input


def find(options: argparse.Namespace) -> Path:
    path = options.data or options.cache / NAME
    if not (options.data or path.exists()):
        try:
            torch.hub.download_url_to_file(URL, str(path))
        except OSError as error:
            raise InputError(f"could not download {URL} ({error}); pass --data") from error
    return path if path.is_file() else readers.find(path, "text", NAME, URL)


def windows(tokens: Tensor, context: int) -> Batch:
    rows = (len(tokens) - 1) // context
    if rows < 1:
        raise InputError(
            f"the text is too short: a split has {len(tokens)} of {context + 1} tokens"
        )
    size = rows * context
    return Batch(tokens[:size].view(rows, context), tokens[1 : size + 1].view(rows, context))


def batches(
    train: Batch, classes: int, steps: int, rows: int, corrupted: float, seed: int
) -> list[Batch]:
    """Return shuffled windows. A corrupted target is a uniform draw, the same in every epoch.

    Inputs stay clean, and the order depends on the seed alone.
    """
    generator, (inputs, targets) = torch.Generator().manual_seed(seed), train
    wrong = torch.randint(classes, targets.shape, generator=generator).to(targets)
    chosen = torch.rand(targets.shape, generator=generator) < corrupted
    targets = torch.where(chosen.to(targets.device), wrong, targets)
    epochs = -(-steps * rows // len(inputs))
    order = torch.cat([torch.randperm(len(inputs), generator=generator) for _ in range(epochs)])
    return [Batch(inputs[part], targets[part]) for part in order[: steps * rows].split(rows)]
