"""Times whole steps of TRL's SFTTrainer on GSM8K, stock and patched, both on cross entropy.

Each trainer has a process of its own, and the two take their steps in turns.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import TrainerCallback

import rjm_fast.hf
from rjm_fast._cli.measurement import clock, weigh

from ...harness.arguments import InputError, positive_integer
from ...harness.cache import Recorder
from .. import command, readers

SETUPS = ("full-float32", "full-bfloat16", "lora-float32", "lora-bfloat16", "lora+head-float32")
SIDES = ("stock", "patched")
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class _Turns(TrainerCallback):
    """Waits for its turn before each step, and reports the step's time after it."""

    def __init__(self, connection: Connection, device: torch.device) -> None:
        self.connection, self.device, self.start = connection, device, 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.connection.send("ready")

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.connection.recv()
        self.start = clock(self.device)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.connection.send(clock(self.device) - self.start)


def _weigh_first_step(trainer: Any, device: torch.device) -> dict[str, float]:
    """Return what will hold the memory of the first forward and backward, which are not timed."""
    weighed, losses = dict[str, float](), []

    def first(*arguments: Any) -> Any:
        del trainer.training_step
        weighed.update(
            weigh(lambda: lambda: losses.append(trainer.training_step(*arguments)), device)
        )
        return losses[0]

    trainer.training_step = first
    return weighed


def _train(options: argparse.Namespace, setup: str, side: str, connection: Connection) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    device, layers = options.device, {"num_hidden_layers": options.layers} if options.layers else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        settings = SFTConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=1e-4,
            bf16=setup.endswith("bfloat16"),
            use_cpu=device.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            model_init_kwargs={"dtype": "float32", **layers},
        )
        torch.manual_seed(0)  # for the adapters
        trained = ["lm_head"] if "head" in setup else None
        adapters = LoraConfig(r=16, target_modules="all-linear", modules_to_save=trained)
        data = Dataset.from_list(options.chats)
        if options.length:
            settings.max_length, rows = options.length, options.steps * options.batch
            data = Dataset.from_dict({"input_ids": torch.randint(256, (rows, options.length))})
        trainer = SFTTrainer(
            options.model,
            settings,
            train_dataset=data,
            peft_config=adapters if "lora" in setup else None,
            callbacks=[_Turns(connection, device)],
        )
        if side == "patched":
            rjm_fast.hf.patch_trainer(trainer, q=0, ce_weight=0.5)
        weighed = _weigh_first_step(trainer, device)
        trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_BYTES
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else resident
    losses, tokens = ([entry[name] for entry in logs] for name in ("loss", "num_tokens"))
    memory = {"peak_bytes": peak, "step_bytes": weighed.get("peak_bytes")}
    connection.send({"losses": losses, "tokens_so_far": tokens, **memory})


def _measure(options: argparse.Namespace, setup: str) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    pipes, seconds = {}, {side: list[float]() for side in SIDES}
    with contextlib.ExitStack() as stack:
        for side in SIDES:
            pipes[side], theirs = context.Pipe()
            process = context.Process(target=_train, args=(options, setup, side, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.terminate)
        for side in SIDES:
            pipes[side].recv()
        for _ in range(options.steps):
            for side in SIDES:
                pipes[side].send("go")
                seconds[side].append(pipes[side].recv())
        return [{"side": side, "seconds": seconds[side], **pipes[side].recv()} for side in SIDES]


def _experiment(options: argparse.Namespace) -> Recorder:
    if options.steps < 2:
        raise InputError("--steps must be at least 2, since the first is not timed")
    options.chats = [
        {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": answer}],
        }
        for question, answer in readers.problems(options.data, "train")[
            : options.steps * options.batch
        ]
    ]
    protocol = {name: getattr(options, name) for name in ("model", "batch", "layers", "length")}
    recorder = command.record("sft", protocol, options, ["transformers", "trl", "peft"])
    for setup in dict.fromkeys(options.setups):
        try:
            # Never from the cache: a timing is of today's code.
            for run in _measure(options, setup):
                recorder.add({"setup": setup, **run})
        except (EOFError, ConnectionError):
            raise SystemExit(f"error: a trainer failed in {setup}; see its message above") from None
    return recorder


def main(arguments: Sequence[str] | None = None) -> None:
    parser = command.base_parser("language_model.sft", __doc__, "a folder with gsm8k/train.jsonl")
    parser.set_defaults(device="cuda" if torch.cuda.is_available() else "cpu", fresh=True)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--setups", nargs="+", choices=SETUPS, default=SETUPS, help="default: all")
    add("--steps", type=positive_integer, default=6, help="at least 2 (default: %(default)s)")
    add("--batch", type=positive_integer, default=4, help="default: %(default)s")
    add("--layers", type=positive_integer, help="keep only the model's first layers")
    add(
        "--length",
        type=positive_integer,
        help="train on rows of random tokens, all of them targets",
    )
    command.run(parser, _experiment, arguments)


if __name__ == "__main__":
    main()
