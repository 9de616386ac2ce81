"""``RJM_FAST_CUDA``, ``TORCH_CUDA_ARCH_LIST``, and where nvcc is looked for."""

import os
import subprocess
import sys

import pytest

from buildsys import cuda, toolchain
from buildsys.cuda_architectures import choose
from buildsys.ninja import CSRC, Plan

CUDA_12_0 = ["50", "60", "70", "72", "75", "80", "86", "87", "89", "90"]
CUDA_13_0 = ["75", "80", "86", "87", "88", "89", "90", "100", "110", "103", "120", "121"]


def chosen(arch_list, toolkit=CUDA_13_0):
    return " ".join(map(str, choose(arch_list, toolkit)))


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("", "7.5 8.0 8.6 8.9 9.0 10.0 11.0 12.0+PTX"),
        ("All", "7.5 8.0 8.6 8.9 9.0 10.0 11.0 12.0+PTX"),
        ("8.0;9.0;10.0", "8.0 9.0 10.0"),
        (" 10.0  8.6+PTX;", "8.6+PTX 10.0"),
        ("'8.0,8.0,8.0+PTX'", "8.0+PTX"),
        ("9.0a;10.0f;12.0a+PTX", "9.0a 10.0f 12.0a+PTX"),
        ("Ampere;Hopper", "8.0 8.6+PTX 9.0+PTX"),
        ("Turing Ada+PTX Ampere+Tegra", "7.5+PTX 8.7 8.9+PTX"),
        ("Blackwell;Blackwell+Tegra", "10.0 10.3 11.0 12.0 12.1+PTX"),
    ],
)
def test_spellings(arch_list, expected):
    assert chosen(arch_list) == expected


def test_the_default_goes_as_far_as_the_toolkit():
    assert chosen("", CUDA_12_0) == "7.5 8.0 8.6 8.9 9.0+PTX"


@pytest.mark.parametrize(
    ("arch_list", "toolkit", "message"),
    [
        ("sm_80", CUDA_13_0, "expected numbers such as 8.0.*got 'sm_80'"),
        ("Volta", CUDA_13_0, "build for 7.5 8.0 .*got 7.0"),
        ("6.0", CUDA_12_0, "build for 7.0 .*got 6.0"),
        ("Blackwell", CUDA_12_0, "9.0, got 10.0"),
    ],
)
def test_what_cannot_be_built_is_refused(arch_list, toolkit, message):
    with pytest.raises(ValueError, match=message):
        chosen(arch_list, toolkit)


def _script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_native_asks_for_the_installed_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match="'native' needs a GPU"):
        chosen("native")
    _script(tmp_path / "nvidia-smi", "echo 9.0; echo 8.6; echo 9.0")
    assert chosen("native") == "8.6 9.0+PTX"


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Return a function that puts a stand-in for nvcc in the otherwise empty ``CUDA_HOME``."""
    for name in ("CUDACXX", "CUDAHOSTCXX", "RJM_FAST_CUDA", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def install(release="12.8", compiles="true"):
        _script(
            tmp_path / "bin/nvcc",
            f"case $1 in --version) echo 'release {release},';;"
            f" --list-gpu-arch) echo compute_80 compute_90;; *) {compiles};; esac",
        )

    return install


@pytest.mark.parametrize(
    ("choice", "has_nvcc", "has_driver", "expected"),
    [
        ("", True, True, True),
        ("", True, False, False),
        ("", False, True, False),
        ("0", True, True, False),
        ("1", True, False, True),
    ],
)
def test_when_cuda_is_built(toolkit, monkeypatch, choice, has_nvcc, has_driver, expected):
    if has_nvcc:
        toolkit()
    monkeypatch.setenv("RJM_FAST_CUDA", choice)
    monkeypatch.setattr(cuda, "has_driver", lambda: has_driver)
    assert cuda.is_wanted(toolchain.find_compiler()) is expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"release": "11.8"}, "is from CUDA 11.8"),
        ({"compiles": "echo unsupported GNU version >&2; false"}, "unsupported GNU version"),
    ],
)
def test_an_unfit_nvcc_stops_only_a_build_that_asked(toolkit, monkeypatch, capsys, fault, message):
    toolkit(**fault)
    monkeypatch.setattr(cuda, "has_driver", lambda: True)
    assert not cuda.is_wanted(toolchain.find_compiler())
    assert message in capsys.readouterr().err
    monkeypatch.setenv("RJM_FAST_CUDA", "1")
    with pytest.raises(SystemExit, match=message):
        cuda.is_wanted(toolchain.find_compiler())


@pytest.mark.usefixtures("toolkit")
@pytest.mark.parametrize(("choice", "message"), [("1", "there is no nvcc"), ("yes", "got 'yes'")])
def test_setup_fails_loudly(choice, message):
    done = subprocess.run(
        [sys.executable, "setup.py", "--name"],
        cwd=CSRC.parent,
        env=os.environ | {"RJM_FAST_CUDA": choice},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1 and message in done.stderr


@pytest.mark.parametrize("strict", ["0", "1"])
def test_the_options_reach_nvcc(toolkit, monkeypatch, tmp_path, strict):
    class Recorder(Plan):
        def compile(self, source, name, command):
            commands[name] = command
            return super().compile(source, name, command)

    toolkit()
    commands = {}
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 9.0+PTX")
    monkeypatch.setenv("RJM_FAST_WERROR", strict)
    cuda.describe(Recorder(tmp_path), ["c++"])
    for command in map(commands.get, cuda.DTYPES):
        codes = [flag.split(",code=")[1] for flag in command if flag.startswith("-gencode")]
        assert codes == ["sm_80", "sm_90", "compute_90"]
        assert ("all-warnings" in command) == (strict == "1")
