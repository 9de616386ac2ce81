"""The Triton backend on CPU tensors, with the PTX that Triton compiles for sm_90 emulated.

A child process compiles, as this one may be interpreting. It is this module, run as a program.
"""

import atexit
import functools
import os
import pickle
import struct
import subprocess
import sys
from unittest import mock

from rjm_fast._backends.triton import TritonBackend
from rjm_fast._backends.triton.signature import DeviceLimits, Runner
from rjm_fast._backends.triton.tuning import DEFAULT

from ..native import builds
from ..ptx import emulator
from ..ptx.backend import Emulated
from .process import compiling_environment

_FORMATS = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}


def values_of(args, types):
    """Flatten `args`, which must nest as `types` does: Triton 3.8 would read past a short tuple."""
    if not isinstance(types, tuple):
        return [args]
    return [x for pair in zip(args, types, strict=True) for x in values_of(*pair)]


def formats_of(spec):
    types = spec.argument_types()
    return [_FORMATS.get(kind, "Q") for kind in values_of(types, types)]


@functools.cache
def _compiler():
    child = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=builds.TESTS.parent,
        env=compiling_environment(builds.BUILD / "triton-ptx"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(child.communicate)
    return child


@functools.cache
def _kernel(name, spec, rewrite):
    child = _compiler()
    pickle.dump((name, spec), child.stdin)
    child.stdin.flush()
    text, shared_bytes = pickle.load(child.stdout)
    assert shared_bytes is not None, text
    return emulator.Kernel(rewrite(text)), shared_bytes


class WithoutGpu(TritonBackend):
    """Takes any tensors. A subclass's `load(name, spec)` gives each kernel, as a runner would."""

    def __init__(self, tuning, limits):
        with mock.patch("rjm_fast._backends.triton.backend._load_triton", return_value=("", False)):
            super().__init__(tuning)
        self.limits = limits

    def refusal(self, device):
        return None

    def runner(self, device):
        return Runner(self.load, self.limits, self.tuning)


class EmulatedTriton(Emulated, WithoutGpu):
    def __init__(self, tuning=DEFAULT, processors=132, order=0):
        super().__init__(tuning, DeviceLimits(32, processors))
        self.order = order

    def load(self, name, spec):
        formats = formats_of(spec)

        def launch(programs, args):
            kernel, shared_bytes = _kernel(name, spec, self.rewrite)
            parameters = bytearray(kernel.parameter_bytes)  # Triton's own two at the end stay null
            offsets = kernel.parameter_offsets[: len(formats)]
            values = values_of(args, spec.argument_types())
            for code, at, value in zip(formats, offsets, values, strict=True):
                struct.pack_into(code, parameters, at, value)
            self.execute(name, kernel, programs, 32 * spec.warps, shared_bytes, bytes(parameters))

        return launch


def _serve():
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    from rjm_fast._backends.triton.runners import compile_kernel

    CUDABackend.make_cubin = lambda *_: b""  # a third of the time, and not what is emulated
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        try:
            kernel = compile_kernel(*pickle.load(sys.stdin.buffer), GPUTarget("cuda", 90, 32))
            pickle.dump((kernel.asm["ptx"], kernel.metadata.shared), replies)
        except Exception as error:
            pickle.dump((f"{error}\n{error.__cause__}", None), replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
