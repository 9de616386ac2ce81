"""The statistics, and the published tables against the published results."""

from pathlib import Path

import pytest
from scipy import stats

from benchmarks.training import plots, report, results, tables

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


def test_the_published_tables_are_those_of_the_results(tmp_path):
    page = (DOCS / "experiments.md").read_text("utf-8")
    assert report.filled(DOCS / "experiments.md") == page
    (tmp_path / "results").symlink_to(DOCS / "results")
    (tmp_path / "page.md").write_text(page.replace("| GCN |", "| tampered |"), "utf-8")
    assert report.filled(tmp_path / "page.md") == page != (tmp_path / "page.md").read_text("utf-8")


@pytest.mark.parametrize(
    "name", ["graph", "image", "mnist", "noise_intel", "noise_long", "noise_mnist"]
)
def test_the_published_plots_can_be_drawn(name):
    figures = plots.figures(results.read(DOCS / "results" / f"{name}.json"))
    pictures = {path.name for path in DOCS.glob(f"results/{name}_*.png")}
    assert pictures == {f"{name}_{title}.png" for title in figures}
    assert all(len(figure.axes[0].lines) >= 2 for figure in figures.values())
