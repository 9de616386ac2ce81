"""Measures how far a head's sampled gradient is from the exact one, on real hidden states.

Torch's own cross entropy in float32 is the reference. The same under bfloat16 autocast shows how
large an error users accept already.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

import rjm_fast

from ...harness.arguments import positive_integer
from ...harness.cache import Recorder
from .. import command, readers
from . import sampled, text

_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
_CONTEXT, _WINDOWS = 256, 2


def _gradients(
    head: tuple[Tensor, Tensor], targets: Tensor, samples: int | None, bfloat16: bool
) -> tuple[Tensor, ...]:
    with torch.autocast(targets.device.type, torch.bfloat16, enabled=bfloat16):
        if samples is None:
            loss = F.cross_entropy(F.linear(*head), targets)
        else:
            loss = rjm_fast.linear_cross_entropy(*head, targets, grad_samples=samples)
    return torch.autograd.grad(loss, head)


def _errors(model: Any, windows: text.Batch, gradients: list[command.Job]) -> list[command.Job]:
    with torch.no_grad():
        hidden = model.base_model(windows.inputs).last_hidden_state.flatten(0, 1)
    head = hidden.requires_grad_(), model.get_output_embeddings().weight
    targets, runs = windows.targets.flatten(), []
    exact = _gradients(head, targets, None, False)
    for gradient in gradients:
        pairs = zip(_gradients(head, targets, **gradient), exact, strict=True)
        runs.append({**gradient, "errors": [float((x - y).norm() / y.norm()) for x, y in pairs]})
    return runs


def _experiment(options: argparse.Namespace) -> Recorder:
    path, problems = text.find(options), readers.problems(options.data, "test")
    texts = {"GSM8K": sampled.run_on(problems), path.stem: readers.text(path)}
    gradients = [*sampled.gradients(options)[1:], {"samples": None, "bfloat16": True}]
    protocol = {"batch": [_WINDOWS, _CONTEXT]}
    recorder = command.record("sampled_error", protocol, options, ["transformers"])
    torch.manual_seed(0)
    for name in options.models:
        tokenizer, model, _ = readers.pretrained(AutoModelForCausalLM, name)
        for title, content in texts.items():
            windows = sampled.windows_of(content, tokenizer, _CONTEXT, _WINDOWS, options.device)
            for run in _errors(model.to(options.device), windows, gradients):
                recorder.add({"model": name, "text": title, **run})
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    data = f"a folder with gsm8k/test.jsonl and text/{text.NAME}"
    parser = command.base_parser("language_model.sampled_error", __doc__, data)
    parser.set_defaults(fresh=True)
    add, default = parser.add_argument, "default: %(default)s"
    add("--models", nargs="+", default=_MODELS, help=default)
    add("--samples", nargs="+", type=positive_integer, default=[2048, 512, 128], help=default)
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
