"""The column of weights that was named reaches the loss through the stock collators, or raises."""

import datasets
import pytest
import torch
import transformers
import trl

from rjm_fast.hf import patch_trainer

from .trainers import SETTINGS, WEIGHTED, make_case, make_sft_trainer, make_trainer, tokenizer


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
    reference.assert_step(patch_trainer(trainer, **WEIGHTED, q=0.3), batch, q=0.3)


def test_one_weight_for_each_text(tmp_path):
    model, reference, _ = make_case()
    texts = {"text": ["3 4 5 ", "6 7 8 9 "], "quality": [0.5, 3]}
    trainer = make_sft_trainer(model, texts, tmp_path, {"per_device_train_batch_size": 2})
    tokens = [[3, 4, 5, 2], [6, 7, 8, 9, 2]]
    batch = {"input_ids": tokens, "labels": tokens, "sample_weight": [[0.5] * 4, [3.0] * 5]}
    reference.assert_step(patch_trainer(trainer, sample_weight="quality", q=0.3), batch, q=0.3)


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
    reference.assert_step(patch_trainer(trainer, **WEIGHTED, q=0.3), batch, q=0.3)


def test_weights_of_another_length_are_refused(tmp_path):
    model, _, batch = ragged_case()
    batch["sample_weight"][0].append(1.0)
    with pytest.raises(ValueError, match=r"one for each of its 5 labels, got \(6,\)"):
        patch_trainer(make_sft_trainer(model, batch, tmp_path), **WEIGHTED, q=0.3).train()


def test_a_collator_that_drops_them_is_refused(tmp_path):
    model, _, batch = make_case()
    batch["sample_weight"] = torch.ones(4, 12)

    def collate(rows):
        return {name: torch.stack([row[name] for row in rows]) for name in ("input_ids", "labels")}

    trainer = make_trainer(model, batch, tmp_path, data_collator=collate)
    with pytest.raises(ValueError, match="the collator dropped it"):
        patch_trainer(trainer, **WEIGHTED, q=0.1).train()


def sft_trainer(model, data, folder, **settings):
    settings = trl.SFTConfig(folder, **SETTINGS | settings)
    return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer())


def trainer_of(kind, model, batch, folder):
    if kind == "list":
        return make_trainer(model, {x: torch.as_tensor(y) for x, y in batch.items()}, folder)
    data = datasets.Dataset.from_dict({name: rows.tolist() for name, rows in batch.items()})
    return sft_trainer(model, data.to_iterable_dataset() if kind == "stream" else data, folder)


@pytest.mark.parametrize("kind", ["table", "stream", "list"])
def test_a_column_that_is_not_named_or_not_there_is_refused(kind, tmp_path):
    model, reference, batch = make_case()
    with pytest.raises(ValueError, match="'quality'"):
        patch_trainer(trainer_of(kind, model, batch, tmp_path), sample_weight="quality").train()
    batch["sample_weight"] = batch["quality"] = torch.rand(4, 12)
    trainer = trainer_of(kind, model, batch, tmp_path)
    for column in (None, "quality"):
        with pytest.raises(ValueError, match=r"not named.*sample_weight='sample_weight'.*remove"):
            patch_trainer(trainer, sample_weight=column).train()
    del batch["quality"]
    reference.assert_step(patch_trainer(trainer, **WEIGHTED, q=0.3), batch, q=0.3)


@pytest.mark.parametrize(("column", "error"), [(torch.ones(4), TypeError), ("labels", ValueError)])
def test_what_names_no_column_of_weights_is_refused(column, error, tmp_path):
    with pytest.raises(error, match="sample_weight must"):
        patch_trainer(make_trainer(*make_case()[::2], tmp_path), sample_weight=column)


def test_a_collator_may_make_the_weights_and_an_evaluation_may_have_none(tmp_path):
    model, reference, batch = make_case()

    def collate(rows):
        made = transformers.default_data_collator(rows)
        return made | {"odd": made["input_ids"] % 2} if model.training else made

    trainer = make_trainer(model, batch, tmp_path, data_collator=collate)
    patch_trainer(trainer, sample_weight="odd", q=0.3)
    reference.assert_step(trainer, batch | {"sample_weight": batch["input_ids"] % 2}, q=0.3)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(reference.loss(batch, q=0.3).item())


@pytest.mark.parametrize("stream", [False, True])
def test_packing_is_refused_with_weights_and_its_advice_works(stream, tmp_path):
    model, reference, batch = ragged_case()

    def weighted():  # no variable keeps it
        data = datasets.Dataset.from_dict(batch)
        return data.to_iterable_dataset() if stream else data

    packing = sft_trainer(model, weighted(), tmp_path, packing=True, max_length=20)
    with pytest.raises(ValueError, match=r"removes the column 'sample_weight'.*pack_dataset"):
        patch_trainer(packing, **WEIGHTED, q=0.3)
    with pytest.raises(ValueError, match="not named"):
        patch_trainer(packing, q=0.3).evaluate(weighted())

    packed, skip = trl.pack_dataset(weighted(), 20), {"skip_prepare_dataset": True}
    assert len(list(packed)) == 2
    settings = {"padding_free": True, "max_length": None, "dataset_kwargs": skip}
    trainer = sft_trainer(model, packed, tmp_path, gradient_accumulation_steps=2, **settings)
    reference.assert_step(patch_trainer(trainer, **WEIGHTED, q=0.3), batch, q=0.3)
