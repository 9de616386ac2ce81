"""The examples that need no model run as they are written, at a smaller size, and learn."""

import math
import runpy
import sys

from ..pages import ROOT


def run(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    return runpy.run_path(str(ROOT / f"examples/{script}.py"))


def test_the_recommender_nears_the_best_hit_rate_and_shows_no_seen_item(monkeypatch):
    names = run("recommender", monkeypatch, 5000, 40)
    assert names["hit_rate"] > 0.8 * names["ceiling"]
    assert not (names["best"].ids.unsqueeze(2) == names["seen"].unsqueeze(1)).any()


def test_contrastive_training_learns_the_pairs_and_the_scale(monkeypatch):
    names = run("contrastive", monkeypatch, 256, 60)
    assert names["recall"] > 0.9
    assert abs(names["log_scale"].item() - math.log(1 / 0.07)) > 0.1
