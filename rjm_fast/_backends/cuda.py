"""The CUDA C++ kernels of ``csrc/cuda``, on the tensors' device and its current stream."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._base import compat
from .._losses.rjm import Rjm
from . import gpu, records
from .interface import Backend, BackendUnavailableError, Launch, Stage
from .native import import_extension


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
        self._module = import_extension(
            "_cuda_kernels",
            "the CUDA kernels were not built; reinstall rjm_fast with RJM_FAST_CUDA=1 and nvcc "
            "present",
        )
        self._module.check_tuning(tuning)
        if reason := self._why_off():
            raise BackendUnavailableError(reason)
        self.tuning = tuning
        self.kernels = {"softmax": self._run_softmax}
        self._devices: dict[int, Any] = {}
        # The last launch's of each stage, so that the first try nearly always does.
        self._workspace_bytes = dict.fromkeys(Stage, 0)

    def _why_off(self) -> str | None:
        driver, runtime = self._module.driver_version(), self._module.runtime_version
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
        runtime = _version(self._module.runtime_version)
        return f"CUDA C++ kernels, CUDA {runtime}, built for {self._module.architectures}"

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "it takes CUDA tensors"
        index = gpu.index_of(device)
        try:
            self._open(index)
        except self._module.NoKernelImageError as error:
            major, minor = torch.cuda.get_device_capability(index)
            return (
                f"its kernels, built for {self._module.architectures}, do not load on a GPU of "
                f"compute capability {major}.{minor} ({error}); {_remedy(major, minor)}"
            )
        except self._module.CudaError as error:
            if not isinstance(reported := gpu.classified(error), gpu.KernelError):
                raise reported from error  # a refusal is for good, and this may pass
            return f"it cannot open cuda:{index} ({error})"
        return None

    def _open(self, index: int) -> Any:
        if index not in self._devices:
            with torch.cuda.device(index):
                self._devices[index] = self._module.Device(index, self.tuning)
        return self._devices[index]

    def _device_of(self, launch: Launch) -> torch.device:
        return launch.problem.logits.device

    def _run_softmax(self, launch: Launch[Rjm]) -> None:
        logits, device, stage = launch.problem.logits, self._device_of(launch), launch.stage
        # Kernels get bare addresses, so nothing after this would notice the wrong kind of memory.
        if device.index not in self._devices and (refusal := self.refusal(device)):
            raise BackendUnavailableError(f"backend 'cuda' cannot run on {device}: {refusal}")
        run, call = self._open(device.index).run, records.SOFTMAX.pack(launch)
        with gpu.made_current(device):
            size, stream = self._workspace_bytes[stage], compat.current_cuda_stream(device.index)
            while True:
                # Torch's allocator reuses it in stream order, and knows about graph capture.
                workspace = logits.new_empty(size, dtype=torch.uint8) if size else None
                try:
                    needed = run(call, gpu.address_of(workspace), size, stream)
                except self._module.CudaError as error:
                    raise gpu.classified(error) from error
                self._workspace_bytes[stage] = needed
                if needed <= size:  # with less, it has launched nothing
                    return
                size = needed
