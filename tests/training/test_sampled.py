"""The experiments on the sampled gradient, on a tiny model and made-up data."""

import json
import random

import pytest

from benchmarks import report
from benchmarks.training.language_model import (
    sampled_error,
    sampled_finetune,
    sampled_scratch,
    text,
)
from rjm_fast._linear import sampled

from ..tiny_model import save_model, words


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr(sampled, "pays", lambda *sizes: True)  # even with 40 classes
    generator = random.Random(0)
    save_model(tmp_path / "model")
    (tmp_path / text.NAME).write_text(words(generator, 300))
    for name in ("train", "test"):
        problems = [
            {"question": words(generator, 70), "answer": words(generator, 70)} for _ in "abcd"
        ]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, problems)))
    return ["--quick", "--model", tmp_path / "model", "--data", tmp_path, "--seeds", 1]


@pytest.mark.slow
def test_from_scratch_a_pair_differs_only_in_its_gradient(options, run, tmp_path, capsys):
    given = [*options, "--width", 8, "--rate", 0.002, 0.02, "--samples", 4, 100_000]
    results = run(sampled_scratch, *given)
    for tied in (True, False):
        exact, few, many = (each for each in results["runs"] if each["tied"] is tied)
        trials = [trial for trial in results["trials"] if trial["tied"] is tied]
        best = min(trials, key=lambda trial: trial["validation_nll"])
        assert (best["samples"], best["seed"]) == (None, 0)
        assert exact["rate"] == few["rate"] == best["rate"]
        # With so many points, nearly every entry is exact.
        nll = pytest.approx(exact["scores"]["test"]["nll"], abs=1e-5)
        assert many["scores"]["test"]["nll"] == nll != few["scores"]["test"]["nll"]

    counts, scores = results["protocol"]["test_tokens"], exact["scores"]
    total = sum(count * scores["by_frequency"][name] for name, count in counts.items() if count)
    assert total / results["protocol"]["data"]["test"] == pytest.approx(scores["test"]["nll"])
    assert capsys.readouterr().out.count("| untied | 4 samples |") == 2
    report.main([str(tmp_path / "results" / "out.json")])
    assert (tmp_path / "results" / "out_perplexity.png").exists()


@pytest.mark.slow
def test_each_gradient_of_a_fine_tune_leads_somewhere_else(options, run, capsys):
    results = run(sampled_finetune, *options, "--rate", 0.01, "--samples", 4)
    assert len({each["scores"]["test"]["nll"] for each in results["runs"]}) == 6
    printed = capsys.readouterr().out
    assert "| LoRA | 4 samples | 1 |" in printed and "| all weights | exact, bfloat16 |" in printed


def test_the_error_falls_with_the_samples(options, run, tmp_path, capsys):
    given = ["--models", tmp_path / "model", "--data", tmp_path, "--samples", 4, 100_000]
    runs = run(sampled_error, *given)["runs"]
    for few, many, rounded in (runs[:3], runs[3:]):
        assert max(many["errors"]) < 1e-3 < min(rounded["errors"]) < min(few["errors"])
    assert "| 4 samples | 100000 samples | exact, bfloat16 |" in " ".join(
        capsys.readouterr().out.split()
    )
