"""Runs a teacher over GSM8K once, and keeps its last hidden states in place of its logits."""

from __future__ import annotations

import argparse
import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM

from ...harness.arguments import InputError
from ...harness.cache import digest
from .. import readers
from ..files import kept_features

_PROBLEMS_PER_FILE = 64  # the most that an interruption loses
_CALCULATOR_NOTE = re.compile(r"<<.*?>>")  # GSM8K's own markup, which the teacher does not expect


class Example(NamedTuple):
    inputs: Tensor
    targets: Tensor  # the token after each input
    teacher_states: Tensor


class Teacher:
    """Its classes are only the tokens that occur in the problems, numbered from 0."""

    def __init__(self, options: argparse.Namespace, sizes: dict[str, int]) -> None:
        self._cache, self._device = options.cache, options.device
        train, test = (readers.problems(options.data, split) for split in ("train", "test"))
        held_out = sizes["validation"]
        if len(train) <= held_out:
            raise InputError(f"train.jsonl needs more than the {held_out} problems held out")
        problems = {"train": train[:-held_out], "validation": train[-held_out:], "test": test}
        tokenizer, model, self._identity = readers.pretrained(AutoModelForCausalLM, options.teacher)
        self._model = model.to(self._device).requires_grad_(False)
        self._tokens = {
            name: [
                tokenizer(f"{question}\n{_CALCULATOR_NOTE.sub('', answer)}").input_ids
                for question, answer in problems[name][:size]
            ]
            for name, size in sizes.items()
        }
        occurring = {token for split in self._tokens.values() for row in split for token in row}
        self._kept = torch.tensor(sorted(occurring), device=self._device)
        self.weight = model.get_output_embeddings().weight[self._kept]

        row = self._tokens["train"][0][:8]
        logits = model(self._kept.new_tensor([row[:-1]])).logits[0][:, self._kept].cpu()
        if (
            self._hidden_states([row]) @ self.weight.T.cpu() - logits
        ).norm() > 1e-4 * logits.norm():
            raise InputError(
                f"{options.teacher} scales, softcaps or biases its logits: take another"
            )

    def describe(self) -> dict[str, Any]:
        sizes = {name: sum(len(row) - 1 for row in rows) for name, rows in self._tokens.items()}
        data = {**sizes, "digest": digest(self._tokens)}
        return {"data": data, "teacher": self._identity, "classes": len(self.weight)}

    def _hidden_states(self, rows: list[list[int]]) -> Tensor:
        inputs = (self._kept.new_tensor([row[:-1]]) for row in rows)
        return torch.cat([self._model.base_model(x, use_cache=False)[0][0].cpu() for x in inputs])

    @functools.cached_property
    def examples(self) -> dict[str, list[Example]]:
        """By split. Lazy, so that a command whose runs are all finished computes none."""
        examples: dict[str, list[Example]] = {name: [] for name in self._tokens}
        for name, rows in self._tokens.items():
            for start in trange(0, len(rows), _PROBLEMS_PER_FILE, desc="teacher", leave=False):
                some = rows[start : start + _PROBLEMS_PER_FILE]
                origin = {"teacher": self._identity, "tokens": digest(some)}
                compute = functools.partial(self._hidden_states, some)
                states = kept_features(self._cache, origin, compute).to(self._device)
                for row, part in zip(some, states.split([len(x) - 1 for x in some]), strict=True):
                    classes = torch.searchsorted(self._kept, self._kept.new_tensor(row))
                    examples[name].append(Example(classes[:-1], classes[1:], part))
        return examples
