"""Takes the backend's GPU path, through Triton's own C launcher, into `mock_libcuda.c`.

Two GPUs are pretended. The tensors, which are really on the CPU, count as being on the second.
It needs a process of its own, with the environment that `build_driver` returns.
"""

import ctypes
import functools
import importlib.resources
import os
import re
import struct
import subprocess
import types
from pathlib import Path

import torch

from rjm_fast import _backends
from rjm_fast._backends.triton import TritonBackend
from rjm_fast._base import compat

from .emulated import formats_of, values_of

GPU = torch.device("cuda", 1)
streams = [0x5000, 0x7001]  # torch's current ones, by device


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def variable(name, kind=ctypes.c_uint):
    return kind.in_dll(driver(), name)


class OnMockGpu:
    """Goes ahead of a GPU backend in a class's bases, and passes CPU tensors off as the GPU's."""

    checks_targets = True

    def refusal(self, device):
        return super().refusal(GPU if device.type == "cpu" else device)

    def _device_of(self, launch):
        return GPU


class MockTriton(OnMockGpu, TritonBackend):
    pass


def build_driver(folder):
    """Return the environment in which Triton finds the mock."""
    nvidia = importlib.resources.files("triton.backends.nvidia")
    sources = (nvidia / "driver.c").read_text() + (nvidia / "driver.py").read_text()
    # Whatever else Triton links to only has to exist.
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", sources)))
    stub = "__attribute__((weak)) int {}(void) {{ return 0; }}\n"
    rest = folder / "rest.c"
    rest.write_text("".join(stub.format(name + end) for name in names for end in ("", "_v2")))
    mock = Path(__file__).with_name("mock_libcuda.c")
    flags = ["-shared", "-fPIC", f"-I{nvidia / 'include'}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, mock, rest, "-o", folder / "libcuda.so.1"], check=True)
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"TRITON_LIBCUDA_PATH": str(folder), "LD_LIBRARY_PATH": search}


def pretend_gpus():
    """Replace torch's lowest calls, and make `backend="triton"` mean the mock's GPU."""

    def exchange_device(index):
        before = driver().get_device()
        if index != before:  # as in torch, so a new thread on the first GPU has no context yet
            driver().set_device(index)
        return before

    torch.cuda._initialized = True
    torch.cuda.is_available = lambda: True
    torch._C._cuda_getDevice = functools.partial(driver().get_device)  # Dynamo hashes it
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = exchange_device
    torch.cuda.get_device_capability = lambda index: (9, 0) if index == GPU.index else (7, 5)
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(multi_processor_count=132)
    torch._C._cuda_getCurrentRawStream = streams.__getitem__
    compat.current_cuda_device = torch._C._cuda_getDevice
    compat.current_cuda_stream = torch._C._cuda_getCurrentRawStream
    _backends.LOADERS["triton"] = MockTriton


def check_launches():
    """Hold what reaches the driver to the arguments, the PTX's parameters and torch's stream.

    Return two lists, which receive the name of each kernel launched and the metadata of each one
    compiled. They must not keep the kernels, which would hide one that the backend lets go.
    """
    from rjm_fast._backends.triton import runners

    build, compile_kernel = runners.gpu_kernel.__wrapped__, runners.compile_kernel
    launched, compiled, sizes = [], [], []

    def recorded(*given):
        kernel = compile_kernel(*given)
        compiled.append(kernel.metadata)
        declared = re.findall(r"\.param \.[bfu](\d+) .*_param_\d+", kernel.asm["ptx"])
        sizes[:] = [int(bits) // 8 for bits in declared]
        return kernel

    @functools.cache
    def build_checked(index, name, spec):
        launch, formats = build(index, name, spec), formats_of(spec)
        declared = sizes[: len(formats)]  # Triton adds two of its own
        assert declared == list(map(struct.calcsize, formats))

        def checked(programs, args):
            variable("argument_count").value = len(declared)
            variable("argument_sizes", ctypes.c_uint * len(declared))[:] = declared
            launch(programs, args)
            packed = map(struct.pack, formats, values_of(args, spec.argument_types()))
            expected = [int.from_bytes(value, "little") for value in packed]
            assert variable("arguments", ctypes.c_uint64 * len(declared))[:] == expected
            assert variable("grid", ctypes.c_uint * 3)[:] == [programs, 1, 1]
            assert variable("block", ctypes.c_uint * 3)[:] == [32 * spec.warps, 1, 1]
            assert variable("stream", ctypes.c_size_t).value == streams[GPU.index]
            launched.append(name)

        return checked

    runners.compile_kernel, runners.gpu_kernel = recorded, build_checked
    return launched, compiled
