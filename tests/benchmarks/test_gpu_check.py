"""The GPU check: its verdict, its plan, and a rehearsal on the CPU."""

import re
import sys
import zipfile

import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import tuning
from benchmarks.gpu_check.steps import Outcome, Stage, Step, run_stages
from benchmarks.kernels.cases import DISTILLATION, GPU, JSD, LOSS, Case
from rjm_fast import _backends
from rjm_fast._backends.cpu import CpuBackend

CPU = torch.device("cpu")


def outcomes(stages, seconds, logs):
    return [outcome for stage in run_stages(stages, seconds, logs) for outcome in stage]


@pytest.mark.slow
def test_a_rehearsal_on_the_cpu(tmp_path, monkeypatch):
    summaries = ""
    for part in ("verdict", "rest"):
        monkeypatch.chdir(tmp_path)
        assert gpu_check.main([part, "--device", "cpu", "--out", "out", "--time-scale", "5"]) == 0
        with zipfile.ZipFile(tmp_path / "out" / f"{part}.zip") as archive:
            summaries += archive.read("summary.md").decode()
    assert summaries.startswith("Verdict: NOT PASSED. tests-triton skipped, tests-cuda skipped.\n")
    # Only the tests that need real hardware are skipped.
    ran = re.findall(
        r"\| (?:tests|conformance)-(?:triton|cuda) \| \w+ \| \d+ \| \d+ passed", summaries
    )
    assert len(ran) == 4, summaries
    assert all(f"\n{group}\n\n| Case" in summaries for group in GPU)
    assert "Over exact" in summaries
    assert "Over TRL" in summaries and "| quack | quack is not installed |" in summaries
    assert "best first, in copies: cpu " in summaries


def steps_of(device, out):
    parts = gpu_check.stages(device, out).values()
    return {step.name: step for part in parts for stage in part for step in stage.steps}


def test_a_rehearsal_runs_the_tests_commands_of_a_gpu(tmp_path):
    real, rehearsed = steps_of("cuda", tmp_path), steps_of("cpu", tmp_path)
    for name in ("tests-triton", "tests-cuda", "conformance-triton", "conformance-cuda"):
        assert rehearsed[name].command == real[name].command


def test_on_a_gpu_the_verdict_comes_first_and_timings_run_alone(tmp_path):
    first, rest = (
        [[step.name for step in stage.steps] for stage in part]
        for part in gpu_check.stages("cuda", tmp_path).values()
    )
    assert first == [
        ["tests-triton", "build-cuda"],
        ["tests-cuda"],
        ["warm-logits", "warm-head"],
        ["time-headline"],
    ]
    assert all(len(names) == 1 for names in rest if names[0].startswith(("time", "tune")))


def test_each_part_fits_its_deadline(tmp_path):
    for part in gpu_check.stages("cuda", tmp_path).values():
        assert sum(stage.most_seconds for stage in part) <= 540


@pytest.mark.parametrize(
    ("name", "status", "expected"),
    [
        ("tests-cuda", "passed", (True, "Verdict: passed.")),
        ("tests-cuda", "SKIPPED", (False, "Verdict: NOT PASSED. tests-cuda skipped.")),
        ("tests-cuda", "UNFINISHED", (False, "Verdict: NOT PASSED. tests-cuda unfinished.")),
        ("memcheck-cuda", "FAILED", (False, "Verdict: NOT PASSED. memcheck-cuda failed.")),
        ("tune-cuda", "UNFINISHED", (True, "Verdict: passed. Not shown: tune-cuda unfinished.")),
        ("warm-head", "FAILED", (True, "Verdict: passed.")),
    ],
)
def test_the_verdict(name, status, expected):
    found = [Outcome("tests-triton", "passed", 1, ""), Outcome(name, status, 1, "")]
    assert gpu_check.verdict(found) == expected


def test_a_skipped_test_is_no_pass(tmp_path):
    test = tmp_path / "test_it.py"
    test.write_text("import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('no module')\n")
    command = [sys.executable, "-m", "pytest", "--rootdir", str(tmp_path), str(test)]
    step = Step("tests", command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    (outcome,) = outcomes([Stage(600, [step])], 600, tmp_path)
    assert outcome.status == "SKIPPED" and outcome.detail.endswith("no module")


def test_failures_are_recorded_and_later_stages_still_run(tmp_path):
    quick = [Step("bad", ["sh", "-c", "echo why; exit 3"]), Step("absent", ["./no-such-tool"])]
    plan = [
        Stage(0.2, [Step("slow", ["sleep", "600"])]),
        Stage(600, quick),
        Stage(600, [Step("good", ["sh", "-c", "echo $WORD"], {"WORD": "fine"})]),
    ]
    slow, bad, absent, good = outcomes(plan, 600, tmp_path)
    assert (slow.status, bad.status, bad.detail) == ("UNFINISHED", "FAILED", "why")
    assert (absent.status, good.status, good.detail) == ("SKIPPED", "passed", "fine")


def test_nothing_starts_once_the_time_is_spent(tmp_path):
    (late,) = outcomes([Stage(600, [Step("late", ["touch", f"{tmp_path}/ran"])])], 0, tmp_path)
    assert late.status == "UNFINISHED" and not (tmp_path / "ran").exists()


@pytest.fixture
def own_backends(monkeypatch):
    monkeypatch.setattr(_backends, "LOADERS", dict(_backends.LOADERS))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_settings_whose_whole_gradient_is_right_are_ranked(dtype, own_backends):
    class TargetsOnly(CpuBackend):
        def run(self, launch):
            super().run(launch)
            launch.grad.clamp_(max=0)

    backends = {"partial": TargetsOnly, "good": CpuBackend}
    runs = tuning.measure(Case(LOSS, (8, 50257), dtype=dtype), CPU, backends)
    assert "differs from float64" in runs[0]["not_timed"]
    assert tuning.ranking(runs).split()[:-1] == ["good"]


def test_a_distillation_setting_that_skips_a_class_is_not_ranked(own_backends, monkeypatch):
    real = tuning.rjm_fast.distillation_loss

    def skipping(logits, teacher, backend, **options):
        if backend == "partial":
            logits, teacher = logits[:, 1:], teacher[:, 1:]
        return real(logits, teacher, backend=backend, **options)

    monkeypatch.setattr(tuning.rjm_fast, "distillation_loss", skipping)
    backends = {"partial": CpuBackend, "good": CpuBackend}
    runs = tuning.measure(Case(DISTILLATION, (8, 50257), options=(JSD,)), CPU, backends)
    assert "differs from float64" in runs[0]["not_timed"]
    assert tuning.ranking(runs).split()[:-1] == ["good"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "job"), [("triton", LOSS), ("triton-distillation", DISTILLATION)])
def test_tritons_candidates_run(own_backends, name, job):
    if torch.cuda.is_available() or isinstance(_backends.load("triton"), str):
        pytest.skip("needs Triton's interpreter")
    backends = dict(list(tuning.candidates(name).items())[:2])
    runs = tuning.measure(Case(job, (4, 5)), CPU, backends)
    assert len(runs) == 3 and all("seconds" in run for run in runs)
