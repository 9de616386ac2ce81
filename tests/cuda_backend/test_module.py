"""`CudaBackend` with the extension module that nvcc builds: loading it, and its refusals."""

import contextlib
import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from buildsys import cuda as build
from buildsys import toolchain
from buildsys.ninja import CSRC
from rjm_fast._backends.cuda import CANDIDATES, CudaBackend, LaunchTuning
from rjm_fast._backends.interface import BackendUnavailableError

from . import compiled, emulated

pytestmark = pytest.mark.slow
without_driver = pytest.mark.skipif(build.has_driver(), reason="needs a machine with no driver")


@pytest.fixture(scope="module")
def _loaded_module():
    spec = importlib.util.spec_from_file_location("_cuda_kernels", compiled.module())
    return importlib.util.module_from_spec(spec)


@pytest.fixture
def kernels(_loaded_module, monkeypatch):
    _loaded_module.__spec__.loader.exec_module(_loaded_module)
    monkeypatch.setitem(sys.modules, "rjm_fast._cuda_kernels", _loaded_module)
    return _loaded_module


@pytest.fixture
def healthy(kernels, monkeypatch):
    """Report a driver, a torch and a GPU that would do."""
    monkeypatch.setattr(kernels, "driver_version", lambda: kernels.runtime_version // 1000 * 1000)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_not_built(monkeypatch):
    monkeypatch.setitem(sys.modules, "rjm_fast._cuda_kernels", None)
    with pytest.raises(BackendUnavailableError, match=r"not built.*RJM_FAST_CUDA=1"):
        CudaBackend()


@without_driver
@pytest.mark.usefixtures("kernels")
def test_no_driver():
    with pytest.raises(BackendUnavailableError, match="no NVIDIA driver"):
        CudaBackend()


def test_an_old_driver(tmp_path):
    """The real runtime meets a stand-in library that knows only its version."""
    source = 'extern "C" int cuDriverGetVersion(int* version) { *version = 11040; return 0; }'
    command = [*toolchain.find_compiler(), "-shared", "-fPIC", "-x", "c++", "-", "-o"]
    subprocess.run([*command, tmp_path / "libcuda.so.1"], input=source, text=True, check=True)
    script = (
        f"import rjm_fast; rjm_fast.__path__.insert(0, {str(compiled.module().parent)!r});"
        "print(rjm_fast._backends.load('cuda'))"
    )
    search = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    reason = _python("-c", script, LD_LIBRARY_PATH=search)
    assert "driver supports CUDA 11.4" in reason and "update the driver" in reason


@pytest.mark.usefixtures("healthy")
@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("torch.version.hip", "7.0", "built for ROCm"),
        ("torch.version.cuda", None, "built without CUDA"),
        ("torch.cuda.is_available", lambda: False, "finds no GPU"),
    ],
)
def test_a_torch_that_cannot_use_the_gpu(monkeypatch, name, value, reason):
    assert "built for " in CudaBackend().describe()
    monkeypatch.setattr(name, value)
    with pytest.raises(BackendUnavailableError, match=reason):
        CudaBackend()


@without_driver
@pytest.mark.usefixtures("healthy")
def test_a_device_that_does_not_open_is_refused_with_the_cause(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    assert CudaBackend().refusal(torch.device("cpu")) == "it takes CUDA tensors"
    reason = CudaBackend().refusal(torch.device("cuda:0"))
    assert "failed: CUDA driver" in reason and "build" not in reason


@pytest.mark.usefixtures("healthy")
def test_the_tuning_is_checked():
    for tuning in CANDIDATES.values():
        CudaBackend(tuning=tuning)
    for name in LaunchTuning._fields:  # this also holds the two sides to one order
        with pytest.raises(ValueError, match=f"^{name} must be .*, got -1"):
            CudaBackend(LaunchTuning(**{name: -1}))
    with pytest.raises(ValueError, match="block_threads must be a power of two"):
        CudaBackend(LaunchTuning(block_threads=96))


@pytest.mark.parametrize(
    ("capability", "ending"),
    [
        ((8, 7), "no kernel image); build rjm_fast from source with TORCH_CUDA_ARCH_LIST=8.7"),
        ((7, 0), "TORCH_CUDA_ARCH_LIST=7.0 and an nvcc from CUDA 12"),
        ((6, 1), "they need 7.0 or later"),
    ],
)
def test_a_gpu_without_kernels_is_refused_with_the_remedy(monkeypatch, capability, ending):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    backend, device = emulated.EmulatedCuda(), torch.device("cuda", emulated.DEVICE)
    backend.runtime.failing_call, backend.runtime.error = 6, emulated.NO_KERNEL_IMAGE
    with backend.runtime.installed():
        assert CudaBackend.refusal(backend, device).endswith(ending)
        assert CudaBackend.refusal(backend, device) is None


def test_a_lack_of_memory_is_no_refusal():
    backend, device = emulated.EmulatedCuda(), torch.device("cuda", emulated.DEVICE)
    backend.runtime.failing_call, backend.runtime.error = 6, emulated.OUT_OF_MEMORY
    with backend.on_fake_gpu():
        with pytest.raises(torch.OutOfMemoryError, match="loading the kernels"):
            CudaBackend.refusal(backend, device)
        assert CudaBackend.refusal(backend, device) is None


def _python(*arguments, **environment):
    return subprocess.check_output(
        [sys.executable, *arguments], cwd=CSRC.parent, env=os.environ | environment, text=True
    )
