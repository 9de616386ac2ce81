"""Turns a folder of images and a backbone into a task and a model, by the RJM paper's protocol."""

from __future__ import annotations

import argparse
import copy
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ...harness.arguments import positive_integer
from ..loop import Split, Task
from . import backbones, features, folders, pictures

MODES = ("cached", "uncached", "unfrozen")
LIBRARIES = ("pillow", "timm", "torchvision")  # beside torch, these decide what a run gives
BATCH = 64
CLIP = 1.0


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("images").add_argument
    add("--backbone", default="resnet50.a1_in1k", help="a timm model (default: %(default)s)")
    add("--weights", type=Path, help="a file with the backbone's weights, in place of a download")
    add("--size", type=positive_integer, default=150, help="in pixels (default: %(default)s)")
    add(
        "--mode",
        choices=MODES,
        help="cached: a frozen backbone's features of a few crops, the default on a CPU; uncached: "
        "a new crop each epoch, the default elsewhere; unfrozen: the backbone trains too",
    )
    views = "crops of each image to cache; 0 trains on the whole images (default: 4)"
    add("--views", type=lambda text: 0 if text == "0" else positive_integer(text), help=views)


class Scenes:
    def __init__(self, options: argparse.Namespace) -> None:
        self._device, self._cache = options.device, options.cache
        self._mode = options.mode or ("cached" if self._device.type == "cpu" else "uncached")
        views = (1 if options.quick else 4) if options.views is None else options.views
        self._views = views if self._mode == "cached" else 0
        self._images = folders.load(options.data, self._cache, 10 if options.quick else None)
        self._backbone = backbones.load(
            options.backbone, options.weights, options.size, self._device
        )
        self.name = options.data.resolve().name
        self.classes = len(self._images.classes)
        self.is_vgg = self._backbone.is_vgg

    def describe(self) -> dict[str, Any]:
        return {
            "data": self._images.describe(),
            "backbone": self._backbone.origin,
            "pictures": pictures.VERSION,
            "mode": self._mode,
            "views": self._views,
            "batch": BATCH,
            "clip": CLIP,
        }

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        width = self._backbone.width
        layers: list[nn.Module] = []
        if self._mode == "unfrozen":
            layers.append(copy.deepcopy(self._backbone.network).requires_grad_())
        if not self.is_vgg:  # which has dense layers of its own
            layers += [nn.Linear(width, 512), nn.ReLU(), nn.Dropout(0.05)]
            width = 512
        return nn.Sequential(*layers, nn.Linear(width, self.classes)).to(self._device)

    def task(self, seed: int) -> Task:
        splits = {}
        for name, images in self._images.splits.items():
            labels = torch.tensor([picture.label for picture in images], device=self._device)
            if self._mode == "unfrozen":
                splits[name] = Split(labels, functools.partial(self._pixels, name, view=0))
            else:
                splits[name] = Split(labels, self._features[name, 0].__getitem__)
        return Task(splits, functools.partial(self._augmented, seed), BATCH)

    def _augmented(self, seed: int, indices: Tensor, epoch: int) -> Tensor:
        if self._mode == "cached":
            view = 1 + (seed + epoch) % self._views if self._views else 0
            return self._features["train", view][indices]
        pixels = self._pixels("train", indices, view=(seed << 20) + epoch)
        return pixels if self._mode == "unfrozen" else self._backbone.network(pixels)

    def _pixels(self, split: str, indices: Tensor, view: int) -> Tensor:
        images = [self._images.splits[split][index] for index in indices.tolist()]
        return self._backbone.preparation.batch(images, view, self._device)

    @functools.cached_property
    def _features(self) -> dict[tuple[str, int], Tensor]:
        """Lazy, so that a command whose runs are all finished computes none."""
        splits = self._images.splits
        wanted = [(name, 0) for name in splits] + [("train", 1 + n) for n in range(self._views)]
        total = sum(len(splits[name]) for name, _ in wanted)
        with tqdm(desc="features", total=total, unit="image", leave=False) as bar:
            return {
                (name, view): features.extract(
                    self._backbone, splits[name], view, self._cache, bar.update
                ).to(self._device)
                for name, view in wanted
            }
