"""Reads labelled texts, such as NoisyAG-News, and makes a task of their frozen embeddings."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModel

from ..harness.arguments import InputError
from ..harness.cache import digest
from . import readers
from .files import kept_features, note
from .loop import Split, Task

SOURCE = "https://github.com/hhf-hd/NoisyAG-News"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 128
_FILES = ("train.csv", "test.csv")
_HIDDEN = 128
_MOST_TOKENS = 256
_TEXTS_PER_FILE = 1024  # the most that an interruption loses
_VALIDATION_SHARE = 0.1


class Row(NamedTuple):
    text: str
    label: str  # as a person gave it
    truth: str


def read(path: Path) -> list[Row]:
    """The column gt holds the true class. Without it, the label counts as true."""
    table = readers.table(path, ["text", "label"], ["gt"])
    names = table.replace(r"^(\d+)\.0$", r"\1", regex=True)  # as a column of floats is saved
    return list(map(Row, table["text"], names["label"], names.get("gt", names["label"])))


class Texts:
    def __init__(self, options: argparse.Namespace) -> None:
        self._device, self._cache = options.device, options.cache
        paths = [readers.find(options.data, "noisy-ag-news", name, SOURCE) for name in _FILES]
        train, test = map(read, paths)
        self.name = paths[0].parent.resolve().name
        self._classes = sorted({row.truth for row in train})
        self.classes = len(self._classes)
        if self.classes < 2:
            raise InputError(f"{paths[0]} needs at least two classes")
        # A class that one column or file alone has is far likelier a misspelling than a class.
        labels, tested = {row.label for row in train}, {row.truth for row in test}
        if stray := (labels | set(self._classes)) ^ tested or tested - set(self._classes):
            raise InputError(f"{min(stray)!r} must be a true class in both {paths[0]} and test.csv")
        # The same draw for every seed, so that all share cached embeddings.
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0)).tolist()
        train, held = [train[index] for index in order], max(int(_VALIDATION_SHARE * len(train)), 1)
        splits = {"train": train[held:], "validation": train[:held], "test": test}
        self._rows = {name: rows[: 100 if options.quick else None] for name, rows in splits.items()}
        sizes = ", ".join(f"{len(rows)} {name}" for name, rows in self._rows.items())
        note(f"{sizes} texts in {self.classes} classes: {', '.join(self._classes[:10])}")
        self.has_mistakes = any(row.label != row.truth for row in train)
        self._tokenizer, self._network, self._encoder = readers.pretrained(
            AutoModel, options.encoder
        )
        self._network.to(self._device)

    def describe(self) -> dict[str, Any]:
        sizes = {name: len(rows) for name, rows in self._rows.items()}
        data = {"classes": self._classes, **sizes, "digest": digest(self._rows)}
        return {"data": data, "encoder": self._encoder, "batch": BATCH, "clip": None}

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        width = self._embeddings["train"].shape[1]
        layers = nn.Linear(width, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, self.classes)
        return nn.Sequential(*layers).to(self._device)

    def task(self, seed: int) -> Task:
        """With the true labels."""
        labels = {name: self._indices([x.truth for x in rows]) for name, rows in self._rows.items()}
        splits = {name: Split(labels[name], self._embeddings[name].__getitem__) for name in labels}
        return Task(splits, scoring_batch=2048)

    def human_labels(self, split: str) -> Tensor:
        return self._indices([row.label for row in self._rows[split]])

    def _indices(self, names: list[str]) -> Tensor:
        index = {name: number for number, name in enumerate(self._classes)}
        return torch.tensor([index[name] for name in names], device=self._device)

    @functools.cached_property
    def _embeddings(self) -> dict[str, Tensor]:
        """Lazy, so that a command whose runs are all finished computes none."""
        texts = [row.text for rows in self._rows.values() for row in rows]
        parts = []
        for start in tqdm(range(0, len(texts), _TEXTS_PER_FILE), "embeddings", leave=False):
            some = texts[start : start + _TEXTS_PER_FILE]
            origin = {"encoder": self._encoder, "texts": digest(some)}
            parts.append(kept_features(self._cache, origin, functools.partial(self._embed, some)))
        sizes = [len(rows) for rows in self._rows.values()]
        return dict(zip(self._rows, torch.cat(parts).to(self._device).split(sizes), strict=True))

    @torch.no_grad()
    def _embed(self, texts: list[str]) -> Tensor:
        """The mean of each text's last hidden states, at unit length."""
        tokenizer, network = self._tokenizer, self._network
        tokens = tokenizer(texts, truncation=True, max_length=_MOST_TOKENS).input_ids
        order = torch.tensor([len(each) for each in tokens]).argsort(stable=True)  # less padding
        sums = []
        for indices in order.split(16):
            some = {"input_ids": [tokens[index] for index in indices]}
            batch = tokenizer.pad(some, return_tensors="pt").to(self._device)
            sums.append(
                (network(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
            )
        return F.normalize(torch.cat(sums)).cpu()[order.argsort()]
