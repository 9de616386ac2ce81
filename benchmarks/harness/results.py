"""The one result file: an experiment's name, its protocol, the machine, and a list of flat runs."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from rjm_fast import _backends
from rjm_fast._cli import measurement

from . import earlier
from .arguments import InputError

FORMAT = 3
LISTS = ("runs", "trials")  # trials are the runs that chose a setting, such as a learning rate

Run = dict[str, Any]
Results = dict[str, Any]


def new(
    experiment: str,
    protocol: dict[str, Any],
    device: torch.device,
    libraries: Iterable[str] = (),
    **fields: Any,
) -> Results:
    """Start a result. `libraries` are those beside torch that decide what its runs give."""
    machine = measurement.stamp(device, libraries=libraries)
    about = {"protocol": protocol, "backend": _backends.name_behind_auto(device)}
    lists: Results = {name: [] for name in LISTS}
    return dict(format=FORMAT, experiment=experiment, **fields, **about, machine=machine, **lists)


def describe_machine(results: Results) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['device']}; {machine['backend']}; {versions}; {machine['date']}."


def read(path: Path) -> Results:
    """Read a result of this release or of an earlier one, in today's format."""
    try:
        results = json.loads(path.read_bytes())
        if results["format"] not in range(1, FORMAT + 1):
            known = f"this version reads 1 to {FORMAT}"
            raise InputError(f"{path} has format {results['format']!r}, and {known}")
        if results["format"] < FORMAT:
            results = {**earlier.upgraded(results), "format": FORMAT}
        return results | {name: [*map(dict, results[name])] for name in LISTS}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not the result of an experiment: {error!r}") from error


def finite(value: Any) -> Any:
    """Put null for what a diverged run gives, as JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write(results: Results, path: Path) -> None:
    write_whole(path, f"{json.dumps(finite(results), separators=(',', ':'))}\n".encode())


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which can be neither read back nor replaced."""
    return path.is_fifo() or path.is_char_device()


def write_whole(path: Path, content: bytes) -> None:
    """Write so that an interruption leaves no half of a file."""
    if is_stream(path):
        path.write_bytes(content)
        return
    path = path.resolve()  # or the rename would replace a link
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
