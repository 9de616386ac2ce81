"""Builds, tests, sanitizes, sweeps and benchmarks the GPU backends, offline, within 8 minutes."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .steps import Stage, Step, run_stages

ROOT = Path(__file__).resolve().parents[2]
SANITIZER_TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
_WARM_UP_PROCESSES = {"peers": 3, "triton": 7}
_GPU_TESTS = ["tests/test_gpu.py", "tests/conformance", "tests/linear", "tests/triton_backend"]


def _module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", name, *map(str, arguments)]


def _build(capability: str | None) -> Step:
    environment = {"RJM_FAST_CUDA": "0"}
    if capability is not None:
        environment = {"RJM_FAST_CUDA": "1", "TORCH_CUDA_ARCH_LIST": capability}
    return Step("build", [sys.executable, "setup.py", "build_ext", "--inplace"], environment)


def _sanitizers(device: str) -> list[Step]:
    workload = _module("benchmarks.gpu_check.workload", "--device", device)
    if device == "cpu":
        return [Step("workload", workload)]
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    sanitizer = shutil.which("compute-sanitizer") or str(toolkit / "compute-sanitizer")
    return [
        Step(
            tool,
            [sanitizer, "--tool", tool, "--error-exitcode", "1", *workload],
            # Torch's cache would hide overruns and stale memory inside its own blocks.
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            "compute-sanitizer is for NVIDIA GPUs" if torch.version.hip else "",
        )
        for tool in SANITIZER_TOOLS
    ]


def stages(device: str, capability: str | None, out: Path) -> list[Stage]:
    """Plan the run. On the CPU it is a rehearsal, with tiny cases."""
    rehearsal = device == "cpu"
    tests = _module("pytest", "-v", "-p", "no:cacheprovider", "--tb=short")
    if rehearsal:
        tests += ["tests/conformance/test_values.py", "-k", "test_options and cpu-best"]
    else:
        tests += ["-m", "gpu", *_GPU_TESTS]
        if importlib.util.find_spec("xdist"):
            tests += ["-n", str(min(os.cpu_count() or 1, 14)), "--dist", "worksteal"]

    def report(suite: str, *more: str) -> list[str]:
        arguments = ["--device", device, "--suite", suite, "--out", out, "--rounds", 5, *more]
        return _module("benchmarks.kernels.report", *arguments)

    # Other kernels compile while nvcc works, and later steps find them in the disk caches.
    warm_ups = [
        Step(
            f"warm-{kind}-{n}",
            _module("benchmarks.gpu_check.warm_up", kind, n, count),
            optional=True,
        )
        for kind, count in ({} if rehearsal else _WARM_UP_PROCESSES).items()
        for n in range(count)
    ]
    check = Step("check", _module("rjm_fast", "check"))
    sweep = _module("benchmarks.gpu_check.sweep", "--device", device, "--out", out)
    benchmark = report("quick", "--no-compile") if rehearsal else report("gpu")
    return [
        Stage(130, [_build(capability), *warm_ups]),
        Stage(160, [Step("tests", tests), check]),
        Stage(55, _sanitizers(device)),
        Stage(70, [Step("benchmark", benchmark)]),
        Stage(25, [Step("sweep", sweep)]),
        Stage(30, [Step("head", report("gpu-head"), skip_because="rehearsal" * rehearsal)]),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", help="a folder")
    parser.add_argument("--skip", nargs="+", default=[], metavar="STEP", help="such as build")
    parser.add_argument("--time-scale", type=float, default=1.0, help="stretches the time limits")
    arguments = parser.parse_args(argv)
    capability = None
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU; --device cpu rehearses this command without one")
        if not torch.version.hip:
            capability = ".".join(map(str, torch.cuda.get_device_capability()))

    out = arguments.out.resolve()
    plan = stages(arguments.device, capability, out)
    names = [step.name for stage in plan for step in stage.steps]
    if unknown := set(arguments.skip) - set(names):
        parser.error(f"--skip takes {', '.join(names)}; got {', '.join(sorted(unknown))}")
    plan = [
        Stage(
            seconds * arguments.time_scale,
            [Step(s.name, [], {}, "--skip") if s.name in arguments.skip else s for s in steps],
        )
        for seconds, steps in plan
    ]
    os.chdir(ROOT)
    outcomes = run_stages(plan, out / "logs")
    summary = {"format": 1, "steps": [outcome._asdict() for outcome in outcomes]}
    (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    archive = shutil.make_archive(f"{out}", "zip", out)
    print(f"Logs, tables and plots are in {out}, and together in {archive}")
    return int(any(outcome.status in ("failed", "timed out") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
