"""The GPUs and the problems, at real sizes, for which kernels are compiled ahead of time."""

from typing import NamedTuple

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}


class Workload(NamedTuple):
    shape: tuple
    dtype: str
    flags: str = ""


WORKLOADS = {
    "longest_held": Workload((512, 16384), "bfloat16", "entropy"),
    "held_odd": Workload((512, 1003), "float32"),
    "held_smoothed": Workload((512, 4001), "bfloat16", "smoothing stats"),
    "streamed_past_its_cap": Workload((512, 8001), "bfloat16", "smoothing stats"),
    "streamed_odd": Workload((512, 50257), "bfloat16"),
    "streamed_stats": Workload((512, 50257), "bfloat16", "stats"),
    "streamed_entropy": Workload((512, 50257), "bfloat16", "entropy"),
    "streamed_smoothed": Workload((512, 50257), "bfloat16", "smoothing"),
    "streamed_capped": Workload((512, 50257), "bfloat16", "softcap"),
    "backward_odd": Workload((512, 50257), "bfloat16", "backward"),
    "split_k_everything": Workload((4, 262144), "bfloat16", "probabilities weight softcap entropy"),
    "few_classes": Workload((65536, 10), "float64"),
    "images": Workload((8, 19, 4096), "bfloat16"),
    "images_many_classes": Workload((64, 300, 4096), "float16"),
    "binary": Workload((512, 10000), "bfloat16", "binary"),
    "sampled": Workload((512, 49152), "bfloat16", "sampled"),
    "forward_kl": Workload((512, 50257), "bfloat16", "distillation forward"),
    "reverse_kl": Workload((512, 50257), "float32", "distillation reverse entropy"),
    "jeffries_matusita": Workload((512, 50257), "bfloat16", "distillation jeffries-matusita"),
    "amari": Workload((512, 50257), "float32", "distillation amari"),
    "jensen_shannon": Workload((512, 50257), "bfloat16", "distillation jensen-shannon"),
    "jensen_shannon_capped": Workload(
        (512, 50257), "float32", "distillation jensen-shannon softcap entropy"
    ),
}
# Enough to reach each kernel, both directions of a tile and a kernel that passes its register cap.
EACH_KERNEL = [
    "held_odd",
    "streamed_odd",
    "streamed_past_its_cap",
    "backward_odd",
    "split_k_everything",
    "images",
    "binary",
    "sampled",
    "jensen_shannon",
]
