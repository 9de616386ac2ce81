"""Runs a module of this package where Triton compiles, with a cache of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path


def compiling_environment(cache):
    environment = {**os.environ, "TRITON_CACHE_DIR": str(cache)}
    environment.pop("TRITON_INTERPRET", None)
    return environment


def run_python(arguments, cache, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=compiling_environment(cache) | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert "Exception ignored" not in done.stderr, done.stderr[-4000:]
    return done.stdout


def run_module(name, arguments, cache):
    """Return the lines of JSON that it prints."""
    said = run_python(["-m", f"{__package__}.{name}", *arguments], cache)
    return [json.loads(line) for line in said.splitlines()]
