"""Result files that releases wrote still open, and give the figures that they printed.

Each JSON file in `results` is one of a release's, cut to a few runs: 0.1.0's, unless its name says
otherwise. The Markdown file beside it is what that release printed for it.
"""

import re
import shutil
from pathlib import Path

import pytest

from benchmarks import report

RESULTS = Path(__file__).parent / "results"


def figures(markdown):
    """Return the cells that hold a digit, for each row of the tables, whatever their layout."""
    rows = (line.split("|") for line in markdown.splitlines() if line.startswith("|"))
    cells = ([cell.strip() for cell in row if any(map(str.isdigit, cell))] for row in rows)
    return [row for row in cells if row]


def assert_same_figures(name, printed):
    # A row of the paper that the file did not run is no longer listed.
    released = figures(re.sub(".*not run.*", "", (RESULTS / f"{name}.md").read_text("utf-8")))
    assert released and figures(printed) == released


@pytest.mark.parametrize(
    "name",
    [
        "graph",
        "image",
        "mnist",
        "noise",
        "language_model",
        "sgd-0.2.0",
        "distillation-0.2.0",
        "sampled_finetune-0.3.0",
    ],
)
def test_experiments(name, tmp_path, capsys):
    # A copy, because the plots are drawn beside the file.
    report.main([shutil.copy(RESULTS / f"{name}.json", tmp_path)])
    assert_same_figures(name, capsys.readouterr().out)
