"""The CUDA backend on CPU tensors: the real host code, a fake runtime, and nvcc's PTX emulated."""

import contextlib
import ctypes
import functools
import importlib.util
from typing import NamedTuple
from unittest import mock

import torch

from rjm_fast._backends import records
from rjm_fast._backends.cuda import CudaBackend, LaunchTuning
from rjm_fast._backends.interface import Launch
from rjm_fast._base import compat
from rjm_fast._losses.loss import Result

from ..native import builds
from ..problems import problem_of
from ..ptx import emulator, parser
from ..ptx.backend import Emulated
from . import compiled


class Gpu(NamedTuple):
    """The limits that the fake runtime reports and enforces."""

    multiprocessors: int
    block_threads: int
    shared_bytes: int


H100 = Gpu(132, 1024, 227 << 10)
T4 = Gpu(40, 1024, 64 << 10)
# With these, shapes of a few thousand logits loop, split, and overflow shared memory.
TINY_GPU = Gpu(2, 64, 6 << 10)
TINY_TUNING = LaunchTuning(
    block_threads=64,
    packs_per_thread=3,
    held_bytes=2 << 10,
    few_classes=12,
    tile_bytes=1 << 10,
    blocks_per_multiprocessor=1,
    split_below_percent=150,
    shortest_split=256,
    longest_run=32,
)

# Neither the default device nor the default stream, and the fake runtime takes no other.
DEVICE, STREAM = 1, 0x5EED0
# From CUDA's headers.
INVALID_VALUE, OUT_OF_MEMORY, NO_KERNEL_IMAGE, DEVICE_ASSERT = 1, 2, 209, 710
_LIMITS = {16: "multiprocessors", 1: "block_threads", 97: "shared_bytes"}
_MOST_DYNAMIC_SHARED_BYTES = 8

_Handler = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p
)


@functools.cache
def fake_module():
    compiled.module()  # which skips if there is no nvcc
    path = builds.cuda_module_on_fake_runtime()
    spec = importlib.util.spec_from_file_location("fake_runtime._cuda_kernels", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, ctypes.c_void_p.in_dll(ctypes.CDLL(path), "fake_runtime_handler")


@functools.cache
def ptx_of_kernels():
    return parser.split_kernels(compiled.dump("-ptx"))


@functools.cache
def _kernel(name, rewrite):
    return emulator.Kernel(rewrite(ptx_of_kernels()[name]))


class FakeRuntime:
    """Answers the calls of fake_runtime.cpp, and refuses what a device would."""

    def __init__(self, backend):
        self.backend, self.device, self.raised_limits = backend, None, {}
        self.calls, self.failing_call, self.error = 0, None, INVALID_VALUE

    @contextlib.contextmanager
    def installed(self):
        self.device, raised = 0, []

        @_Handler
        def handle(call, kernel, numbers, address):
            self.calls += 1
            if self.calls == self.failing_call:
                return self.error
            try:
                getattr(self, call.decode())(kernel.decode(), numbers, address)
            except BaseException as error:  # it cannot pass through the C++ in between
                raised.append(error)
            return INVALID_VALUE if raised else 0

        fake_module()[1].value = ctypes.cast(handle, ctypes.c_void_p).value
        try:
            yield
        finally:
            if raised:
                raise raised[0]

    def get_device(self, _, __, address):
        ctypes.c_int.from_address(address).value = self.device

    def set_device(self, _, numbers, __):
        assert numbers[0] != self.device, "that would replace the caller's context"
        self.device = numbers[0]

    def get_limit(self, _, numbers, address):
        assert numbers[1] == DEVICE
        ctypes.c_int.from_address(address).value = getattr(self.backend.gpu, _LIMITS[numbers[0]])

    def load_kernel(self, *_):
        assert self.device == DEVICE

    def set_attribute(self, name, numbers, _):
        assert (self.device, numbers[0]) == (DEVICE, _MOST_DYNAMIC_SHARED_BYTES)
        assert numbers[1] <= self.backend.gpu.shared_bytes
        self.raised_limits[name] = numbers[1]

    def launch(self, name, numbers, address):
        blocks, threads, shared_bytes, stream = numbers[:4]
        gpu, kernel = self.backend.gpu, _kernel(name, self.backend.rewrite)
        assert (self.device, stream) == (DEVICE, STREAM) and threads <= gpu.block_threads
        assert shared_bytes <= self.raised_limits.get(name, min(48 << 10, gpu.shared_bytes))
        parameters = ctypes.string_at(address, kernel.parameter_bytes)
        self.backend.execute(name, kernel, blocks, threads, shared_bytes, parameters)


class EmulatedCuda(Emulated, CudaBackend):
    def __init__(self, gpu=H100, tuning=None, order=0):
        with (
            mock.patch("rjm_fast._backends.cuda.import_extension", return_value=fake_module()[0]),
            mock.patch.object(CudaBackend, "_why_off", return_value=None),
        ):
            super().__init__(tuning or LaunchTuning())
        self.gpu, self.order, self.runtime = gpu, order, FakeRuntime(self)

    def _device_of(self, launch):
        return torch.device("cuda", DEVICE)

    def run_emulated(self, run, launch):
        with self.on_fake_gpu():  # by itself, so that the launch too starts on another device
            self._open(DEVICE)
        with self.on_fake_gpu():
            super().run_emulated(run, launch)
            self.config = self._open(DEVICE).config(records.SOFTMAX.pack(launch))

    @contextlib.contextmanager
    def on_fake_gpu(self):
        """Torch has another device current, and the stream is right only inside its guard."""
        current = [0]

        @contextlib.contextmanager
        def guard(index):
            current.append(index)
            yield
            current.pop()

        with (
            self.runtime.installed(),
            mock.patch.object(torch.cuda, "device", guard),
            mock.patch.object(compat, "current_cuda_device", side_effect=lambda: current[-1]),
            mock.patch.object(
                compat,
                "current_cuda_stream",
                lambda index: STREAM if current[-1] == index else 0,
            ),
        ):
            yield

    def launch_config(self, logits, **options):
        """Return how a single step would be launched, without running it."""
        target = torch.zeros((), dtype=torch.int64)  # not read
        launch = Launch(problem_of(logits, target, **options), Result(torch.empty(())), logits)
        with self.on_fake_gpu():
            return self._open(DEVICE).config(records.SOFTMAX.pack(launch))
