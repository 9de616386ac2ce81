"""A data set's sample_weight column reaches the loss through the stock collators, or raises."""

import datasets
import pytest
import torch
import transformers
import trl

from rjm_fast.hf import patch_trainer

from .trainers import SETTINGS, make_case, make_sft_trainer, make_trainer, tokenizer


def ragged_case(name="llama"):
    model, reference, batch = make_case(name)
    batch["sample_weight"] = torch.randn(4, 12)
    cut = {
        name: [row[:n].tolist() for row, n in zip(rows, (5, 12, 9, 4), strict=True)]
        for name, rows in batch.items()
    }
    return model, reference, cut


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"max_length": 8}, slice(8)),
        (
            {"max_length": 8, "truncation_mode": "keep_end", "pad_to_multiple_of": 5},
            slice(-8, None),
        ),
        ({"padding_free": True, "max_length": None}, slice(None)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_trls_own_collator(settings, kept, tmp_path):
    model, reference, batch = ragged_case()
    trainer = make_sft_trainer(
        model, batch, tmp_path, {"per_device_train_batch_size": 2, **settings}
    )
    batch = {name: [row[kept] for row in rows] for name, rows in batch.items()}
    reference.assert_step(patch_trainer(trainer, q=0.3), batch, q=0.3)


def test_one_weight_for_each_text(tmp_path):
    model, reference, _ = make_case()
    texts = {"text": ["3 4 5 ", "6 7 8 9 "], "sample_weight": [0.5, 3]}
    trainer = make_sft_trainer(model, texts, tmp_path, {"per_device_train_batch_size": 2})
    tokens = [[3, 4, 5, 2], [6, 7, 8, 9, 2]]
    batch = {"input_ids": tokens, "labels": tokens, "sample_weight": [[0.5] * 4, [3.0] * 5]}
    reference.assert_step(patch_trainer(trainer, q=0.3), batch, q=0.3)


@pytest.mark.parametrize("kind", ["Seq2Seq", "LanguageModeling", "TokenClassification"])
def test_the_collators_of_transformers(kind, tmp_path):
    model, reference, batch = ragged_case("tokens" if kind == "TokenClassification" else "llama")
    coder, given = tokenizer(), dict(batch)
    if kind == "LanguageModeling":
        batch["labels"] = batch["input_ids"]
        del given["labels"]
    options = {"mlm": False} if kind == "LanguageModeling" else {}
    collator = getattr(transformers, f"DataCollatorFor{kind}")(coder, **options)
    settings = {"per_device_train_batch_size": 2}
    trainer = make_trainer(model, given, tmp_path, settings=settings, data_collator=collator)
    reference.assert_step(patch_trainer(trainer, q=0.3), batch, q=0.3)


def test_weights_of_another_length_are_refused(tmp_path):
    model, _, batch = ragged_case()
    batch["sample_weight"][0].append(1.0)
    with pytest.raises(ValueError, match=r"one for each of its 5 labels, got \(6,\)"):
        patch_trainer(make_sft_trainer(model, batch, tmp_path), q=0.3).train()


def test_a_collator_that_drops_them_is_refused(tmp_path):
    model, _, batch = make_case()
    batch["sample_weight"] = torch.ones(4, 12)

    def collate(rows):
        return {name: torch.stack([row[name] for row in rows]) for name in ("input_ids", "labels")}

    with pytest.raises(ValueError, match="the collator dropped it"):
        patch_trainer(make_trainer(model, batch, tmp_path, data_collator=collate), q=0.1).train()


@pytest.mark.parametrize("kind", ["tokens", "texts", "stream", "a temporary part", "no cache"])
def test_packing_is_refused_with_weights_and_not_without(kind, tmp_path, monkeypatch):
    model, _, batch = ragged_case()
    if kind == "texts":
        batch = {"text": ["3 4 5 ", "6 7 "], "sample_weight": [0.0, 0.0]}
    monkeypatch.setattr(datasets.fingerprint, "_CACHING_ENABLED", kind != "no cache")
    weighted = datasets.Dataset.from_dict(batch)
    weighted = weighted.to_iterable_dataset() if kind == "stream" else weighted

    def packing(data):
        settings = trl.SFTConfig(tmp_path, **SETTINGS, packing=True, max_length=20)
        return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer())

    with pytest.raises(ValueError, match=r"TRL removes when it packs.*packing=False"):
        patch_trainer(packing(weighted.take(3) if "part" in kind else weighted), q=0.3)
    weighted = weighted.remove_columns("sample_weight")
    trainer = patch_trainer(packing(weighted), q=0.3)
    with pytest.raises(ValueError, match="TRL removes when it packs"):
        trainer.evaluate(datasets.Dataset.from_dict(batch))
