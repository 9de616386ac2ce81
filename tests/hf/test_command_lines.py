"""Real command lines take one step, which must be that of our loss in float64.

LLaMA-Factory and axolotl pin their own versions, so each runs in the environment of the command
that is on ``PATH``, and skips without one.
"""

import copy
import json
import os
import shutil
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from rjm_fast.hf import patch

from ..pages import ROOT
from .models import CLASSES, make_model
from .trainers import RATE, Reference, samples, tokenizer

pytestmark = pytest.mark.slow

OPTIONS = {"q": 0.3, "ce_weight": 0.05}
LAUNCHER = ["-m", "rjm_fast.hf", "--q", "0.3", "--ce-weight", "0.05"]
# A framework may change the warnings' filters, and so hide that the logits were built.
NO_FALLBACK = """
import sys, warnings
def warn(message, category=None, stacklevel=1, *args, stock=warnings.warn, **kwargs):
    assert not sys._getframe(1).f_globals.get("__name__", "").startswith("rjm_fast"), message
    stock(message, category, stacklevel + 1, *args, **kwargs)
warnings.warn = warn
"""


class Job:
    """A tiny model and four samples with unequal numbers of targets, in a folder."""

    def __init__(self, folder):
        self.folder, model = folder, make_model("llama", torch.float32)
        model.save_pretrained(folder / "model")
        tokenizer().save_pretrained(folder / "model")
        self.reference = Reference(copy.deepcopy(model).double(), shifts=True)
        tokens = torch.randint(3, CLASSES, (4, 12))
        is_prompt = torch.arange(12) < torch.tensor([[1], [9], [4], [6]])
        self.batch = {"input_ids": tokens, "labels": tokens.masked_fill(is_prompt, -100)}
        self.rows = [{key: x.tolist() for key, x in row.items()} for row in samples(self.batch)]
        self.write("site/sitecustomize.py", NO_FALLBACK)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)

    def write_data(self, rows):
        self.write("data/train.jsonl", "\n".join(map(json.dumps, rows)))

    def configure(self, ranks, **settings):
        common = {
            "gradient_accumulation_steps": 4 // ranks,
            "max_steps": 1,
            "learning_rate": RATE,
            "max_grad_norm": 0.0,
            "logging_steps": 1,
            "bf16": False,
            "output_dir": "out",
        }
        self.write("config.yaml", yaml.safe_dump(common | settings))

    def run(self, programs, *command, **variables):
        variables |= {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(
                [str(self.folder / "site"), str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]
            ),
            "HF_HOME": str(self.folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            "DO_NOT_TRACK": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        subprocess.run(command, cwd=self.folder, env=os.environ | variables, check=True)

    def assert_trained(self):
        self.reference.step(self.reference.loss(self.batch, **OPTIONS))
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder / "out")
        self.reference.assert_same_update(model, torch.float32)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_a_job_would_notice_built_logits(monkeypatch):
    monkeypatch.setattr(warnings, "warn", warnings.warn)  # so that it is put back
    exec(NO_FALLBACK, {})
    model, tokens = patch(make_model("gemma2"), q=0.3, softcap=2.0), torch.tensor([[3, 4]])
    with pytest.raises(AssertionError, match="builds this model's logits"):
        model(tokens, labels=tokens)


def _programs_beside(command):
    return Path(shutil.which(command) or pytest.skip(f"needs {command} on PATH")).parent


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def _trainer_settings():
    return {
        "model_name_or_path": "model",
        "per_device_train_batch_size": 1,
        "optim": "sgd",
        "lr_scheduler_type": "constant",
        "use_cpu": True,
        "report_to": "none",
    }


WEIGHTED = [*LAUNCHER, "--sample-weight", "quality"]
SFT = ["-m", "trl.scripts.sft", "--config", "config.yaml"]
TRL_COMMANDS = {
    "trl sft": (1, ["python", *WEIGHTED, "trl", "sft", "--config", "config.yaml"]),
    "torchrun": (2, ["torchrun", "--nproc_per_node=2", "--master_port={port}", *WEIGHTED, *SFT]),
    "accelerate launch": (1, ["accelerate", "launch", "--cpu", *WEIGHTED, *SFT]),
}


@pytest.mark.parametrize("way", TRL_COMMANDS)
def test_trl(job, way):
    ranks, command = TRL_COMMANDS[way]
    job.batch["sample_weight"] = weights = torch.rand(4, 12)
    job.write_data(row | {"quality": x} for row, x in zip(job.rows, weights.tolist(), strict=True))
    job.configure(ranks, dataset_name="data", **_trainer_settings())
    job.run(Path(sys.executable).parent, *(x.format(port=_free_port()) for x in command))
    job.assert_trained()


@pytest.mark.parametrize("ranks", [1, 2])
def test_llama_factory(job, ranks):
    programs = _programs_beside("llamafactory-cli")

    def texts(input_ids, labels):
        words, prompt = list(map(str, input_ids)), labels.count(-100)
        instruction, output = " ".join(words[:prompt]), " ".join(words[prompt:])
        return {"instruction": instruction, "input": "", "output": output}

    job.write_data(texts(**row) for row in job.rows)
    job.write("data/dataset_info.json", json.dumps({"tiny": {"file_name": "train.jsonl"}}))
    settings = {"stage": "sft", "do_train": True, "finetuning_type": "full", "template": "empty"}
    job.configure(ranks, dataset="tiny", **settings, **_trainer_settings())
    children = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"} if ranks > 1 else {}
    job.run(programs, "python", *LAUNCHER, "llamafactory-cli", "train", "config.yaml", **children)
    job.assert_trained()


def test_axolotl(job):
    programs = _programs_beside("axolotl")
    job.write_data(row | {"attention_mask": [1] * 12} for row in job.rows)
    job.configure(
        1,
        plugins=["rjm_fast.hf.axolotl.RJMPlugin"],
        rjm_fast=OPTIONS,
        base_model="model",
        datasets=[{"path": "data/train.jsonl", "ds_type": "json", "type": None}],
        micro_batch_size=1,
        sequence_len=16,
        optimizer="sgd",
        lr_scheduler="constant",
        warmup_steps=0,
        dataset_num_proc=1,
    )
    job.run(programs, "axolotl", "train", "config.yaml")
    job.assert_trained()
    state = json.loads((job.folder / "out/checkpoint-1/trainer_state.json").read_text())
    assert "nll" in state["log_history"][0] and "ppl" not in state["log_history"][0]
