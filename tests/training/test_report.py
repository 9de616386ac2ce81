"""The statistics, and the published tables against the published results."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from benchmarks import report
from benchmarks.harness import pages, results
from benchmarks.training import plots, summary, tables

DOCS = Path(__file__).resolve().parents[2] / "docs"


def test_a_difference_is_paired_by_seed():
    accuracies = {"ce": {0: 50, 1: 70, 2: 90, 3: 10}, "rjm": {2: 91.5, 1: 71, 0: 51.2}}
    runs = [
        {"model": "gat", "loss": loss, "seed": seed, "test_accuracy": value, "test_macro_f1": seed}
        for loss, by_seed in accuracies.items()
        for seed, value in by_seed.items()
    ]
    low, high = stats.ttest_rel([51.2, 71, 91.5], [50, 70, 90]).confidence_interval()
    table = tables.tables({"experiment": "graph", "runs": runs})["Test scores"]
    difference = f"**{(low + high) / 2:+.2f} ± {(high - low) / 2:.2f}**"
    assert f"| GAT | 3 | 70.00 / 71.23 | {difference} | 1.00 / 1.00 | +0.00 ± 0.00 |" in table


def noise_results(samples, wins, with_hits=True):
    """At every seed, RJM gets right what cross entropy does and ``wins`` samples more."""
    runs = []
    for seed in range(3):
        for loss, right in (("ce", samples // 2), ("rjm", samples // 2 + wins)):
            test = {"hits": summary.pack(np.arange(samples) < right)} if with_hits else {}
            scores = dict.fromkeys(("test_accuracy", "test_macro_f1"), 100 * right / samples)
            settings = {"noise": 20, "stop": "best", "loss": loss, "seed": seed, "rate": 0.1}
            runs.append({**settings, **scores, "scores": {"test": test}})
    protocol = {"dataset": "intel", "backbone": {}, "data": {"test": samples, "classes": ["a"]}}
    return {"experiment": "noise", "backend": "cpu", "protocol": protocol, "runs": runs}


@pytest.mark.parametrize("samples", [48, 1001])
@pytest.mark.parametrize("wins", [-6, 0, 2, 5, 6])
def test_a_verdict_on_identical_seeds_is_that_of_the_sign_test(samples, wins):
    clear = wins != 0 and stats.binomtest(0, abs(wins)).pvalue < 0.05
    verdict = ("RJM" if wins > 0 else "CE") + " is better" if clear else "no clear difference"
    printed = tables.describe(noise_results(samples, wins))
    assert f"| {verdict} |" in printed and ("**" in printed) == clear


def test_a_file_without_hits_gets_no_verdict():
    printed = tables.describe(noise_results(48, 6, with_hits=False))
    assert printed.startswith("noise on your images;")
    assert "is better" not in printed and "not the chance in a test set of 48." in printed


@pytest.mark.parametrize("page", ["experiments.md", "choosing-q.md", "sampled-gradient.md"])
def test_the_published_tables_are_those_of_the_results(page):
    content = (DOCS / page).read_text("utf-8")
    assert ".json: " in content and pages.filled(DOCS / page, report.tables) == content


def test_a_plot_shows_the_means_in_students_intervals():
    found = results.read(DOCS / "results" / "noise_long.json")
    runs = summary.where(found["runs"], stop="last", loss="ce", noise=60)
    accuracies = [run["test_accuracy"] for run in runs]
    mean, error = np.mean(accuracies), stats.sem(accuracies)
    axes = plots.figures(found)["accuracy"].axes[1]
    assert axes.lines[0].get_xydata()[-1] == pytest.approx([60, mean])
    band = sorted({y for x, y in axes.collections[0].get_paths()[0].vertices if x == 60})
    assert band == pytest.approx([mean - 2.776445 * error, mean + 2.776445 * error])


@pytest.mark.parametrize("name", ["noise_ag_news", "sweep", "sft"])
def test_the_published_plots_can_be_drawn(name):
    figures = plots.figures(results.read(DOCS / "results" / f"{name}.json"))
    assert figures and all(len(figure.axes[0].lines) >= 2 for figure in figures.values())
