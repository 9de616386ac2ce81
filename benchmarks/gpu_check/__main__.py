"""Says whether the GPU backends are right, and then how fast: offline, and in limited time."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ..harness import pages, results
from ..harness.arguments import positive_integer
from ..kernels import tables
from ..kernels.cases import GPU
from .steps import FAILED, PASSED, Outcome, Stage, Step, run_stages

ROOT = Path(__file__).resolve().parents[2]
_SECONDS = 540  # which leaves a minute of ten to start and to fetch the archive
_SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
_TUNING_SECONDS = {"triton": 55, "triton-distillation": 35, "cuda": 30}  # Triton compiles first
_GPU_BACKENDS = ("triton", "cuda")
_HEADLINE = ("logits", "head")  # of the benchmark's groups
_FIRST_TESTS = ("tests/test_real_widths.py", "tests/test_gpu.py")
# Their imports may be absent.
_TESTS_OF_EXTRAS = (
    "tests/hf",
    "tests/benchmarks",
    "tests/training",
    "tests/released",
    "tests/test_docs.py",
)


def _python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


def _tests(name: str, backend: str, on_gpu: bool, *arguments: str) -> Step:
    """Each backend has its own processes, since a fault on a GPU ends the one that meets it."""
    pytest = _python("pytest", "-v", "-rfEs", "-p", "no:cacheprovider", "--tb=short")
    if importlib.util.find_spec("xdist"):
        pytest += ["-n", str(min((os.cpu_count() or 0) // 2 + 1, 7)), "--dist", "worksteal"]
    words = "triton" if backend == "triton" else "not triton"
    command = [*pytest, "-m", "gpu", "-k", words, *arguments]
    return Step(
        f"{name}-{backend}", command, {} if on_gpu else {"PYTEST_ADDOPTS": "--simulate-gpus"}
    )


def _sanitizers(backend: str) -> list[Step]:
    workload = _python("benchmarks.gpu_check.workload", backend)
    if backend == "cpu":
        return [Step("workload", [*workload, "--device", "cpu"])]
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    sanitizer = shutil.which("compute-sanitizer") or str(toolkit / "compute-sanitizer")
    return [
        Step(
            f"{tool}-{backend}",
            [sanitizer, "--tool", tool, "--error-exitcode", "1", *workload],
            # Torch's cache would hide overruns and stale memory inside its own blocks.
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )
        for tool in _SANITIZERS
    ]


def stages(device: str, out: Path, without: Sequence[str] = ()) -> dict[str, list[Stage]]:
    """Plan each part, the most valuable steps first. On the CPU it rehearses."""
    on_gpu = device == "cuda"
    backends = _GPU_BACKENDS if on_gpu else ("cpu",)
    benchmark = _python("benchmarks.kernels", "--suite", "gpu", "--device", device)
    benchmark += ["--quick"] * (not on_gpu) + (["--without", *without] if without else [])

    def timing(name: str, groups: Sequence[str], seconds: int) -> list[Stage]:
        # The groups first run at once, untimed, to fill Triton's and Inductor's disk caches.
        warm_ups = [Step(f"warm-{x}", [*benchmark, "--once", x]) for x in groups]
        timed = Step(f"time-{name}", [*benchmark, "--json", str(out / "gpu.json"), *groups])
        return [Stage(75, warm_ups), Stage(seconds, [timed])]

    def tuning(backend: str, seconds: int) -> Stage:
        arguments = (backend, "--device", device, "--json", out / f"tuning-{backend}.json")
        step = Step(f"tune-{backend}", _python("benchmarks.gpu_check.tuning", *arguments))
        return Stage(seconds, [step])

    first, *later = (_tests("tests", backend, on_gpu, *_FIRST_TESTS) for backend in _GPU_BACKENDS)
    build = _python("benchmarks.gpu_check.build")
    # Triton is tested while nvcc compiles for the GPU that is there.
    cuda = Step("build-cuda", build, {"RJM_FAST_CUDA": "1"})
    others = [f"--ignore={path}" for path in (*_FIRST_TESTS, *_TESTS_OF_EXTRAS)]
    verdict_and_headline = [
        Stage(200, [first, *[cuda] * on_gpu]),
        *(Stage(70, [step]) for step in later),
        *timing("headline", _HEADLINE, 195),
    ]
    rest = [
        Stage(120, [_tests("conformance", backend, on_gpu, *others) for backend in _GPU_BACKENDS]),
        *timing("rest", [group for group in GPU if group not in _HEADLINE], 135),
        Stage(90, [step for backend in backends for step in _sanitizers(backend)]),
        *(tuning(*each) for each in (_TUNING_SECONDS if on_gpu else {"cpu": 120}).items()),
    ]
    return {"verdict": verdict_and_headline, "rest": rest}


def verdict(outcomes: Sequence[Outcome]) -> tuple[bool, str]:
    """It passes if each backend's first tests all ran and passed, and no other step failed."""
    judged = [x for x in outcomes if not x.name.startswith("warm-")]
    faults = [
        x
        for x in judged
        if x.status == FAILED or (x.name.startswith("tests") and x.status != PASSED)
    ]
    text = "Verdict: " + ("NOT PASSED" if faults else "passed")
    for title, chosen in (("", faults), ("Not shown: ", [x for x in judged if x not in faults])):
        if names := [f"{x.name} {x.status.lower()}" for x in chosen if x.status != PASSED]:
            text += f". {title}{', '.join(names)}"
    return not faults, f"{text}."


