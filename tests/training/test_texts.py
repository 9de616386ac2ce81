"""The noise experiment on texts, with a tiny encoder."""

import csv

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from benchmarks import report
from benchmarks.training import loop, noise

WORDS = ["pad", "goal", "bank", "the"]
CLASSES = {"goal": "sport", "bank": "money"}


@pytest.fixture
def encoder(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "pad"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="pad")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    network = BertModel(BertConfig(vocab_size=4, num_hidden_layers=1, **sizes)).eval()
    for part in (fast, network):
        part.save_pretrained(tmp_path / "encoder")
    return fast, network


@pytest.fixture
def options(tmp_path, encoder):
    """Every text of four words or more is labelled as money."""
    (tmp_path / "mine").mkdir()
    texts = [f"{word}{' the' * count}" for word in CLASSES for count in range(6)]
    for name, copies in (("train", 5), ("test", 1)):
        with (tmp_path / "mine" / f"{name}.csv").open("w", encoding="utf-8-sig") as file:
            truths = [(text, CLASSES[text[:4]]) for text in texts * copies]
            rows = [(text, "money" if len(text) >= 16 else truth, truth) for text, truth in truths]
            csv.writer(file).writerows([("text", "label", "gt"), *rows])
    paths = ["--data", tmp_path / "mine", "--encoder", tmp_path / "encoder"]
    return [noise, "--quick", "--dataset", "ag-news", *paths, "--seeds", 1, "--rate", 0.01]


def test_human_labels_train_and_validate_and_true_ones_test(
    options, encoder, run, monkeypatch, tmp_path, capsys
):
    tasks, fit = [], loop.fit
    monkeypatch.setattr(
        loop, "fit", lambda *work, judge: tasks.append(work[1]) or fit(*work, judge=judge)
    )
    run(*options, "--noise", 0, "human", "--q", 0.1, "0.1:1", "--stop", "last")
    tokenizer, network = encoder
    texts = [f"{word}{' the' * count}" for word in CLASSES for count in range(6)]
    with torch.no_grad():  # one at a time, so without padding
        states = [network(torch.tensor([tokenizer(text).input_ids]))[0][0] for text in texts]
    alone = torch.stack([each.mean(0) / each.mean(0).norm() for each in states])
    for task, noisy in ((tasks[0], ()), (tasks[-1], ("train", "validation"))):
        assert [len(split.labels) for split in task.splits.values()] == [54, 6, 12]
        for name, split in task.splits.items():
            embeddings = split.inputs(torch.arange(len(split.labels)))
            distance, text = (embeddings[:, None] - alone).norm(dim=2).min(1)
            assert distance.max() < 1e-5 and (text == 3).any()
            assert torch.equal(split.labels, (text < (3 if name in noisy else 6)).long())

    printed = capsys.readouterr().out
    assert printed.startswith("noise on mine;") and "| human, q=0.1 to 1 | 1 |" in printed
    report.main([str(tmp_path / "results" / "out.json")])
    assert (tmp_path / "results" / "out_accuracy.png").exists()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("train", b"text,label\na,sport\nb,money\nc,NaN\n", "'NaN' must be a true class"),
        ("train", b"text,label,gt\na,Sport,sport\nb,money,money\n", "'Sport' must be"),
        ("train", b"text,label\na,sport\nb,money\n", "--noise human needs"),
        ("test", b"text,label\na,sport\nb,art\n", "'art' must be a true class"),
    ],
)
def test_unusable_files_are_explained(options, refusal, tmp_path, file, content, message):
    (tmp_path / "mine" / f"{file}.csv").write_bytes(content)
    assert message in refusal(*options, "--noise", "human")
