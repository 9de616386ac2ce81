"""Reads MNIST's IDX files, and draws a task from them."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import MNIST

from ...harness.arguments import InputError
from ..files import digest_tensors
from ..loop import Split, Task

CLASSES = 10
_VALIDATION_SHARE = 5000 / 60000


class Digits(NamedTuple):
    pixels: dict[str, Tensor]  # by split, as (N, 1, 28, 28) bytes
    labels: dict[str, Tensor]

    def describe(self) -> dict[str, object]:
        sizes = {name: len(labels) for name, labels in self.labels.items()}
        return {**sizes, "digest": digest_tensors(*self.pixels.values(), *self.labels.values())}

    def check_enough(self, samples: int) -> None:
        if samples > (most := len(self.labels["train"])):
            raise InputError(f"--samples {samples} is more than the {most} left after validation")

    def task(self, samples: int, seed: int, device: torch.device) -> Task:
        """Draw the training set by the seed. A smaller one is part of a larger."""
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randperm(len(self.labels["train"]), generator=generator)[:samples]
        splits = {}
        for name, labels in self.labels.items():
            chosen = drawn if name == "train" else slice(None)
            inputs = self.pixels[name][chosen].to(device) / 255
            splits[name] = Split(labels[chosen].to(device), inputs.__getitem__)
        return Task(splits)


def load(data: Path | None, cache: Path, most: int | None = None) -> Digits:
    """Hold out the last of the training images for validation, and keep ``most`` of each split."""
    data = data or _download(cache)
    train_pixels, train_labels = _read_pair(data, "train")
    test_pixels, test_labels = _read_pair(data, "t10k")
    cut = len(train_labels) - max(round(_VALIDATION_SHARE * len(train_labels)), 1)

    def split(train: Tensor, test: Tensor) -> dict[str, Tensor]:
        return {"train": train[:cut], "validation": train[cut:][:most], "test": test[:most]}

    return Digits(split(train_pixels, test_pixels), split(train_labels, test_labels))


def _download(cache: Path) -> Path:
    try:
        return Path(MNIST(cache, download=True).raw_folder)
    except RuntimeError as error:
        raise InputError(f"could not download MNIST ({error}); pass --data") from error


def _find(data: Path, name: str) -> Path:
    """Know the original names, and Kaggle's, which have a dot or a folder of the same name."""
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"), f"{name}/{name}")
    for folder in ("mnist", "MNIST/raw", "MNIST", "raw", ""):
        for spelling in spellings:
            if (path := data / folder / spelling).is_file():
                return path
    raise InputError(f"--data {data} has no {name} or {name}.gz, nor has its folder mnist")


def _read_idx(path: Path, dimensions: int) -> Tensor:
    content = path.read_bytes()
    start = 4 + 4 * dimensions
    try:
        if content.startswith(b"\x1f\x8b"):  # browsers unpack a .gz and keep its name
            content = gzip.decompress(content)
        magic, *shape = struct.unpack(f">{1 + dimensions}I", content[:start])
    except (EOFError, OSError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error
    if magic != 0x800 + dimensions:
        raise InputError(f"{path} is not an IDX file of bytes in {dimensions} dimensions")
    if len(content) - start != math.prod(shape) or not shape[0]:
        raise InputError(f"{path} holds {len(content) - start} values for the shape {shape}")
    return torch.tensor(np.frombuffer(content, np.uint8, offset=start)).reshape(shape)


def _read_pair(data: Path, prefix: str) -> tuple[Tensor, Tensor]:
    paths = _find(data, f"{prefix}-images-idx3-ubyte"), _find(data, f"{prefix}-labels-idx1-ubyte")
    pixels, labels = _read_idx(paths[0], 3), _read_idx(paths[1], 1)
    if pixels.shape != (len(labels), 28, 28):
        raise InputError(
            f"{paths[0]} must hold an image of 28 x 28 for each of the {len(labels)} labels in "
            f"{paths[1].name}, got {tuple(pixels.shape)}"
        )
    if labels.max() >= CLASSES:
        raise InputError(f"{paths[1]} has the label {int(labels.max())}; digits end at 9")
    return pixels[:, None], labels.long()
