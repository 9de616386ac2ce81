"""Repairs a wheel with auditwheel, and tries it in a clean environment."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

_FORBIDDEN_LIBRARIES = ("libtorch", "libc10", "libcuda")  # libcudart too


def _repair(wheel: Path, folder: Path) -> Path:
    """Return the wheel under its manylinux name. It must need no library but the system's."""
    tools = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    auditwheel = [sys.executable, "-m", "auditwheel"]
    subprocess.run([*auditwheel, "show", str(wheel)], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*auditwheel, "repair", "-w", scratch, str(wheel)], check=True, env=tools)
        (repaired,) = Path(scratch).iterdir()
        folder.mkdir(exist_ok=True)
        (folder / repaired.name).write_bytes(repaired.read_bytes())
    return folder / repaired.name


def _check_contents(wheel: Path, with_cuda: bool) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    wanted = ["rjm_fast/py.typed", "rjm_fast/_host", "rjm_fast/_cpu_kernels"]
    wanted += ["rjm_fast/_cuda_kernels"] * with_cuda
    if missing := [start for start in wanted if not any(n.startswith(start) for n in names)]:
        raise SystemExit(f"{wheel.name} lacks {', '.join(missing)}")
    if grafted := [n for n in names if Path(n).name.startswith(_FORBIDDEN_LIBRARIES)]:
        raise SystemExit(f"{wheel.name} depends on {', '.join(grafted)}")


def _try_clean(wheel: Path, requirement: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        programs = Path(folder, "bin")
        install = [str(programs / "pip"), "install", "-q", "--no-compile", requirement, str(wheel)]
        subprocess.run(install, check=True)
        subprocess.run([programs / "rjm-fast", "info"], check=True, cwd=folder)
        checked = subprocess.check_output([programs / "rjm-fast", "check"], cwd=folder, text=True)
        print(checked)
        if "cpu on cpu" not in checked:
            raise SystemExit("the wheel's C++ kernel did not run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--cuda", action="store_true", help="it must hold the CUDA kernels")
    parser.add_argument("--torch", nargs="+", default=["torch"], help="requirements to try it with")
    parser.add_argument("--out", type=Path, default=Path("wheelhouse"))
    arguments = parser.parse_args()
    wheel = _repair(arguments.wheel, arguments.out).resolve()
    _check_contents(wheel, arguments.cuda)
    for requirement in arguments.torch:
        _try_clean(wheel, requirement)
    print(f"{wheel} is ready")


if __name__ == "__main__":
    main()
