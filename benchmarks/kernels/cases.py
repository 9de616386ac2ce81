"""The shapes and options that are timed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Case:
    """Logits of this shape or, with `features`, a head that makes them from hidden states."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    upstream: float = 1.0
    label_smoothing: float = 0.0
    inplace: bool = False
    features: int = 0
    # On a CPU, "warm" reuses freed pages as a caching allocator does. Other devices always do.
    allocator: str = "warm"
    alone: bool = False  # without peers, which would not fit or take too long
    most_rounds: int = 100

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def logit_bytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    @property
    def label(self) -> str:
        sizes = (self.shape[0], self.features, self.shape[1]) if self.features else self.shape
        notes = [
            " x ".join(map(str, sizes)),
            self.dtype if self.dtype != "float32" else "",
            f"upstream {self.upstream}" if self.upstream != 1 else "",
            f"smoothing {self.label_smoothing}" if self.label_smoothing else "",
            "in place" if self.inplace else "",
        ]
        return ", ".join(filter(None, notes))


_WIDE = [Case(shape) for shape in ((2048, 32000), (1024, 50257), (1024, 128256), (65536, 1000))]
_NARROW, _IMAGES, _TINY = Case((1048576, 10)), Case((16, 21, 256, 256)), Case((64, 6))
_HEAD = Case((4096, 49152), features=576, allocator="default", most_rounds=3)
_GPU_WIDE = Case((8192, 128256), "bfloat16")

SUITES = {
    "cpu": [
        *_WIDE,
        *(replace(case, upstream=0.25) for case in _WIDE),
        *(replace(case, label_smoothing=0.1) for case in _WIDE),
        *(replace(case, dtype="bfloat16") for case in _WIDE),
        _NARROW,
        _IMAGES,
        _TINY,
        *(replace(case, allocator="default") for case in (*_WIDE, _NARROW)),
        *(replace(case, allocator="default", inplace=True) for case in _WIDE),
        *(Case((rows, 32000), allocator="default", alone=True) for rows in (2048, 6144, 20480)),
    ],
    "cpu-head": [_HEAD, replace(_HEAD, shape=(40960, 49152), alone=True, most_rounds=1)],
    "gpu": [
        Case((16384, 32000), "bfloat16"),
        Case((8192, 50257), "bfloat16"),
        _GPU_WIDE,
        Case((16384, 32000)),
        Case((8192, 128256)),
        replace(_GPU_WIDE, upstream=0.25),
        replace(_GPU_WIDE, label_smoothing=0.1),
        Case((262144, 1000)),
        Case((8, 4194304)),
        Case((16777216, 10)),
        Case((32, 21, 512, 512)),
        _TINY,
    ],
    "gpu-head": [replace(_GPU_WIDE, features=features) for features in (768, 4096)],
    "quick": [
        Case((64, 1000)),
        Case((2, 5, 8, 8), "bfloat16", 0.25, 0.1, inplace=True, allocator="default"),
        Case((64, 1000), features=16),
    ],
}
