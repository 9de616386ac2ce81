"""Compiles, for a GPU that need not be present, what the backend would launch on it.

    python -m tests.triton_backend.ahead_of_time sm_90 [WORKLOAD ...] [--random COUNT]

prints a line of JSON for each kernel. It needs a process without TRITON_INTERPRET.
"""

import argparse
import dataclasses
import functools
import json
import os
import random
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from rjm_fast._backends.interface import Launch
from rjm_fast._backends.row_math import sum_rows
from rjm_fast._backends.sampling import Sampling, SparseProduct
from rjm_fast._backends.triton import runners, tuning
from rjm_fast._backends.triton.signature import DeviceLimits
from rjm_fast._base.layout import real_dtype
from rjm_fast._losses.binary import Binary
from rjm_fast._losses.distillation import Distillation
from rjm_fast._losses.loss import Extras, Result
from rjm_fast._losses.problem import Problem
from rjm_fast._losses.weighting import Weighting

from ..native import sass
from ..problems import problem_of, run_backward, run_step
from .emulated import WithoutGpu
from .workloads import TARGETS, WORKLOADS, Workload

_TABLES = tuning.CANDIDATES | tuning.DISTILLATION_CANDIDATES


def _nvidia_report(kernel, spec):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
        folder = {"PATH": os.path.dirname(tool)}  # where it finds nvdisasm
        code = subprocess.run(
            [tool, "-sass", file.name], capture_output=True, check=True, text=True, env=folder
        ).stdout
    numbers = {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", usage)}
    accesses = re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfu](\d+)\s", kernel.asm["ptx"])
    logit_bytes = int(getattr(spec, "logits_type", "fp32")[2:]) // 8
    summing, writing = sass.loops_over_logits(code, logit_bytes)
    models = 2 if hasattr(spec, "teacher_type") else 1  # each class has a logit of each
    return {
        "registers": numbers["REG"],
        "spilled_bytes": numbers["STACK"] + numbers["LOCAL"],
        "accesses": [(kind == "st", int(count or 1) * int(bits)) for kind, count, bits in accesses],
        "instructions_a_class": models * sum(summing) + sum(writing),
    }


def _amd_report(kernel, spec):
    code = kernel.asm["amdgcn"]
    numbers = {name: int(value) for name, value in re.findall(r"\.(\w+):\s+(\d+)\n", code)}
    bits = {"dwordx4": 128, "dwordx2": 64, "dword": 32}
    accesses = re.findall(r"\b(?:global|buffer)_(load|store)_(\w+)", code)
    return {
        "registers": numbers["vgpr_count"],
        "spilled_bytes": numbers["private_segment_fixed_size"] + 4 * numbers["vgpr_spill_count"],
        "accesses": [(kind == "store", bits.get(size, 16)) for kind, size in accesses],
    }


def _fenced_stores(kernel, element):
    """For each store of this type, whether a barrier still stands between it and every load."""
    events = re.findall(r"(barrier|tt\.load|tt\.store)\b(.*)", kernel.asm["ttgir"])
    stores = [i for i, (name, rest) in enumerate(events) if name == "tt.store" and element in rest]
    return [events[i - 1][0] == "barrier" for i in stores]


