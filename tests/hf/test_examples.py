"""The examples run as they are written. A folder with a model's name stands in for its download."""

import functools
import json
import math
import runpy
import sys
from unittest import mock

import datasets
import pytest
import torch
import transformers
import trl

import rjm_fast

from ..pages import ROOT, examples
from .models import make_model
from .trainers import SETTINGS, tokenizer

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "openai-community/gpt2")
CHAT = "{% for message in messages %}{{ message['content'] }} {% endfor %}"


@pytest.fixture(autouse=True)
def _tiny_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = tokenizer()
    words.chat_template = CHAT
    for name in MODELS:
        make_model("gpt2", torch.float32).save_pretrained(name)
        words.save_pretrained(name)


def run_script(script, steps, tmp_path, monkeypatch):
    rows = [{"question": f"{3 + n % 9} 4", "answer": f"5 {9 + n % 7} 7"} for n in range(1000)]
    (tmp_path / "gsm8k").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"gsm8k/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr(sys, "argv", [script, "gsm8k", str(steps)])
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # so that the script's change is undone
    return runpy.run_path(str(ROOT / f"examples/{script}.py"))


def test_offline_distillation_nears_its_teacher(tmp_path, monkeypatch):
    teacher = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    teacher.get_output_embeddings().weight.data.mul_(3)  # or it would equal the student
    teacher.save_pretrained("openai-community/gpt2")
    losses = run_script("offline_distillation", 16, tmp_path, monkeypatch)["losses"]
    assert all(0 < later < earlier for earlier, later in zip(losses[:8], losses[8:], strict=True))


@pytest.mark.parametrize("script", ["sft_gsm8k", "dpo_gsm8k", "distil_gsm8k"])
def test_the_trainers_scripts(script, tmp_path, monkeypatch):
    state = run_script(script, 2, tmp_path, monkeypatch)["trainer"].state
    (summary,) = [logs for logs in state.log_history if "train_loss" in logs]
    assert state.global_step == 2 and 0 < summary["train_loss"] < math.inf


def test_the_page():
    names = {
        "rjm_fast": rjm_fast,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "SFTTrainer": functools.partial(trl.SFTTrainer, args=trl.SFTConfig("out", **SETTINGS)),
        "dataset": datasets.Dataset.from_dict({"text": ["3 4 5"] * 4, "quality": [0.5] * 4}),
        "input_ids": torch.tensor([[3, 4, 5]]),
    }
    first, weighted, packed, own_loop = examples("docs/transformers.md")
    exec(first, names)
    plain = names["trainer"].state.log_history[-1]["train_loss"]
    build, _, train = first.splitlines()
    exec(f"{build}\n{weighted}\n{train}", names)
    assert names["trainer"].state.log_history[-1]["train_loss"] == pytest.approx(plain / 2, 1e-5)

    columns = {"input_ids": [3, 4, 5, 2], "labels": [3, 4, 5, 2], "quality": [0.5] * 4}
    names |= {"trl": trl, "tokenised": datasets.Dataset.from_list([columns] * 4)}
    with mock.patch.object(trl, "SFTConfig", functools.partial(trl.SFTConfig, **SETTINGS)):
        exec(packed, names)
    assert names["trainer"].state.log_history[-1]["train_loss"] == pytest.approx(plain / 2, 1e-5)
    exec(own_loop, names)
    assert names["model"].lm_head.weight.grad.any()
