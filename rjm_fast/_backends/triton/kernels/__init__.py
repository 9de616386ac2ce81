"""The kernels, by name. `signature.py` says what each takes."""

from .backward import rjm_backward
from .binary import rjm_binary
from .counting import rjm_count
from .distillation import rjm_distillation
from .held import rjm_held
from .reduction import rjm_reset
from .sampling import rjm_sample, rjm_sum_bags
from .split_k import rjm_partials, rjm_split_k
from .streamed import rjm_streamed

KERNELS = {
    "held": rjm_held,
    "streamed": rjm_streamed,
    "partials": rjm_partials,
    "split_k": rjm_split_k,
    "backward": rjm_backward,
    "count": rjm_count,
    "binary": rjm_binary,
    "distillation": rjm_distillation,
    "reset": rjm_reset,
    "sample": rjm_sample,
    "sum_bags": rjm_sum_bags,
}
