"""The turns, the scale and the pages. No test here judges a time."""

import functools
import os
import resource
from pathlib import Path

import pytest
import torch

from benchmarks import report
from benchmarks.harness import pages, turns
from benchmarks.harness.arguments import InputError
from benchmarks.kernels import trials
from benchmarks.kernels.cases import LOSS, Case
from rjm_fast._cli import measurement

ROOT = Path(__file__).resolve().parents[2]
CPU = torch.device("cpu")
MIB = 2**20
needs_linux = pytest.mark.skipif(not measurement.HAS_GLIBC, reason="reads Linux's /proc")


def test_contenders_take_turns_and_a_broken_one_drops_out(monkeypatch):
    monkeypatch.setattr(turns, "MOST_SPREAD", float("inf"))
    order = []
    makers = {name: lambda name=name: lambda: lambda: order.append(name) for name in "ab"}
    makers |= {"absent": lambda: __import__("no_such_peer"), "broken": lambda: lambda: [].pop}
    found = turns.compare(makers, CPU, turns.Schedule(rounds=3, span=0, apart=False))
    assert "".join(order) == "ab" * 5  # the warm-up, the weighing and the rounds
    assert found["absent"] == {"not_timed": "no_such_peer is not installed"}
    assert found["broken"] == {"not_timed": "failed: IndexError: pop from empty list"}
    assert found["a"]["seconds"] == sorted(found["a"]["samples"])[1]


@pytest.mark.parametrize(
    ("seconds", "kept", "disturbed"),
    [
        ([10, 90, 11, 10, 10], [10, 90, 11, 10, 10], False),  # the median is not moved
        ([10, 20, 20, 10, 20, 10, 10], [20, 10, 20, 10, 10], False),
        ([10, 20, 20, 20, 20] * 2, [10, 20, 20, 20, 20], True),
    ],
)
def test_rounds_go_on_while_a_run_is_disturbed(monkeypatch, seconds, kept, disturbed):
    left = iter(seconds)
    monkeypatch.setattr(turns, "time_loop", lambda *_: next(left))
    schedule = turns.Schedule(span=0, apart=False, weighed=False)
    found = turns.compare({"a": lambda: lambda: list}, CPU, schedule)["a"]
    assert (found["samples"], turns.is_disturbed(found), [*left]) == (kept, disturbed, [])


@pytest.mark.slow
@needs_linux
def test_each_has_a_process_whose_death_stops_no_other():
    ours = functools.partial(trials.trial_for, "rjm_fast cpu", Case(LOSS, (8, 5)), CPU)
    makers = {"dies": functools.partial(os._exit, 1), "ours": ours}
    found = turns.compare(makers, CPU, turns.Schedule(rounds=2, budget=600, span=0))
    assert "BrokenProcessPool" in found["dies"]["not_timed"]
    assert len(found["ours"]["samples"]) == 2 and found["ours"]["result_bytes"] == 160


def faults_of_a_large_tensor(warm):
    if warm:
        turns.keep_freed_pages(100 * MIB)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(16 * MIB)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.slow
@needs_linux
def test_a_warm_allocator_takes_no_page_faults():
    with turns.process() as process:
        *_, cold, warm = process.map(faults_of_a_large_tensor, [False, False, True])
    assert warm < 16 < cold


@needs_linux
def test_the_scale_tells_the_peak_from_what_is_held():
    found = measurement.weigh(lambda: lambda: torch.ones(12 * MIB)[: 4 * MIB].clone(), CPU)
    sizes = [found[name] / MIB for name in ("peak_bytes", "held_bytes", "result_bytes")]
    assert sizes == pytest.approx([64, 16, 16], abs=4)


@needs_linux
def test_our_gradient_is_counted_at_every_call():
    trial = trials.trial_for("rjm_fast cpu", Case(LOSS, (256, 49152)), CPU)
    trial()(), trial()()
    assert measurement.weigh(trial, CPU)["peak_bytes"] / MIB == pytest.approx(48, abs=6)


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md"])
def test_the_published_tables_are_those_of_the_stored_results(page):
    text = (ROOT / page).read_text()
    assert "cpu.json: " in text and pages.filled(ROOT / page, report.tables) == text


def test_a_page_keeps_its_prose_and_an_unknown_title_is_refused(tmp_path):
    page, place = tmp_path / "page.md", f"<!-- {ROOT}/docs/results/cpu.json: Machine -->\n"
    page.write_text(f"Before.\n\n{place}| stale |\n| rows |\n\nAfter.\n")
    report.main(["--pages", str(page)])
    before, filled, after = page.read_text().split("\n\n")
    assert (before, after) == ("Before.", "After.\n") and "torch" in filled and "|" not in filled
    page.write_text(place.replace("Machine", "Engine"))
    with pytest.raises(InputError, match="no table 'Engine'"):
        report.fill(page)
