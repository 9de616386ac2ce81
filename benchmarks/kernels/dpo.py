"""Forward and backward of TRL's DPOTrainer, on a one-layer model and a reference like it."""

from __future__ import annotations

import contextlib
import copy
import sys
import tempfile
from typing import Any
from unittest import mock

import torch

from rjm_fast._cli.measurement import Trial

from . import cases as c

_PAIRS = 2


def trial_for(contender: str, case: c.Case, device: torch.device) -> Trial:
    """The rows of the case are all of the batch's tokens, and half of them are the prompts'."""
    import datasets
    import tokenizers
    import transformers
    from trl.trainer.dpo_config import DPOConfig
    from trl.trainer.dpo_trainer import DPOTrainer

    import rjm_fast.hf

    (tokens, classes), (features,) = case.shape, case.features
    half = max(tokens // (4 * _PAIRS), 1)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=classes,
        hidden_size=features,
        intermediate_size=features * 8 // 3,
        num_hidden_layers=1,
        num_attention_heads=max(features // 64, 1),
        head_dim=64,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        trainer: Any = DPOTrainer(
            model,
            copy.deepcopy(model),
            DPOConfig(folder, use_cpu=device.type == "cpu", bf16=False),
            train_dataset=datasets.Dataset.from_list(
                [{"prompt": "", "chosen": "", "rejected": ""}]
            ),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, pad_token="a", eos_token="b"
            ),
        )
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    pairs = torch.randint(2, classes, (_PAIRS, len(names), half)).tolist()
    batch = trainer._prepare_inputs(
        trainer.data_collator([dict(zip(names, pair, strict=True)) for pair in pairs])
    )
    if contender.startswith(c.OURS):
        rjm_fast.hf.patch_trainer(trainer, backend=contender.split()[1])
    route: Any = contextlib.nullcontext()
    if contender == c.TRL_DROPPING:
        # Its forward then takes the GPU's route, and its kernel does not.
        route = mock.patch("trl.trainer.utils._use_triton", return_value=True)

    def step() -> object:
        with route:
            loss = trainer.compute_loss(model.train(), batch)
        return torch.autograd.grad(loss, list(model.parameters()))

    return lambda: step
