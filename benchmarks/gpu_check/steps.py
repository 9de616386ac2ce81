"""Runs commands in stages, within a time limit, and keeps their logs."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

PASSED, FAILED, SKIPPED, UNFINISHED = "passed", "FAILED", "SKIPPED", "UNFINISHED"
_GRACE_SECONDS = 3  # at most, and inside the limit


class Step(NamedTuple):
    name: str
    command: Sequence[str]  # with none, the step is skipped
    environment: Mapping[str, str] = {}


class Stage(NamedTuple):
    """Steps that run at once."""

    most_seconds: float
    steps: Sequence[Step]


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float
    detail: str


def _skipped_tests(junit: Path) -> list[str]:
    """Pytest's status is 0 even if it skipped every test, so its report has the last word."""
    skipped = ElementTree.parse(junit).iter("skipped") if junit.exists() else ()
    return [each.get("message", "") for each in skipped]


def _run_step(step: Step, limit: float, logs: Path) -> Outcome:
    if not step.command:
        return Outcome(step.name, SKIPPED, 0.0, "as asked")
    if limit <= 0:
        return Outcome(step.name, UNFINISHED, 0.0, "no time was left")
    grace = min(_GRACE_SECONDS, limit / 10)
    start, log, junit = time.monotonic(), logs / f"{step.name}.log", logs / f"{step.name}.xml"
    junit.unlink(missing_ok=True)
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTEST_ADDOPTS": "", **step.environment}
    environment["PYTEST_ADDOPTS"] += f" --junitxml='{junit}'"
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                step.command, stdout=output, stderr=output, env=environment, start_new_session=True
            )
        except OSError as error:
            return Outcome(step.name, SKIPPED, 0.0, str(error))
        try:
            status = FAILED if process.wait(limit - grace) else PASSED
        except subprocess.TimeoutExpired:
            status = UNFINISHED
            process.send_signal(signal.SIGINT)  # pytest then names what has failed so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace)
        finally:
            # Its children too, or they would disturb the timings that follow.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    text = log.read_text(errors="replace")
    detail = text.strip().rpartition("\n")[2].strip("= ")
    if status == UNFINISHED and " FAILED " in text:
        status = FAILED
    if status == PASSED and (reasons := _skipped_tests(junit)):
        status, detail = SKIPPED, f"{detail}: {reasons[0]}"
    return Outcome(step.name, status, round(time.monotonic() - start, 1), detail[:300])


def run_stages(stages: Sequence[Stage], seconds: float, logs: Path) -> Iterator[list[Outcome]]:
    """Run every stage, whatever became of those before it: a GPU's time is too dear to stop."""
    logs.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    for most_seconds, steps in stages:
        limit = min(most_seconds, deadline - time.monotonic())
        with ThreadPoolExecutor(len(steps)) as pool:
            started = [pool.submit(_run_step, step, limit, logs) for step in steps]
        yield [each.result() for each in started]
