"""Installing as pure Python or without a compiler, and importing without the optional packages."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tools.check_wheel import check_contents

ROOT = Path(__file__).resolve().parent.parent

_USE = """
import sys, warnings
sys.modules["triton"] = None
# An editable install would lend this copy its kernels.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import torch, rjm_fast
del rjm_fast.__path__[1:]
assert not {"transformers", "torch._dynamo", "torch.distributed.tensor"} & set(sys.modules)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        loss = rjm_fast.RJMLoss()(torch.zeros(1, 4, requires_grad=True), torch.tensor([0]))
        loss.backward()
print(rjm_fast.available_backends(), round(loss.item(), 4), len(caught), caught[0].message)
from rjm_fast._cli import main
main(["info"])
"""


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"RJM_FAST_PURE": "1"}, id="pure"),
        pytest.param({"CXX": "no-such-compiler"}, id="no compiler", marks=pytest.mark.slow),
    ],
)
def built_without_a_compiler(request, tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("rjm_fast", "csrc", "buildsys"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    environment = {**os.environ, "RJM_FAST_CUDA": "", **request.param}
    command = [sys.executable, "-m", "build", "--no-isolation"]
    subprocess.run(command, cwd=source, env=environment, check=True)
    return source / "dist"


def test_the_sdist_has_every_native_source(built_without_a_compiler):
    (sdist,) = built_without_a_compiler.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    sources = [*ROOT.glob("csrc/**/*.*"), *ROOT.glob("buildsys/*.py")]
    assert {str(path.relative_to(ROOT)) for path in sources} <= names


def test_without_a_compiler_it_runs_on_the_fallback_and_warns_once(
    built_without_a_compiler, tmp_path
):
    (wheel,) = built_without_a_compiler.glob("*.whl")
    check_contents(wheel, "pure")
    with pytest.raises(SystemExit, match="lacks rjm_fast/_cpu_kernels"):
        check_contents(wheel, "cpu")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", _USE], cwd=tmp_path, text=True)
    assert output.startswith("['torch'] 0.5 1 rjm_fast is using its slower PyTorch fallback")
    assert "the C++ kernel was not built" in output
    assert "is pure Python: it lacks the C++ and CUDA kernels" in output
