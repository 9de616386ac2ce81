"""A real model's head on real text. What a sampled gradient costs depends on how peaked it is."""

from __future__ import annotations

from pathlib import Path

import torch
import transformers
from torch import Tensor

from ..harness.arguments import InputError
from ..harness.cache import default_cache, digest
from ..training import readers
from ..training.files import kept_features

HUB = "HuggingFaceTB/"
_PROBLEMS = 100  # about 17,000 tokens


def head(model: str, rows: int, data: Path | None) -> list[Tensor]:
    """Return the hidden states of GSM8K's first tokens, the head's weight, and the next tokens."""
    text = "\n\n".join(map("\n".join, readers.problems(data, "train")[:_PROBLEMS]))

    @torch.no_grad()
    def compute() -> list[Tensor]:
        tokenizer, network, _ = readers.pretrained(transformers.AutoModelForCausalLM, HUB + model)
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: rows + 1])
        if len(tokens) <= rows:
            raise InputError(f"the problems in {data} have {len(tokens)} of {rows + 1} tokens")
        hidden = network.base_model(tokens[None, :-1]).last_hidden_state[0]
        return [hidden, network.get_output_embeddings().weight.detach(), tokens[1:]]

    origin = {"model": HUB + model, "text": digest(text), "rows": rows}
    return kept_features(default_cache(), origin, compute)
