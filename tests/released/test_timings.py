"""Timings that earlier releases stored still open, and give the figures that they printed."""

import re
import shutil

import pytest

from benchmarks import report
from benchmarks.harness import results

from .test_results import RESULTS

# Rows of today's tables, with the figures of the Markdown file beside each result.
EXPECTED = {
    "cpu": [
        "| 2048 x 32000, loss * 0.25 | 46.1 | 2.12 | 3.22x | 3.28x | 5.25x | 3.25x |",
        "| 2048 x 32000, in place | 34.7 |",
    ],
    "cpu-head": [
        "| head, 4096 x 576 x 49152 | 5637 | 1.02 | 214 | 97 | 1.69x, 2,304 MiB | 1.30x,",
        "| head, 40960 x 576 x 49152, alone | 54308 | | 295 | 97 |",
    ],
    "cpu-d765b36": [
        "| 1024 x 50257, bfloat16, in place | 12.9 | 43% |",
        '| head, 2048 x 576 x 49152, frozen weight, "none" | 962 |',
    ],
    "cpu-0.2.0": [
        "| 512 x 128256 | 10.5 | 2380% | 1.59 | 252 | 20.01x, 752 MiB | 8.72x, 251 MiB |",
        "| head, 1024 x 576 x 49152 | 398 | 42% | 0.50 | 214 | 104 | 2.59x, 576 MiB | 2.23x,",
        "| DPO step, 1024 x 576 x 49152 | 514 | 9% | 416 | 185 | 7.85x, 1,229 MiB | 3.77x,",
    ],
    "cpu-0.3.0": [
        "| head, 1024 x 576 x 49152, SmolLM2-135M, sampled | 179 | 1% | **2.41x** | 0.21 | 1.28 |",
        "| SFT step, batch 4, SmolLM2-135M, bfloat16 autocast | 1854 | 3% |",
    ],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_tables_and_the_plot(name, tmp_path, capsys):
    report.main([shutil.copy(RESULTS / f"{name}.json", tmp_path)])
    printed = " ".join(capsys.readouterr().out.split())
    assert [row for row in EXPECTED[name] if row not in printed] == []
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", EXPECTED)
def test_no_figure_is_lost(name):
    path = RESULTS / f"{name}.json"
    stored = [*map(float, re.findall(r'"seconds": ([\d.e-]+)', path.read_text()))]
    assert stored and [run["seconds"] for run in results.read(path)["runs"]] == stored
