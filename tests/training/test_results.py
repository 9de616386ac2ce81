"""Resuming, the result file, and the options that all experiments share."""

import json
import math
import os
import shutil

import pytest

from benchmarks import report
from benchmarks.training import loop
from benchmarks.training.mnist import __main__ as experiment


@pytest.fixture
def options(mnist):
    small = ["--network", "dense", "--samples", 20, "--strength", 1e-5, "--epochs", 1]
    return [experiment, "--data", mnist, *small]


@pytest.fixture
def fits(monkeypatch):
    """The seed of each training, of which the sixth is interrupted."""
    seeds, fit = [], loop.fit

    def counted(*arguments):
        seeds.append(arguments[4])
        if len(seeds) == 6:
            raise KeyboardInterrupt
        return fit(*arguments)

    monkeypatch.setattr(loop, "fit", counted)
    return seeds


def timeless(results):
    return [{**each, "seconds": None} for each in results["runs"]]


@pytest.mark.parametrize("survivor", ["cache", "results"])
def test_an_interrupted_command_goes_on(options, run, fits, tmp_path, survivor):
    with pytest.raises(SystemExit, match="130"):
        run(*options, "--seeds", "3-4")
    report.main([str(tmp_path / "results" / "out.json")])  # with a pair that is not whole
    shutil.rmtree(tmp_path / ({"cache", "results"} - {survivor}).pop())
    resumed = run(*options, "--seeds", "3-4")
    assert fits == [3] * 4 + [4] * 5
    assert timeless(resumed) == timeless(run(*options, "--seeds", 3, 4, "--fresh"))
    assert len(fits) == 17


def test_another_protocol_or_damage_trains_again(options, run, tmp_path, capsys):
    first = run(*options, "--seeds", 0)
    longer = run(*options, "--seeds", 0, "--epochs", 2)
    assert [each["best_epoch"] for each in longer["runs"]] == [2] * 4
    assert run(*options, "--seeds", 0)["runs"] == first["runs"]
    assert "4 runs were finished before" in capsys.readouterr().err
    for file in (tmp_path / "cache").rglob("*.json"):
        file.write_text("{")
    assert timeless(run(*options, "--seeds", 0)) == timeless(first)


def test_each_power_gets_its_tables_and_shares_cross_entropys_runs(options, run, tmp_path, capsys):
    results = run(*options, "--seeds", 0, "--q", 0.5, 0.1, "0.50")
    assert [each.get("q") for each in results["runs"][::2]] == [None, None, 0.1]
    assert len({each["scores"]["test"]["ce"] for each in results["runs"]}) == 6
    printed = capsys.readouterr().out
    assert "\nThe loss\n" in printed and "\nThe loss, q=0.1\n" in printed


def test_a_diverged_run_is_valid_json_and_shows(options, run, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(loop.CRITERIA, "ce", lambda logits, labels: logits.sum() * math.nan)
    assert run(*options, "--seeds", 0)["runs"][0]["scores"]["test"]["ce"] is None
    report.main([str(tmp_path / "results" / "out.json")])
    assert "nan / nan" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "5-2"], "ranges as 0-19, got '5-2'"),
        (["--seeds", "1.5"], "ranges as 0-19, got '1.5'"),
        (["--strength", "nan"], "a positive number, got 'nan'"),
        (["--q", "0.1", "1.5"], "from 0 to 1, got '1.5'"),
        (["--q", "nan:1"], "from 0 to 1, got 'nan'"),
        (["--device", "abacus"], "torch cannot use 'abacus'"),
        (["--samples", 221], "more than the 220 left"),
    ],
)
def test_bad_options_are_named(options, refusal, arguments, message):
    assert message in refusal(*options, *arguments)


def test_a_bad_json_path_is_refused_before_any_training(options, refusal, fits, tmp_path):
    (tmp_path / "results" / "out.json").mkdir(parents=True)
    assert "out.json: it is a folder" in refusal(*options)
    assert not fits


def test_a_bad_cache_is_refused_before_any_training(options, refusal, fits, tmp_path):
    (tmp_path / "file").touch()
    assert "--cache: cannot write in" in refusal(*options, "--cache", tmp_path / "file")
    assert not fits


def test_a_linked_json_path_stays_a_link(options, run, tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "out.json").symlink_to(tmp_path / "elsewhere.json")
    assert run(*options, "--seeds", 0) == json.loads((tmp_path / "elsewhere.json").read_text())


def test_a_pipe_is_written_and_not_read(options):
    reading, writing = os.pipe()
    experiment.main([*map(str, options[1:]), "--seeds", "0", "--json", f"/dev/fd/{writing}"])
    os.close(writing)
    with open(reading) as pipe:
        assert pipe.read().count('"experiment":"mnist"') == 4  # after each run


def test_the_first_graph_files_still_open(tmp_path, capsys):
    scores = {"test_macro_f1": 58.0, "best_epoch": 100, "validation_loss": 1.3}
    runs = [
        {"model": "gcn", "loss": loss, "seed": 49, "test_accuracy": accuracy, **scores}
        for loss, accuracy in (("ce", 61.1), ("rjm", 61.5))
    ]
    old = {"format": 1, "dataset": "CiteSeer", "epochs": 100, "backend": "cpu", "machine": {}}
    (tmp_path / "old.json").write_text(json.dumps({**old, "runs": runs}))
    report.main([str(tmp_path / "old.json")])
    assert "| GCN | 1 | 61.10 / 61.50 | +0.40 | 58.00 / 58.00 |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1", "not the result of an experiment"),
        ('{"format": 9, "runs": []}', "has format 9"),
        ('{"format": 1, "machine": {}, "runs": [{"loss": "ce"}]}', "not a whole result"),
    ],
)
def test_other_files_are_refused(tmp_path, capsys, content, message):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "other.json")])
    assert message in capsys.readouterr().err