class Compiler(WithoutGpu):
    """A backend whose launches compile their kernel and stop there."""

    checks_targets = True

    def __init__(self, target, table):
        super().__init__(table, DeviceLimits(target.warp_size, processors=132))
        self.target, self.label, self.reported = target, "", set()

    def load(self, name, spec):
        if (name, spec) not in self.reported:
            self.reported.add((name, spec))
            self.report(name, spec)
        return lambda programs, args: None

    def report(self, name, spec):
        examine = functools.cache(_amd_report if self.target.backend == "hip" else _nvidia_report)
        kernel = runners.compile_unspilled(
            name, spec, self.target, lambda kernel: examine(kernel, spec)["spilled_bytes"]
        )
        report = examine(kernel, spec)
        accesses = report.pop("accesses")
        report |= {
            "loads_of_128_bits": accesses.count((False, 128)),
            "stores_of_128_bits": accesses.count((True, 128)),
            "shared_bytes": kernel.metadata.shared,
            "threads": kernel.metadata.num_warps * self.target.warp_size,
        }
        report["fenced"] = _fenced_stores(kernel, "ptr<bf16>")  # only a gradient has that type
        report |= {"workload": self.label, "kernel": name, "spec": dataclasses.asdict(spec)}
        print(json.dumps(report))

    def examine(self, label, workload):
        self.label = label
        shape, dtype, flags = workload.shape, getattr(torch, workload.dtype), workload.flags.split()
        # Nothing touches these pages, so they take no memory.
        logits = torch.empty(shape, dtype=dtype)
        if "unaligned" in flags:
            logits = torch.empty(logits.numel() + 1, dtype=dtype)[1:].view(shape)
        if "stepped" in flags:
            logits = torch.empty((*shape, 2), dtype=dtype)[..., 0]
        if "shifted" in flags:
            logits = torch.empty(shape[0], shape[2] + 1, shape[1], dtype=dtype)[:, :-1].mT
        real, softcap = real_dtype(dtype), 30.0 if "softcap" in flags else None
        if "sampled" in flags:
            self.examine_sampling(logits)
            return
        if flags[:1] in (["binary"], ["distillation"]):
            if "binary" in flags:
                loss = Binary(logits, pos_weight=logits[0])
            else:
                q = {"forward": 0.0, "amari": 0.3, "reverse": 1.0}.get(flags[1], 0.5)
                beta = 0.5 if flags[1] == "jensen-shannon" else None
                loss = Distillation(logits, q, beta, softcap=softcap, teacher_softcap=softcap)
            entropy = torch.empty(shape[0], dtype=real) if "entropy" in flags else None
            result = Result(torch.empty((), dtype=real), entropy=entropy)
            self.run(Launch(Problem(loss, logits, Weighting(divisor=1.0)), result, logits))
            return
        if "probabilities" in flags:
            target = torch.empty_like(logits, dtype=real)
        else:
            target = torch.empty((shape[0], *shape[2:]), dtype=torch.int64)
        weight = torch.empty(shape[1], dtype=real) if "weight" in flags else None
        smoothing = 0.1 * ("smoothing" in flags)
        problem = problem_of(logits, target, weight, label_smoothing=smoothing, softcap=softcap)
        grad, entropy = torch.empty_like(logits), "entropy" in flags
        if "sums" in flags:
            sum_rows(self, problem, with_moment=entropy)
        elif "backward" in flags:
            run_backward(self, problem, torch.empty(1), torch.empty(1), grad, 2.0)
        else:
            run_step(
                self,
                problem,
                grad,
                extras=Extras(stats=entropy or "stats" in flags, entropy=entropy),
            )

    def examine_sampling(self, logits):
        (rows, classes), real = logits.shape, real_dtype(logits.dtype)
        ids, values = torch.zeros(rows, 8, dtype=torch.int32), torch.zeros(rows, 8, dtype=real)
        self.run(Sampling(logits, torch.empty(rows, dtype=torch.float64), ids, values))
        hidden, total = logits.new_empty(rows, 2048), values.new_empty(classes, 2048)
        self.run(SparseProduct(ids, values, hidden, total, transposed=True, accumulates=True))


def _random_workload(draw):
    classes, inner = int(2 ** draw.uniform(0, 18)), draw.choice([1, 1, 1, 3, 64, 4097])
    classes = draw.choice([classes, max(classes // 8 * 8, 1)])
    classes = classes % 700 + 1 if inner > 3 else classes
    shape = (draw.choice([2, 300]), classes, inner)
    flags = ["probabilities", "weight", "smoothing", "softcap", "stats", "entropy"]
    flags = [flag for flag in flags if draw.random() < 0.3]
    flags.append(draw.choice(["", "", "", "unaligned", "stepped", "shifted"]))
    flags.append(draw.choice(["", "", "", "", "backward", "sums"]))
    dtype = draw.choice(["bfloat16", "bfloat16", "float16", "float32", "float32", "float64"])
    return Workload(shape, dtype, " ".join(flags))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help="default: all")
    parser.add_argument("--random", type=int, metavar="COUNT", help="draw so many workloads")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tuning", choices=_TABLES)
    chosen = parser.parse_args()
    compiler = Compiler(
        GPUTarget(*TARGETS[chosen.target]), _TABLES.get(chosen.tuning, tuning.DEFAULT)
    )
    workloads = {label: WORKLOADS[label] for label in chosen.workloads}
    if chosen.random:
        draw = random.Random(chosen.seed)
        workloads = {str(x): x for x in (_random_workload(draw) for _ in range(chosen.random))}
    for label, workload in workloads.items():
        compiler.examine(label, workload)


if __name__ == "__main__":
    main()
