"""The fine-tune, the distillation and the trainer's timing, on a tiny model and made-up data."""

import json
import random
from types import SimpleNamespace

import pytest
import torch

import rjm_fast
from benchmarks.harness.arguments import InputError
from benchmarks.training.language_model import __main__ as finetune
from benchmarks.training.language_model import distillation, sft, text

from ..tiny_model import WORDS, save_model, words


@pytest.fixture
def gsm8k(tmp_path):
    """Return the problems of each split."""
    generator, splits = random.Random(0), {}
    (tmp_path / "gsm8k").mkdir()
    for name, count in (("train", 8), ("test", 3)):
        splits[name] = [
            {"question": words(generator, 2 + n), "answer": f"<<w2>>{words(generator, 3)}"}
            for n in range(count)
        ]
        (tmp_path / "gsm8k" / f"{name}.jsonl").write_text("\n".join(map(json.dumps, splits[name])))
    return splits


def test_a_quick_fine_tune_and_its_resumption(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(finetune, "_RATE", 0.01)  # so that two steps show in float32
    save_model(tmp_path / "model")
    (tmp_path / text.NAME).write_text(words(random.Random(0), 900))
    options = [finetune, "--quick", "--model", tmp_path / "model", "--data", tmp_path, "--seeds", 0]
    first = run(*options)
    # Every loss and every kind of target leads somewhere else.
    assert len({each["nll"] for each in first["runs"]}) == 9
    printed = capsys.readouterr().out
    assert (
        "| 30% corrupted | RJM, q=0.1 |" in printed and "| clean | RJM, ce_weight=0.1 |" in printed
    )

    assert run(*options)["runs"] == first["runs"]
    assert "9 runs were finished before" in capsys.readouterr().err
    (tmp_path / text.NAME).write_text(words(random.Random(1), 900))
    run(*options)
    assert "finished before" not in capsys.readouterr().err


def test_without_data_it_downloads_once_or_says_what_to_pass(tmp_path, monkeypatch):
    source, options = tmp_path / "source.txt", SimpleNamespace(data=None, cache=tmp_path)
    monkeypatch.setattr(text, "URL", source.as_uri())
    with pytest.raises(InputError, match="pass --data"):
        text.find(options)
    source.write_text("words")
    text.find(options)
    source.unlink()
    assert text.find(options).read_text() == "words"


def test_only_targets_are_corrupted():
    windows = text.windows(torch.arange(9000), 10)
    clean, noisy = (text.batches(windows, 9000, 1, 800, share, 0)[0] for share in (0, 0.3))
    assert torch.equal(clean.inputs, noisy.inputs) and torch.equal(clean.targets, clean.inputs + 1)
    assert (noisy.targets != clean.targets).float().mean() == pytest.approx(0.3, abs=0.02)


def test_the_teacher_is_scored_on_its_own_logits_for_the_tokens_that_occur(gsm8k, run, tmp_path):
    model = save_model(tmp_path / "model")
    options = ["--quick", "--data", tmp_path, "--teacher", tmp_path / "model", "--seeds", 1]
    results = run(distillation, *options, "--q", 0)

    def tokens(problem):
        whole = f"{problem['question']} {problem['answer'].removeprefix('<<w2>>')}"
        return torch.tensor([WORDS.index(word) for word in whole.split()])

    kept = torch.cat([tokens(each) for each in gsm8k["train"] + gsm8k["test"]]).unique()
    assert results["protocol"]["classes"] == len(kept) < len(WORDS)
    nlls = []
    for row in map(tokens, gsm8k["test"]):
        logits = model(row[None, :-1]).logits[0].detach().double()
        nlls += (logits[:, kept].logsumexp(1) - logits[range(len(logits)), row[1:]]).tolist()
    scores = results["runs"][0]["scores"]["test"]
    assert scores["nll"] == pytest.approx(sum(nlls) / len(nlls), rel=1e-5)
    assert scores["agreement"] == 100


def test_each_student_learns_from_the_teacher_as_asked(gsm8k, run, tmp_path, monkeypatch, capsys):
    save_model(tmp_path / "model")
    values, loss = {}, rjm_fast.linear_distillation_loss

    def recorded(*heads, q, jsd_beta):
        value = loss(*heads, q=q, jsd_beta=jsd_beta)
        values.setdefault((q, jsd_beta), []).append(value.item())
        return value

    monkeypatch.setattr(rjm_fast, "linear_distillation_loss", recorded)
    options = ["--quick", "--data", tmp_path, "--teacher", tmp_path / "model", "--seeds", 1]
    run(distillation, *options, "--q", 0.5, 1, "--epochs", 12)
    assert list(values) == [(0, None), (0.5, None), (1, None), (0, 0.5)]
    assert all(len(each) == 24 and sum(each[-2:]) < 0.7 * sum(each[:2]) for each in values.values())
    assert "| `q=0.5`, Jeffries-Matusita | 1 |" in capsys.readouterr().out


def test_a_teacher_whose_logits_are_no_plain_product_is_refused(gsm8k, refusal, tmp_path):
    save_model(tmp_path / "model", "granite", logits_scaling=2.0)
    options = ["--quick", "--data", tmp_path, "--teacher", tmp_path / "model"]
    assert "scales, softcaps or biases" in refusal(distillation, *options)


@pytest.mark.slow
def test_the_timed_trainers_take_the_same_steps(gsm8k, run, tmp_path, capsys):
    save_model(tmp_path / "model")
    options = ["--data", tmp_path, "--model", tmp_path / "model", "--device", "cpu", "--steps", 2]
    stock, patched = run(sft, *options, "--setups", "lora+head-float32")["runs"]
    assert patched["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    assert len(stock["seconds"]) == len(stock["losses"]) == 2
    assert "| lora+head, float32 |" in capsys.readouterr().out
