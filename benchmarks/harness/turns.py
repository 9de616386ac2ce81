"""Compares contenders. They take turns, so that a busy moment slows them all."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import resource
import statistics
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from rjm_fast._cli.measurement import HAS_GLIBC, Trial, clock, time_call, time_loop, weigh

from .arguments import InputError, summary

Maker = Callable[[], Trial]  # builds a contender's data; picklable, if it is to have a process
Figures = dict[str, Any]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_STRAY_FAULTS_A_SECOND = 2000  # Python's own, which cost under 1% of the time
_MOST_WARMING_SECONDS = 2.0
_SLOW_SECONDS = 0.25  # such a call is its own steady loop
_FEWEST_TURNS = 3  # with fewer, the median is the fastest, and there is no spread to judge
MOST_SPREAD = 0.15


class Schedule(NamedTuple):
    rounds: int = 5  # with none, only the first call is made, and weighed
    budget: float = 3.0  # seconds of turns, after which a steady contender takes no further one
    # A turn loops this long to settle, and as long again to measure. On a CPU the default outlasts
    # the spinning of the threads of the process whose turn came before.
    span: float = 0.04
    warm: bool = True  # glibc keeps freed pages, as a GPU's caching allocator does; needs `apart`
    apart: bool = True  # on a CPU each has a process, so that none inherits another's heap
    weighed: bool = True


def spread(figures: Figures) -> float:
    """Releases before 0.3.0 stored none, and printed the range of the turns over their median."""
    if not (samples := figures.get("samples")):
        return 0.0
    return figures.get("spread", (max(samples) - min(samples)) / figures["seconds"])


def is_disturbed(figures: Figures) -> bool:
    return spread(figures) > MOST_SPREAD


def keep_freed_pages(reserve: int = 0) -> None:
    """Make glibc's allocator warm from now on, with this many bytes already faulted in."""
    if HAS_GLIBC:
        libc = ctypes.CDLL(None)
        if not (libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1)):
            raise RuntimeError("malloc cannot be told to keep freed pages")
        torch.ones(reserve, dtype=torch.uint8)


def _take_turn(trial: Trial, device: torch.device, span: float, warm: bool) -> float:
    """A warm heap grows until its holes fit, so a turn that faults is redone."""
    deadline = clock(device) + _MOST_WARMING_SECONDS * warm
    if span:
        time_loop(trial, device, span)
    while True:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        seconds = time_loop(trial, device, span)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        if faults <= _STRAY_FAULTS_A_SECOND * max(seconds, span) or clock(device) >= deadline:
            return seconds


def _steps(make: Maker, device: torch.device, schedule: Schedule) -> Iterator[Figures]:
    """Yield the figures so far: after the warm-up, after the weighing, and after each round."""
    trial = make()
    if schedule.rounds:
        time_call(trial, device)  # compiles and allocates
    yield {}
    # Before the heap is warm, since its holes would count as memory in use.
    figures: Figures = weigh(trial, device) if schedule.weighed else {"seconds": 0.0}
    if schedule.warm and schedule.rounds:
        keep_freed_pages(figures.get("peak_bytes", 0) * 5 // 4)
    span = 0 if figures["seconds"] > _SLOW_SECONDS else schedule.span
    samples, spent = list[float](), 0.0
    while True:
        yield figures
        if len(samples) < _FEWEST_TURNS or spent < schedule.budget or is_disturbed(figures):
            start = clock(device)
            samples = [*samples, _take_turn(trial, device, span, schedule.warm)][-schedule.rounds :]
            median = statistics.median_low(samples)
            # A disturbance only adds time, so it has moved the median if a turn was much faster.
            figures |= {"seconds": median, "samples": samples, "spread": median / min(samples) - 1}
            spent += clock(device) - start


_running: dict[str, Iterator[Figures]] = {}


def _advance(name: str, *start: Any) -> Figures:
    if start:
        _running[name] = _steps(*start)
    try:
        return next(_running[name])
    except ModuleNotFoundError as error:
        return {"not_timed": f"{error.name} is not installed"}
    except InputError as error:
        return {"not_timed": str(error)}
    except Exception as error:  # not every library's can be pickled, so only the text is sent
        return {"not_timed": f"failed: {summary(error)}"}


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _set_up() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # a collection would copy every page that is shared with the fork server


def process() -> Executor:
    """Start one. Those of `multiprocessing.set_forkserver_preload` are imported once for all."""
    for variable in ("MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"):  # or every heap would be warm
        os.environ.pop(variable, None)
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _set_up)


def compare(
    makers: Mapping[str, Maker], device: torch.device, schedule: Schedule
) -> dict[str, Figures]:
    """Return each contender's median `seconds`, its `samples` and the figures of `weigh`.

    While any is disturbed the rounds go on, up to twice their number, and the latest ones count.
    One that fails has only `not_timed`, the reason, and the others go on.
    """
    # A GPU's allocator faults no pages, and its memory could not hold every process's cache.
    apart = schedule.apart and device.type == "cpu"
    schedule = schedule._replace(warm=schedule.warm and apart)
    figures: dict[str, Figures] = {name: {} for name in makers}
    with contextlib.ExitStack() as stack:
        stack.callback(_running.clear)
        processes = {name: stack.enter_context(process()) for name in makers if apart}

        def advance(name: str, *start: Any) -> None:
            if not apart:
                figures[name] = _advance(name, *start)
            elif error := (step := processes[name].submit(_advance, name, *start)).exception():
                figures[name] = {"not_timed": f"failed: {summary(error)}"}  # its process died
            else:
                figures[name] = step.result()

        each = stack.enter_context(ThreadPoolExecutor(os.cpu_count())).map if apart else map
        list(each(lambda name: advance(name, makers[name], device, schedule), makers))  # at once
        for index in range(1 + 2 * schedule.rounds):  # the first one weighs
            if index > schedule.rounds and not any(map(is_disturbed, figures.values())):
                break
            for name in makers:
                if "not_timed" not in figures[name]:
                    advance(name)
    return figures
