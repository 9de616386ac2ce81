"""Python imports this at its start in every process under the launcher, and it hooks ``Trainer``.

It needs only the standard library until a trainer trains, so that a program still chooses when
torch is imported, and with which environment.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
SETTINGS = "RJM_FAST_LAUNCH"  # JSON, with the options and the path of the launcher's report
PATCHED = "patched"  # a line of the report; any other says why a trainer was not

_FLAGS = "-[bBdiOPqsuvx]*"  # those of Python that take no value
_ISOLATED_PYTHON = rf"([^\s'\"]*python[\d.]*)(?:\s+-[WX]\s*\S+|\s+{_FLAGS})*\s+{_FLAGS}[EIS]"
_REPLACED_PATH = rf"(?<!\w)PYTHONPATH=(?!\S*(\$\{{?PYTHONPATH|{re.escape(FOLDER)}))"


def hooked_environment(environment: Mapping[Any, Any], settings: str | None) -> dict[str, str]:
    hooked = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    hooked["PYTHONPATH"] = _hooked_path(hooked.get("PYTHONPATH", ""))
    return hooked if settings is None else {SETTINGS: settings, **hooked}


def _hooked_path(path: str) -> str:
    others = [entry for entry in path.split(os.pathsep) if entry != FOLDER] if path else []
    return os.pathsep.join([FOLDER, *others])


def check_command(command: Any) -> None:
    """Refuse a command whose Python would not import this file."""
    words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
    text = " ".join(map(os.fsdecode, words))
    # A compiler's -I may follow the folder of Python's headers, which is no program.
    isolated = any(map(shutil.which, re.findall(_ISOLATED_PYTHON, text)))
    if isolated or re.search(_REPLACED_PATH, text):
        raise RuntimeError(
            f"rjm_fast.hf could not patch a trainer in `{text}`, since it reaches a process "
            "through PYTHONPATH. Start Python without -E, -I and -S, and extend the path as in "
            "PYTHONPATH=src:$PYTHONPATH"
        )


def _before(owner: Any, name: str, prepare: Callable[[dict[str, Any]], object]) -> None:
    """Let ``prepare`` see and change the arguments of each call of a function."""
    stock = getattr(owner, name)
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def prepared(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        prepare(call.arguments)
        return stock(*call.args, **call.kwargs)

    setattr(owner, name, prepared)


def _hook_children(settings: str | None) -> None:
    """Keep this file on the path of a child whose environment the program changes."""

    def start(arguments: dict[str, Any]) -> None:
        (name,) = arguments.keys() & {"args", "argv", "command"}
        if isinstance(arguments[name], Iterator):
            arguments[name] = list(arguments[name])
        check_command(arguments[name])
        if arguments.get("env") is not None:
            arguments["env"] = hooked_environment(arguments["env"], settings)

    def put(arguments: dict[str, Any]) -> None:
        if os.fsdecode(arguments["name"]) == "PYTHONPATH":
            arguments["value"] = _hooked_path(os.fsdecode(arguments["value"]))

    def unsetenv(name: Any, stock: Any = os.unsetenv) -> None:
        os.putenv(name, "") if os.fsdecode(name) == "PYTHONPATH" else stock(name)

    _before(subprocess.Popen, "__init__", start)
    for name in ("execv", "execve", "system"):
        _before(os, name, start)
    _before(os, "putenv", put)  # os.environ calls these two
    os.unsetenv = unsetenv


class _TrainerFinder:
    """Finds ``transformers.trainer`` as Python would, and hooks ``Trainer`` once it is loaded."""

    def __init__(self, settings: str | None) -> None:
        self.settings = settings

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "transformers.trainer":
            return None
        spec: Any = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_hook(module: Any) -> None:
            load(module)
            _before(module.Trainer, "__init__", lambda call: self.hook(type(call["self"])))

        spec.loader.exec_module = load_and_hook
        return spec

    def hook(self, kind: type) -> None:
        """Wrap every ``train`` of a trainer's classes, since a subclass may not call ours."""
        self.report(f"it never called train() of its {kind.__name__}")
        for base in kind.__mro__:
            if "train" in vars(base) and not hasattr(vars(base)["train"], "_rjm_fast_hook"):
                base.train = self.patching(vars(base)["train"])  # type: ignore[attr-defined]

    def patching(self, train: Any) -> Any:
        @functools.wraps(train)
        def patch_and_train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            if hasattr(trainer, "_rjm_fast_launched"):
                return train(trainer, *args, **kwargs)
            try:
                self.patch(trainer)
            except Exception as error:
                self.report(f"its {type(trainer).__name__} was refused: {error}")
                raise
            self.report(PATCHED)
            trainer._rjm_fast_launched = True
            return type(trainer).train(trainer, *args, **kwargs)  # of the class that it has now

        patch_and_train._rjm_fast_hook = True  # type: ignore[attr-defined]
        return patch_and_train

    def patch(self, trainer: Any) -> None:
        if self.settings is None:
            raise RuntimeError(
                f"this process has lost {SETTINGS}, which holds the options of rjm_fast.hf. On "
                "several machines, put `-m rjm_fast.hf` after torchrun, in each rank's command"
            )
        if any(base.__module__.startswith("rjm_fast.") for base in type(trainer).__mro__):
            raise RuntimeError(
                "the program has called patch_trainer itself, and the launcher would replace its "
                "options. Run it without `-m rjm_fast.hf`"
            )
        from rjm_fast.hf._plain_options import patch_with

        patch_with(trainer, json.loads(self.settings)["options"])

    def report(self, line: str) -> None:
        if self.settings is None:
            return
        path = json.loads(self.settings)["report"]
        # The launcher's folder is missing on another machine, and once the launcher has ended.
        with contextlib.suppress(FileNotFoundError), open(path, "a", encoding="utf-8") as report:
            print(*line.split(), file=report)


def _run_shadowed() -> None:
    """Run the ``sitecustomize`` that Python would have imported in place of this one."""
    later = sys.path[[os.path.abspath(entry) for entry in sys.path].index(FOLDER) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TrainerFinder(os.environ.get(SETTINGS)))
    _hook_children(os.environ.get(SETTINGS))
    _run_shadowed()
