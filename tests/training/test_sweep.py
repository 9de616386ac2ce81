"""The language model's sweep over q, on a made-up text."""

import random

import pytest

import rjm_fast
from benchmarks import report
from benchmarks.training.language_model import sweep


@pytest.fixture
def options(tmp_path):
    words = random.Random(0).choices(["to", "be", "or", "not", "that", "is"], k=3000)
    (tmp_path / "mine.txt").write_text(" ".join(words))
    return [sweep, "--quick", "--data", tmp_path / "mine.txt", "--width", 8, "--seeds", 1]


def test_each_loss_trains_as_asked_at_its_best_rate(options, run, monkeypatch, tmp_path, capsys):
    powers, loss = [], rjm_fast.linear_rjm_loss
    monkeypatch.setattr(
        rjm_fast, "linear_rjm_loss", lambda *head, q: powers.append(q) or loss(*head, q=q)
    )
    results = run(*options, "--q", "0:0.5")
    # Three steps in each of two trials and one run, for both kinds of target.
    assert powers == ([0, 0, 0] * 3 + [0, 0.25, 0.5] * 3) * 2
    assert len({each["scores"]["test"]["nll"] for each in results["runs"]}) == 4
    for each, start in zip(results["runs"], range(0, 8, 2), strict=True):
        trials = results["trials"][start : start + 2]
        assert each["rate"] == min(trials, key=lambda trial: trial["validation_nll"])["rate"]
        assert each["scores"]["test"] != each["scores"]["validation"]
    assert capsys.readouterr().out.count("| 0 to 0.5 | 1 |") == 2

    powers.clear()
    assert run(*options, "--q", "0:0.5")["runs"] == results["runs"] and not powers
    report.main([str(tmp_path / "results" / "out.json")])
    assert (tmp_path / "results" / "out_quality.png").exists()


def test_the_tokenizer_never_sees_the_held_out_text():
    splits, _ = sweep.tokenize(" ab" * 1800 + " cd" * 100 + " ef" * 100, 1000)
    assert [len(tokens) for tokens in splits.values()] == [1800, 300, 300]
    assert set(splits["validation"].tolist()) != set(splits["test"].tolist())


def test_a_short_text_is_explained(options, refusal, tmp_path):
    (tmp_path / "mine.txt").write_text("to be")
    assert "the text is too short" in refusal(*options)
