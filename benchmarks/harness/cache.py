"""The one cache of finished runs, which lets an interrupted command go on."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .arguments import InputError
from .results import LISTS, Results, Run, finite, is_stream, read, write, write_whole

# Part of every kept run's key: raise it whenever a change to the code changes what a run gives.
_REVISION = 1


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rjm_fast"


def digest(description: object) -> str:
    """Name anything that JSON can hold by its content."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:24]


class Recorder:
    """Collects one command's runs in `results`, and writes them to `path` after each.

    Every finished run is also kept in `cache`, under a key made of its settings, the protocol, the
    hardware and the versions. Commands that share a cache can run at the same time.
    """

    def __init__(self, results: Results, path: Path | None, cache: Path, fresh: bool) -> None:
        self.results, machine = results, results["machine"]
        versions = {name: each for name, each in machine["versions"].items() if name != "python"}
        hardware = [machine["device"], results["backend"]]
        self._context = [_REVISION, results["experiment"], results["protocol"], hardware, versions]
        self._folder, self._path, self._fresh = cache / "runs", path, fresh
        self._computed: set[str] = set()
        self.recalled: set[str] = set()
        if path and not is_stream(path):
            self._keep_runs_of(path)

    def _file(self, key: str) -> Path:
        return self._folder / f"{digest(key)}.json"

    def _keep_runs_of(self, path: Path) -> None:
        """Copy the file's runs into the cache, so that writing it anew loses none."""
        with contextlib.suppress(InputError):
            earlier = read(path)
            for run in (run for name in LISTS for run in earlier[name]):
                if "key" in run and not self._file(run["key"]).exists():
                    write_whole(self._file(run["key"]), json.dumps(run).encode())

    def obtain(self, settings: dict[str, Any], compute: Callable[[], dict[str, Any]]) -> Run:
        """Return the run with these settings, and compute it only if it was not finished before."""
        key = digest([self._context, settings])
        if key in self._computed or not self._fresh:
            with contextlib.suppress(OSError, ValueError):  # absent or damaged, it runs again
                run: Run = json.loads(self._file(key).read_bytes())
                self.recalled |= {key} - self._computed
                return run
        threads = self.results["machine"]["threads"]
        run = finite({**settings, **compute(), "threads": threads, "key": key})
        write_whole(self._file(key), json.dumps(run).encode())
        self._computed.add(key)
        return run

    def add(self, run: Run, to: str = "runs") -> None:
        if run not in self.results[to]:
            self.results[to].append(run)
            if self._path:
                write(self.results, self._path)
