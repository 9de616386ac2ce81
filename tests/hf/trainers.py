"""Real trainers on tiny data, and the step that they should take, in float64."""

import copy
import os
import sys
import warnings

import datasets
import tokenizers
import torch
import transformers
import trl

from ..reference import assert_close, loss_and_nll
from .models import CLASSES, OTHERS, make_model, make_other

RATE = 0.5
WEIGHTED = {"sample_weight": "sample_weight"}
SETTINGS = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
}
_UNSHIFTED = (*OTHERS, "bart", "trocr")


def make_case(name="llama", **changes):
    """Return a model, its reference, and four samples with unequal numbers of targets."""
    model = make_other(name) if name in OTHERS else make_model(name, **changes)
    batch = {"input_ids": torch.randint(3, CLASSES, (4, 12))}
    labels = torch.randint(3, CLASSES, (4, 12))
    labels[0, 3:] = labels[1, :7] = -100
    if name == "whisper":
        batch = {"input_features": torch.randn(4, 4, 6, dtype=torch.float64)}
    batch["labels"] = labels[:, -1].clamp(min=0) if name == "sequences" else labels
    return model, Reference(copy.deepcopy(model).double(), name not in _UNSHIFTED), batch


def join(rank):
    """Give a process of the pool the environment that torchrun would, and refuse built logits."""
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1")
    warnings.filterwarnings("error", module="rjm_fast")


def samples(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def make_trainer(model, batch, folder, kind=transformers.Trainer, settings=(), **options):
    seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    arguments = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
    data = samples(batch)
    settings = arguments(folder, **{**SETTINGS, **dict(settings)})
    return kind(model, settings, train_dataset=data, eval_dataset=data, **options)


def tokenizer():
    words = ["<pad>", "<bos>", "<eos>", *map(str, range(3, CLASSES))]
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="<pad>", eos_token="<eos>"
    )


def make_sft_trainer(model, batch, folder, settings=(), **options):
    columns = {name: v.tolist() if torch.is_tensor(v) else v for name, v in batch.items()}
    data = datasets.Dataset.from_dict(columns)
    settings = trl.SFTConfig(folder, **{**SETTINGS, **dict(settings)})
    return trl.SFTTrainer(
        model,
        settings,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        **options,
    )


def _whole(parameter):
    if hasattr(parameter, "ds_id"):
        with sys.modules["deepspeed"].zero.GatheredParameters([parameter]):
            return parameter.detach().clone()
    return getattr(parameter, "full_tensor", parameter.detach)().detach()


def weights(model):
    return torch.cat([_whole(each).flatten().double().cpu() for each in model.parameters()])


class Reference:
    def __init__(self, model, shifts, part=""):
        """Only the weights of the submodule `part` are compared."""
        self.model, self.shifts, self.part = model, shifts, part
        self.start = weights(model.get_submodule(part))

    def rows(self, batch):
        """Return every position's logits, target and weight. Samples go through one at a time."""
        found = []
        for sample in samples(batch):
            inputs = {name: torch.as_tensor(value)[None] for name, value in sample.items()}
            labels = inputs["labels"].flatten()
            factors = inputs.pop("sample_weight", torch.ones(labels.shape)).flatten()
            logits = self.model(**inputs).logits.reshape(len(labels), -1)
            start = int(self.shifts)
            found.append((logits[: len(labels) - start], labels[start:], factors[start:]))
        return [torch.cat(column) for column in zip(*found, strict=True)]

    def loss(self, batch, **options):
        logits, target, factors = self.rows(batch)
        return loss_and_nll(logits, target, sample_weight=factors, **options)[0]

    def step(self, loss):
        self.model.zero_grad()
        loss.backward()
        torch.optim.SGD(self.model.parameters(), RATE).step()

    def assert_same_update(self, model, dtype=torch.float64):
        model = model.get_submodule(self.part)
        update = weights(self.model.get_submodule(self.part)) - self.start
        assert update.any()
        assert_close((weights(model) - self.start).to(dtype), update, "the update")

    def assert_step(self, trainer, batch, **options):
        loss = self.loss(batch, **options)
        self.step(loss)
        reported = trainer.train().training_loss
        self.assert_same_update(trainer.model)
        assert_close(torch.tensor(reported), loss, "the reported loss")
