"""The CUDA C++ kernels of ``csrc/cuda``, on the tensors' device and its current stream."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._core import compat
from . import gpu, record
from .interface import Backend, Launch, Launcher, Plan
from .native import BackendUnavailableError, import_extension


class LaunchTuning(NamedTuple):
    """What steers the choice of a launch, in the order of ``csrc/cuda/launch_config.h``.

    The device's limits bound these values. They were chosen by reasoning, and have not been timed.
    """

    block_threads: int = 256  # of a block that takes several rows
    most_row_threads: int = 1024  # of a block that takes one
    packs_per_thread: int = 14  # a wide row gets a thread for at most this many 16-byte packs
    held_bytes: int = 1 << 20  # the most logits that a block keeps in shared memory
    few_classes: int = 128  # rows up to this width go in tiles
    tile_bytes: int = 40 << 10  # the size that a tile aims for
    blocks_per_multiprocessor: int = 16  # a larger batch makes each block loop
    split_below_percent: int = 50  # split rows that would occupy fewer multiprocessors than this
    shortest_split: int = 8192  # logits that a block gets at least, if rows are split for that
    longest_run: int = 64  # split rows also if a thread would add up more packs than this


CANDIDATES: dict[str, LaunchTuning] = {
    "default": LaunchTuning(),
    "more_threads": LaunchTuning(packs_per_thread=7),
    "fewer_threads": LaunchTuning(packs_per_thread=28, block_threads=128),
    "two_blocks": LaunchTuning(most_row_threads=512, held_bytes=110 << 10, longest_run=128),
    "nothing_held": LaunchTuning(held_bytes=0),
    "small_tiles": LaunchTuning(few_classes=48, tile_bytes=16 << 10, block_threads=128),
    "large_tiles": LaunchTuning(few_classes=256, tile_bytes=72 << 10, block_threads=512),
    "small_grid": LaunchTuning(blocks_per_multiprocessor=4),
    "large_grid": LaunchTuning(blocks_per_multiprocessor=128),
    "eager_split": LaunchTuning(split_below_percent=200, shortest_split=4096),
}


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _remedy(major: int, minor: int) -> str:
    """Say how to get kernels for a GPU of this compute capability."""
    if major < 7:
        return "they need 7.0 or later"
    rebuild = f"build rjm_fast from source with TORCH_CUDA_ARCH_LIST={major}.{minor}"
    if (major, minor) < (7, 5):
        return f"wheels start at 7.5, so {rebuild} and an nvcc from CUDA 12"
    return rebuild


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, tuning: LaunchTuning = CANDIDATES["default"]) -> None:
        self._kernels = import_extension(
            "_cuda_kernels",
            "the CUDA kernels were not built; reinstall rjm_fast with RJM_FAST_CUDA=1 and nvcc "
            "present",
        )
        self._kernels.check_tuning(tuning)
        if reason := self._why_off():
            raise BackendUnavailableError(reason)
        self.tuning = tuning
        self._devices: dict[int, Any] = {}

    def _why_off(self) -> str | None:
        driver, runtime = self._kernels.driver_version(), self._kernels.runtime_version
        if torch.version.hip:
            return "this torch is built for ROCm, and these kernels are for NVIDIA GPUs"
        if not driver:
            return "there is no NVIDIA driver"
        # A driver runs the machine code of any runtime with its major version.
        if driver // 1000 < runtime // 1000:
            return (
                f"the NVIDIA driver supports CUDA {_version(driver)}, and these kernels were built "
                f"with CUDA {_version(runtime)}; update the driver or rebuild with an older nvcc"
            )
        if not torch.version.cuda:
            return f"torch {torch.__version__} is built without CUDA"
        if not torch.cuda.is_available():
            return "torch finds no GPU"
        return None

    def describe(self) -> str:
        runtime = _version(self._kernels.runtime_version)
        return f"CUDA C++ kernels, CUDA {runtime}, built for {self._kernels.architectures}"

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "it takes CUDA tensors"
        index = gpu.index_of(device)
        try:
            self._open(index)
        except self._kernels.NoKernelImageError as error:
            major, minor = torch.cuda.get_device_capability(index)
            return (
                f"its kernels, built for {self._kernels.architectures}, do not load on a GPU of "
                f"compute capability {major}.{minor} ({error}); {_remedy(major, minor)}"
            )
        except self._kernels.CudaError as error:
            if not isinstance(reported := gpu.classified(error), gpu.KernelError):
                raise reported from error  # a refusal is for good, and this may pass
            return f"it cannot open cuda:{index} ({error})"
        return None

    def _open(self, index: int) -> Any:
        if index not in self._devices:
            with torch.cuda.device(index):
                self._devices[index] = self._kernels.Device(index, self.tuning)
        return self._devices[index]

    def compile(self, plan: Any) -> Launcher:
        if not isinstance(plan, Plan):
            raise BackendUnavailableError(
                f"backend 'cuda' has no kernel for the {plan.loss} loss; use 'auto' or 'triton'"
            )
        if refusal := self.refusal(plan.device):
            raise BackendUnavailableError(f"backend 'cuda' cannot run on {plan.device}: {refusal}")
        index = plan.device.index
        run, cuda_error = self._open(index).run, self._kernels.CudaError
        expected_bytes = 0  # of workspace: the last launch's, so that one call nearly always does

        def launch_kernels(launch: Launch) -> None:
            nonlocal expected_bytes
            call, stream = record.pack(launch), compat.current_cuda_stream(index)
            size, address = expected_bytes, 0
            while True:
                if size:
                    # Torch's allocator reuses it in stream order, and knows about graph capture.
                    workspace = launch.problem.logits.new_empty(size, dtype=torch.uint8)
                    address = workspace.data_ptr()
                try:
                    expected_bytes = needed = run(call, address, size, stream)
                except cuda_error as error:
                    raise gpu.classified(error) from error
                if needed <= size:
                    return
                size = needed

        return gpu.on_device(index, launch_kernels)
