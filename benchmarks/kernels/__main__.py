"""Times rjm_fast beside its peers, stores the figures after each case, and prints tables."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from rjm_fast._cli.measurement import processor

from .. import report
from ..harness import results
from ..harness.arguments import InputError, positive_integer, refusing_bad_input, usable_device
from ..harness.results import Results, Run
from . import sweep, trials
from .cases import OURS, SUITES, Case
from .tables import SWEEP

_LIBRARIES = ("transformers", "trl", "liger-kernel", "quack-kernels", "cut-cross-entropy")


def _parser() -> argparse.ArgumentParser:
    groups = "; ".join(f"{name}: {', '.join(suite)}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", help=f"only these, keeping the others in --json ({SWEEP}; {groups})")
    add("--only", metavar="TEXT", default="", help="only the cases whose label contains this")
    add("--without", metavar="NAME", nargs="+", default=[], help="such as compiled, quack or cuda")
    add("--device", type=usable_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--suite", choices=SUITES, help="default: as the device")
    add("--quick", action="store_true", help="tiny shapes, only to see that it works")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--seconds", type=positive_integer, default=25, help="of the sweep (default: 25)")
    add("--json", type=Path, help="where to store the figures, with the plot beside them")
    add("--pages", type=Path, nargs="+", default=[], help="Markdown pages whose tables to refill")
    return parser


def _start(options: argparse.Namespace) -> Results:
    """Part of the suite goes into the stored result, if that is of this very set-up."""
    protocol = {"suite": options.suite, "quick": options.quick}
    new = results.new("kernels", protocol, options.device, _LIBRARIES)
    if not ((options.groups or options.only) and options.json and options.json.is_file()):
        return new
    old = results.read(options.json)
    before, now = (each["machine"] | each["protocol"] for each in (old, new))
    if changed := [name for name in now if name != "date" and before.get(name) != now[name]]:
        raise InputError(f"{options.json} was measured with other {', '.join(changed)}")
    return old


def _runs(options: argparse.Namespace, group: str) -> Iterator[list[Run]]:
    def measure(case: Case) -> list[Run]:
        case = case.quick() if options.quick else case
        names = trials.contenders_in(case, options.device)
        names = [name for name in names if not any(word in name for word in options.without)]
        return trials.measure(group, case, options.device, names)

    if group == SWEEP:
        seconds = 1 if options.quick else options.seconds
        yield sweep.sweep(measure, options.seed, seconds, options.only)
    yield from (measure(x) for x in SUITES[options.suite].get(group, ()) if options.only in x.label)


def _benchmark(options: argparse.Namespace, groups: list[str]) -> tuple[Results, list[Run]]:
    found, measured, start = _start(options), list[Run](), time.monotonic()
    for runs in filter(None, (runs for group in groups for runs in _runs(options, group))):
        group, case = runs[0]["group"], runs[0]["case"]
        old = [x["group"] == group and (group == SWEEP or x["case"] == case) for x in found["runs"]]
        place = [*old, True].index(True)
        found["runs"][place : place + sum(old)] = runs
        measured += runs
        if options.json:
            results.write(found, options.json)
        done = group if group == SWEEP else f"{group}: {case}"
        print(f"{time.monotonic() - start:4.0f} s  {done}", file=sys.stderr)
    if not measured:
        raise InputError(f"no case of {', '.join(groups)} has {options.only!r} in its label")
    return found, measured


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    options.suite = options.suite or ("cpu" if options.device.type == "cpu" else "gpu")
    known = [*SUITES[options.suite], SWEEP]
    if unknown := [name for name in options.groups if name not in known]:
        parser.error(f"there is no group {unknown[0]!r}, only {', '.join(known)}")
    if options.pages and not options.json:
        parser.error("--pages needs --json, since pages quote stored figures")
    if "bf16" not in processor("(?:flags|Features)") and not options.quick:
        known = [name for name in known if name != "bfloat16-head"]  # emulated, it takes minutes
    if options.device.type == "cpu":
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool would run beside the timings
        multiprocessing.set_forkserver_preload([trials.__name__, "torch._inductor.compile_fx"])
    with refusing_bad_input(parser):
        found, measured = _benchmark(options, options.groups or known)
        report.show(found, options.json)
        for page in options.pages:
            report.fill(page)
    if any(run["contender"].startswith(OURS) and "not_timed" in run for run in measured):
        sys.exit('error: rjm_fast failed on some cases: see "Not timed" above')


if __name__ == "__main__":
    main()
