"""The sizes that can be tuned for a GPU. `make_schedule` bounds each by the device's limits.

The values come from register counts and have not been timed.
"""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Powers of two, for the plain loss. Options that need more registers get smaller tiles."""

    held_classes: int = 16384  # the longest row that stays in registers; entropy spills at 32768
    held_per_thread: int = 32  # logits a thread holds, until the program runs out of warps
    held_warps: int = 16  # at most, for one row
    group_warps: int = 4  # for a program that takes many rows
    across_classes: int = 256  # the longest row that stays in registers when its classes lie apart
    stream_vectors: int = 2  # 16-byte loads that a thread makes in one step of a longer row
    stream_warps: int = 16
    stream_registers: int = 64  # a thread, with at most one option: two programs share a processor
    programs_per_processor: int = 2  # with fewer than this, longer rows take split-K
    distillation_per_thread: int = 8  # classes that a thread takes in one step
    distillation_warps: int = 8  # for a long row
    distillation_registers: int = 128  # a thread: two programs share a processor

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            limit = 64 if name.endswith("_per_thread") else 32768
            if type(value) is not int or not 0 < value <= limit or value & (value - 1):
                raise ValueError(f"{name} must be a power of two up to {limit}, got {value!r}")


DEFAULT = Tuning()

# Alternatives worth timing on a new GPU.
CANDIDATES = {
    "hold_32k": Tuning(held_classes=32768),
    "hold_8k": Tuning(held_classes=8192, across_classes=64),
    "hold_64_a_thread": Tuning(held_per_thread=64),
    "hold_16_a_thread": Tuning(held_per_thread=16, held_warps=32),
    "group_8_warps": Tuning(group_warps=8),
    "stream_8_warps": Tuning(stream_warps=8, programs_per_processor=4),
    "stream_32_warps": Tuning(stream_warps=32, programs_per_processor=1),
    "stream_1_vector": Tuning(stream_vectors=1),
    "stream_4_vectors": Tuning(stream_vectors=4, stream_registers=128),
    "split_sooner": Tuning(programs_per_processor=8),
}
DISTILLATION_CANDIDATES = {
    "4_warps": Tuning(distillation_warps=4),
    "16_warps": Tuning(distillation_warps=16),
    "4_a_thread": Tuning(
        distillation_per_thread=4, distillation_warps=16, distillation_registers=64
    ),
    "16_a_thread": Tuning(distillation_per_thread=16),
}
