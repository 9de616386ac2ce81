"""The shapes and options that are timed."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: str = "float32"
    upstream: float = 1.0
    label_smoothing: float = 0.0
    inplace: bool = False
    # On a CPU, "warm" reuses freed pages as a caching allocator does. Other devices always do.
    allocator: str = "warm"

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def label(self) -> str:
        notes = [
            " x ".join(map(str, self.shape)),
            self.dtype if self.dtype != "float32" else "",
            f"upstream {self.upstream}" if self.upstream != 1 else "",
            f"smoothing {self.label_smoothing}" if self.label_smoothing else "",
            "in place" if self.inplace else "",
        ]
        return ", ".join(filter(None, notes))


_WIDE = [Case(shape) for shape in ((2048, 32000), (1024, 50257), (1024, 128256), (65536, 1000))]
_NARROW, _IMAGES, _TINY = Case((1048576, 10)), Case((16, 21, 256, 256)), Case((64, 6))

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
    ],
    "gpu": [
        *(
            Case(shape, dtype)
            for dtype in ("bfloat16", "float32")
            for shape in ((16384, 32000), (8192, 50257), (8192, 128256))
        ),
        Case((8192, 128256), "bfloat16", upstream=0.25),
        Case((8192, 128256), "bfloat16", label_smoothing=0.1),
        Case((8192, 128256), "bfloat16", inplace=True),
        Case((262144, 1000)),
        Case((8, 4194304)),
        Case((16777216, 10)),
        Case((32, 21, 512, 512)),
        _TINY,
    ],
    "scaling": [Case((rows, 32000), allocator="default") for rows in (1024, 3072, 10240)],
    "quick": [Case((64, 1000)), Case((2, 5, 8, 8), "bfloat16", 0.25, 0.1, True, "default")],
}