def _answer(*command: str) -> str:
    found = shutil.which(command[0]) and subprocess.run(command, capture_output=True, text=True)
    return (found.stdout.strip() if found else "") or "unknown"


def _summary(outcomes: Sequence[Outcome], stamp: str, timings: Path) -> str:
    steps = [[x.name, x.status, f"{x.seconds:.0f}", x.detail] for x in outcomes]
    figures = tables.describe(results.read(timings)) if timings.exists() else "Nothing was timed."
    table = pages.table([["Step", "Status", "Seconds", "Last line"], *steps])
    return f"{verdict(outcomes)[1]}\n\n{figures}\n\n{table}\n\n{stamp}\n"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("part", nargs="?", choices=("verdict", "rest"), default="verdict", help="in this order")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    add("--out", type=Path, default=ROOT / "build" / "gpu-check", help="a folder")
    add("--skip", nargs="+", default=[], metavar="STEP", help="such as build, tests or tune-cuda")
    add("--without", nargs="+", default=[], metavar="NAME", help="contenders not to time")
    add("--time-scale", type=positive_integer, default=1, help=f"times the limit of {_SECONDS} s")
    add("--commit", help="for the stamp, where the tree was copied without its history")
    options = parser.parse_args(arguments)
    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU; --device cpu rehearses this command without one")
        os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())

    def is_named(step: Step, names: Sequence[str]) -> bool:
        return any(f"{step.name}-".startswith(f"{name}-") for name in names)

    out, scale = options.out.resolve() / options.part, options.time_scale
    plan = stages(options.device, out, options.without)[options.part]
    steps = [step for stage in plan for step in stage.steps]
    if unknown := [x for x in options.skip if not any(is_named(step, [x]) for step in steps)]:
        parser.error(f"--skip takes {', '.join(s.name for s in steps)}; got {', '.join(unknown)}")
    plan = [
        Stage(
            seconds * scale, [Step(x.name, []) if is_named(x, options.skip) else x for x in steps]
        )
        for seconds, steps in plan
    ]
    os.chdir(ROOT)
    (out / "gpu.json").unlink(missing_ok=True)  # an earlier run's figures are not this one's
    commit = options.commit or _answer("git", "describe", "--always", "--dirty")
    driver = _answer("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    stamp = f"Commit {commit}; driver {driver}; {_answer('nvcc', '--version').splitlines()[-1]}."
    outcomes: list[Outcome] = []
    for stage in run_stages(plan, _SECONDS * scale, out / "logs"):
        outcomes += stage
        for name, status, seconds, detail in stage:
            print(f"{name:<28}{status:<11}{seconds:>5.0f} s  {detail}", flush=True)
        if stage[0].name == f"tests-{_GPU_BACKENDS[-1]}":
            print(verdict(outcomes)[1], flush=True)
        # After each stage, so that a run which is cut off leaves all that it has found.
        waiting = [Outcome(x.name, "NOT REACHED", 0, "") for x in steps[len(outcomes) :]]
        summary = _summary(outcomes + waiting, stamp, out / "gpu.json")
        (out / "summary.md").write_text(summary, "utf-8")
        shutil.make_archive(f"{out}", "zip", out)
    print(f"\n{summary}\nThis, the logs and the figures are in {out}, and together in {out}.zip")
    if options.device == "cpu":  # a rehearsal skips the tests that need a real GPU
        return int(any(outcome.status == FAILED for outcome in outcomes))
    return int(not verdict(outcomes)[0])


if __name__ == "__main__":
    sys.exit(main())
