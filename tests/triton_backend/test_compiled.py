"""The machine code of real launch configurations, compiled for GPUs that are not here."""

import math
from importlib import metadata

import pytest

from ..subjects.triton import needs_triton
from .process import run_module
from .workloads import EACH_KERNEL, TARGETS, WORKLOADS

pytestmark = [needs_triton, pytest.mark.slow]

MOST_INSTRUCTIONS = {
    "streamed_odd": 25,
    "streamed_entropy": 37,
    "streamed_smoothed": 45,
    "streamed_capped": 68,
}


@pytest.mark.parametrize("target", TARGETS)
def test_machine_code(target, tmp_path):
    from rjm_fast._backends.triton.kernels import KERNELS

    counts_apply = metadata.version("triton").startswith("3.8.")  # the manual's version
    workloads = WORKLOADS if target == "sm_90" else EACH_KERNEL
    reports = run_module("ahead_of_time", [target, *workloads], tmp_path)
    assert {report["kernel"] for report in reports} == set(KERNELS)
    assert {report["workload"] for report in reports} == set(workloads)
    for report in reports:
        kernel, spec = report["kernel"], report["spec"]
        assert report["spilled_bytes"] == 0, report
        assert report["threads"] <= 1024 and report["shared_bytes"] <= 48 * 1024, report
        if kernel in ("binary", "distillation"):
            assert report["loads_of_128_bits"] >= 2 and report["stores_of_128_bits"] >= 1, report
            assert all(report.get("fenced", [])), report
        if kernel in ("binary", "distillation", "reset", "count"):
            continue
        if target == "sm_90" and kernel == "streamed" and report["workload"] in MOST_INSTRUCTIONS:
            assert report["registers"] <= 64, report
            most = MOST_INSTRUCTIONS[report["workload"]] if counts_apply else math.inf
            assert 10 < report["instructions_a_logit"] <= most
        if spec["logits_type"] == "bf16" and kernel != "partials":
            assert report["fenced"] and all(report["fenced"]), report
        if WORKLOADS[report["workload"]].shape[1] > 1000:
            # Every logit of a tile must go through one of these.
            size = 4 if spec["logits_type"] == "fp32" else 2
            vectors = spec["block"] * spec["rows"] * size // 16 // report["threads"]
            read = (
                vectors
                * (3 if spec["probability_type"] else 1)
                * (2 if kernel == "streamed" else 1)
            )
            assert report["loads_of_128_bits"] >= read > 0, report
            assert report["stores_of_128_bits"] >= (0 if kernel == "partials" else vectors), report
