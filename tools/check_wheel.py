"""Checks what a wheel holds, gives it its manylinux name, and tries it in a clean environment."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

_FORBIDDEN_LIBRARIES = ("libtorch", "libc10", "libcuda")  # libcudart too
_MODULES = {"pure": [], "cpu": ["_cpu_kernels"], "cuda": ["_cpu_kernels", "_cuda_kernels"]}


def _repair(wheel: Path, folder: Path) -> Path:
    """Return the wheel under its manylinux name. It must need no library but the system's."""
    tools = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    auditwheel = [sys.executable, "-m", "auditwheel"]
    subprocess.run([*auditwheel, "show", str(wheel)], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*auditwheel, "repair", "-w", scratch, str(wheel)], check=True, env=tools)
        (repaired,) = Path(scratch).iterdir()
        return Path(shutil.copy(repaired, folder))


def check_contents(wheel: Path, kind: str) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    wanted = [f"rjm_fast/{name}" for name in ("py.typed", "_backends/triton/", *_MODULES[kind])]
    if missing := [start for start in wanted if not any(n.startswith(start) for n in names)]:
        raise SystemExit(f"{wheel.name} lacks {', '.join(missing)}")
    compiled = any(name.endswith(".so") for name in names)
    if kind == "pure" and (compiled or not wheel.name.endswith("-py3-none-any.whl")):
        raise SystemExit(f"{wheel.name} is not pure Python")
    if grafted := [n for n in names if Path(n).name.startswith(_FORBIDDEN_LIBRARIES)]:
        raise SystemExit(f"{wheel.name} depends on {', '.join(grafted)}")


def _try_clean(wheel: Path, kind: str, requirement: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        programs = Path(folder, "bin")
        install = [str(programs / "pip"), "install", "-q", "--no-compile", requirement, str(wheel)]
        subprocess.run(install, check=True)
        subprocess.run([programs / "rjm-fast", "info"], check=True, cwd=folder)
        checked = subprocess.check_output([programs / "rjm-fast", "check"], cwd=folder, text=True)
        print(checked)
        backend = "torch" if kind == "pure" else "cpu"
        if f"{backend} on cpu" not in checked:
            raise SystemExit(f"the wheel's backend {backend!r} did not run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=_MODULES)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--torch", nargs="+", default=["torch"], help="requirements to try it with")
    parser.add_argument("--out", type=Path, default=Path("wheelhouse"))
    arguments = parser.parse_args()
    arguments.out.mkdir(exist_ok=True)
    place = shutil.copy if arguments.kind == "pure" else _repair
    wheel = Path(place(arguments.wheel, arguments.out)).resolve()
    check_contents(wheel, arguments.kind)
    for requirement in arguments.torch:
        _try_clean(wheel, arguments.kind, requirement)
    print(f"{wheel} is ready")


if __name__ == "__main__":
    main()
