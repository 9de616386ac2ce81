"""The machine code of real launch configurations, compiled for GPUs that are not here."""

from importlib import metadata

import pytest

from ..subjects.triton import needs_triton
from .process import run_module
from .workloads import EACH_KERNEL, TARGETS, WORKLOADS

pytestmark = [needs_triton, pytest.mark.slow]

# On sm_90: registers, and instructions a class. The latter are Triton 3.8's.
LIMITS = {
    "streamed_odd": (64, 25),
    "streamed_entropy": (64, 37),
    "streamed_smoothed": (64, 45),
    "streamed_capped": (64, 68),
    "forward_kl": (128, 72),
    "reverse_kl": (128, 109),
    "jeffries_matusita": (128, 118),
    "amari": (128, 147),
    "jensen_shannon": (128, 219),
    "jensen_shannon_capped": (128, 335),
}
_WITHOUT_LOGITS = ("count", "reset")


def _check_vectors(report):
    """Every logit of a tile must go through a 128-bit access, in each pass."""
    kernel, spec = report["kernel"], report["spec"]
    if kernel == "binary":
        assert report["loads_of_128_bits"] >= 2 and report["stores_of_128_bits"] >= 1, report
        return
    size = 4 if spec["logits_type"] == "fp32" else 2
    vectors = spec["block"] * spec["rows"] * size // 16 // report["threads"]
    if kernel == "distillation":
        # A pass loads both models twice: before its loop, and a block ahead inside it.
        loads = 4 * (2 if spec["divergence"] == "forward" else 3)
    else:
        loads = (3 if spec["probability_type"] else 1) * (2 if kernel == "streamed" else 1)
    assert report["loads_of_128_bits"] >= vectors * loads > 0, report
    assert report["stores_of_128_bits"] >= (0 if kernel == "partials" else vectors), report


@pytest.mark.parametrize("target", TARGETS)
def test_machine_code(target, tmp_path):
    from rjm_fast._backends.triton.kernels import KERNELS

    workloads = WORKLOADS if target == "sm_90" else EACH_KERNEL
    reports = run_module("ahead_of_time", [target, *workloads], tmp_path)
    assert {report["kernel"] for report in reports} == set(KERNELS)
    assert {report["workload"] for report in reports} == set(workloads)
    slack = 1 if metadata.version("triton").startswith("3.8.") else 1.1  # 3.6 takes up to 7% more
    limited = set()
    for report in reports:
        kernel, name = report["kernel"], report["workload"]
        assert report["spilled_bytes"] == 0, report
        assert report["threads"] <= 1024 and report["shared_bytes"] <= 48 * 1024, report
        if kernel in _WITHOUT_LOGITS:
            continue
        if name == "sampled":  # both passes over a row, or a vector of each row of the factor
            assert report["loads_of_128_bits"] >= 2 and report["registers"] <= 168, report
            continue
        if target == "sm_90" and name in LIMITS:
            registers, instructions = LIMITS[name]
            assert report["registers"] <= registers, report
            assert 10 < report["instructions_a_class"] <= instructions * slack, report
            limited.add(name)
        if WORKLOADS[name].dtype == "bfloat16" and kernel != "partials":
            assert report["fenced"] and all(report["fenced"]), report
        if WORKLOADS[name].shape[1] > 1000:
            _check_vectors(report)
    assert limited == (set(LIMITS) if target == "sm_90" else set())
