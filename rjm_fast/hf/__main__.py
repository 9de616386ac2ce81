"""Run a program that has no line to edit, and patch each of its trainers as it starts to train."""

import argparse
import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from . import patch_trainer
from ._plain_options import TYPES
from ._startup.sitecustomize import PATCHED, SETTINGS, check_command, hooked_environment

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_NO_TRAINER = (
    "it built no Trainer of Transformers in a process that inherits its PYTHONPATH. A training "
    "loop of its own needs rjm_fast.hf.patch(model)"
)


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m rjm_fast.hf",
        "%(prog)s [options] (-m MODULE | SCRIPT | COMMAND) [ARGS ...]",
        __doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("-m", action="store_true", default=False, help="Run a module.")
    parser.add_argument("program", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    described = dict(
        re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(patch_trainer) or "", re.M)
    )
    special: dict[Any, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        list[float]: {"type": numbers, "metavar": "X,Y,..."},
    }
    for name, kind in TYPES.items():
        flags = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        text = described.get(name, "").replace("``", "").replace("%", "%%")
        parser.add_argument(*flags, help=text, **special.get(kind, {"type": kind}))
    return parser


def _command(is_module: bool, program: list[str]) -> list[str]:
    if not is_module and not os.path.isfile(program[0]) and shutil.which(program[0]):
        return program
    # The interpreter's own flags, such as torchrun's -u, stand before "-m rjm_fast.hf".
    flags = [re.sub(r"^(-[a-zA-Z]*)m$", r"\1", x) for x in sys.orig_argv[1 : -len(sys.argv)]]
    return [sys.executable, *(x for x in flags if x != "-"), *["-m"] * is_module, *program]


def _run(command: list[str], environment: dict[str, str]) -> int:
    """Return the exit status as a shell would give it."""
    # Descriptors that this process has inherited are meant for the program.
    child = subprocess.Popen(command, env=environment, close_fds=False)

    def forward(number: int, frame: object) -> None:
        if number != signal.SIGINT:  # a terminal and torchrun send it to the child as well
            child.send_signal(number)

    handlers = {number: signal.signal(number, forward) for number in _SIGNALS}
    status = child.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def main() -> int | str:
    parser = _parser()
    options = vars(parser.parse_args())
    is_module, program = options.pop("m"), options.pop("program")
    if not program:
        parser.error("name the module, the script or the command to run")
    command = _command(is_module, program)
    check_command(command)
    # The program is a child, so that it starts as it does alone, and may end by exec or _exit.
    with tempfile.TemporaryDirectory(prefix="rjm_fast-") as folder:
        report = Path(folder, "report")
        report.touch()
        settings = json.dumps({"options": options, "report": str(report)})
        status = _run(command, hooked_environment(os.environ | {SETTINGS: settings}, settings))
        lines = report.read_text(encoding="utf-8").splitlines()
    if status or PATCHED in lines:
        return status
    return f"rjm_fast.hf patched no trainer of {program[0]}: {lines[-1] if lines else _NO_TRAINER}"


if __name__ == "__main__":
    sys.exit(main())
