"""Times rjm_fast beside its peers, stores the figures after each case, and prints tables."""

from __future__ import annotations

import argparse
import dataclasses
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import report
from ..harness import results
from ..harness.arguments import InputError, add_shared_options, positive_integer, refusing_bad_input
from ..harness.results import Results, Run
from ..harness.turns import Schedule, is_disturbed
from . import sweep, trials
from .cases import OURS, SUITES, Case
from .tables import SWEEP

# Imported once, for all of the contenders' processes.
_PRELOADED = (trials.__name__, "torch._inductor.compile_fx")
_LIBRARIES = ("transformers", "trl", "liger-kernel", "quack-kernels", "cut-cross-entropy")


def _parser() -> argparse.ArgumentParser:
    groups = "; ".join(f"{name}: {', '.join(suite)}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser("python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", help=f"only these, keeping the others in --json ({SWEEP}; {groups})")
    add("--only", metavar="TEXT", default="", help="only the cases whose label contains this")
    add("--without", metavar="NAME", nargs="+", default=[], help="such as compiled, quack or cuda")
    add_shared_options(add)
    add("--resume", action="store_true", help="only the cases that --json lacks or has disturbed")
    add("--once", action="store_true", help="one call of each, to fill the compilers' caches")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--seconds", type=positive_integer, default=25, help="of the sweep (default: 25)")
    add("--json", type=Path, help="where to store the figures, with the plot beside them")
    add("--pages", type=Path, nargs="+", default=[], help="Markdown pages whose tables to refill")
    return parser


def _start(options: argparse.Namespace) -> Results:
    """Part of the suite goes into the stored result, if that is of this very set-up."""
    protocol = {"suite": options.suite, "quick": options.quick}
    new = results.new("kernels", protocol, options.device, _LIBRARIES)
    is_part = options.groups or options.only or options.resume
    if not (is_part and options.json and options.json.is_file()):
        return new
    old = results.read(options.json)
    before, now = (each["machine"] | each["protocol"] for each in (old, new))
    if changed := [name for name in now if name != "date" and before.get(name) != now[name]]:
        raise InputError(f"{options.json} was measured with other {', '.join(changed)}")
    return old


def _runs(options: argparse.Namespace, group: str, stored: list[Run]) -> Iterator[list[Run]]:
    def measure(case: Case) -> list[Run]:
        if options.once:
            case = dataclasses.replace(case, schedule=Schedule(rounds=0, apart=False))
        names = trials.contenders_in(case, options.device)
        names = [name for name in names if not any(word in name for word in options.without)]
        return trials.measure(group, case, options.device, names)

    kept = [run for run in stored if options.resume and run["group"] == group]
    if group != SWEEP:
        finished = {run["case"] for run in kept}
        finished -= {run["case"] for run in kept if is_disturbed(run) or "not_timed" in run}
        for case in trials.cases_of(group, options):
            if options.only in case.label and case.label not in finished:
                yield measure(case)
    elif not kept:
        seconds = 1 if options.quick else options.seconds
        sized = (lambda case: measure(case.quick())) if options.quick else measure
        yield sweep.sweep(sized, options.seed, seconds, options.only)


def _benchmark(options: argparse.Namespace, groups: list[str]) -> tuple[Results, list[Run]]:
    found, measured, start = _start(options), list[Run](), time.monotonic()
    for runs in filter(None, (x for group in groups for x in _runs(options, group, found["runs"]))):
        group, case = runs[0]["group"], runs[0]["case"]
        old = [x["group"] == group and (group == SWEEP or x["case"] == case) for x in found["runs"]]
        place = [*old, True].index(True)
        found["runs"][place : place + sum(old)] = runs
        measured += runs
        if options.json:
            results.write(found, options.json)
        done = group if group == SWEEP else f"{group}: {case}"
        print(f"{time.monotonic() - start:4.0f} s  {done}", file=sys.stderr)
    if not (measured or options.resume):
        raise InputError(f"no case of {', '.join(groups)} has {options.only!r} in its label")
    return found, measured


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    options.suite = trials.suite_of(options)
    known = [*SUITES[options.suite], SWEEP]
    if unknown := [name for name in options.groups if name not in known]:
        parser.error(f"there is no group {unknown[0]!r}, only {', '.join(known)}")
    if options.pages and not options.json:
        parser.error("--pages needs --json, since pages quote stored figures")
    if options.once and options.json:
        parser.error("--once times nothing that --json should keep")
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    if options.device.type == "cpu":
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool would run beside the timings
        of_real_models = [f"{__package__}.trainers"] if options.data else []
        multiprocessing.set_forkserver_preload([*_PRELOADED, *of_real_models])
    with refusing_bad_input(parser):
        groups = options.groups or [*trials.default_groups(options), SWEEP]
        found, measured = _benchmark(options, groups)
        report.show(found, options.json)
        for page in options.pages:
            report.fill(page)
    ours = (run for run in measured if run["contender"].startswith(OURS))
    if any(run.get("not_timed", "").startswith("failed") for run in ours):
        sys.exit('error: rjm_fast failed on some cases: see "Not timed" above')


if __name__ == "__main__":
    main()
