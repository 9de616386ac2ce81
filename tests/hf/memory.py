"""The memory of a trainer's step, on a model whose logits would be most of it."""

import itertools

import datasets
import torch
import transformers
import trl
from torch.profiler import ProfilerActivity, profile

from rjm_fast.hf import patch_trainer

from .models import CLASSES, make_model
from .trainers import SETTINGS, tokenizer

VOCABULARY, FEATURES, LENGTH = 8192, 16, 512
HEAD_BYTES, LOGITS_BYTES = 4 * VOCABULARY * FEATURES, 4 * VOCABULARY * LENGTH


class _SecondStep(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            self.profile = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
            self.profile.start()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self.profile.stop()


def step_bytes(name, folder, change=lambda model: model, prepare=None, **settings):
    """Return the most that a step has allocated at once. It is far less than the logits."""
    torch.manual_seed(0)
    model, other = (make_model(dtype=torch.float32, vocab_size=VOCABULARY) for _ in range(2))
    tokens = torch.randint(3, CLASSES, (8, LENGTH)).tolist()
    columns, second = {"input_ids": tokens}, {}
    if name == "DPO":
        texts = [" " + " ".join(map(str, row[: LENGTH // 2])) for row in tokens]
        columns = {"prompt": ["3"] * 8, "chosen": texts, "rejected": texts[::-1]}
        second = {"ref_model": change(other)}
    settings = SETTINGS | {"max_steps": 2, "gradient_accumulation_steps": 1} | settings
    trainer = getattr(trl, f"{name}Trainer")(
        change(model),
        args=getattr(trl, f"{name}Config")(folder, **settings),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        callbacks=[watcher := _SecondStep()],
        **second,
    )
    if prepare is not None:
        prepare(trainer)
    patch_trainer(trainer, max_scratch_bytes=LOGITS_BYTES // 8).train()
    events = sorted(watcher.profile.profiler.kineto_results.events(), key=lambda x: x.start_ns())
    peak = max(itertools.accumulate(each.nbytes() for each in events))
    assert LOGITS_BYTES // 16 < peak < LOGITS_BYTES // 2
    return peak
