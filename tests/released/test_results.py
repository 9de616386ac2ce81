"""Result files that release 0.1.0 wrote still open, and give the figures that it printed.

Each JSON file in `results` is one of that release's, cut to a few runs. The Markdown file beside it
is what that release printed for it.
"""

import json
import shutil
from pathlib import Path

import pytest

from benchmarks.training import report as training_report
from benchmarks.training.language_model import report as language_model_report

RESULTS = Path(__file__).parent / "results"


def figures(markdown):
    """Return the cells that hold a digit, for each row of the tables, whatever their layout."""
    rows = (line.split("|") for line in markdown.splitlines() if line.startswith("|"))
    cells = ([cell.strip() for cell in row if any(map(str.isdigit, cell))] for row in rows)
    return [row for row in cells if row]


def assert_same_figures(name, printed):
    released = figures((RESULTS / f"{name}.md").read_text("utf-8"))
    assert released and figures(printed) == released


@pytest.mark.parametrize("name", ["graph", "image", "mnist", "noise"])
def test_experiments(name, tmp_path, capsys):
    # A copy, because the plots are drawn beside the file.
    training_report.main([shutil.copy(RESULTS / f"{name}.json", tmp_path)])
    assert_same_figures(name, capsys.readouterr().out)


def test_language_model():
    tables = language_model_report.tables(
        json.loads((RESULTS / "language_model.json").read_bytes())
    )
    assert_same_figures("language_model", "\n".join(tables.values()))
