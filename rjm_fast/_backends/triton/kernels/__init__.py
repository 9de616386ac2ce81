"""The kernels, by name. `signature.py` says what each takes."""

from .backward import rjm_backward
from .binary import rjm_binary
from .distillation import rjm_distillation
from .held import rjm_held
from .reduction import rjm_count
from .split_k import rjm_partials, rjm_split_k
from .streamed import rjm_streamed
from .tiling import rjm_total

KERNELS = {
    "held": rjm_held,
    "streamed": rjm_streamed,
    "partials": rjm_partials,
    "split_k": rjm_split_k,
    "backward": rjm_backward,
    "count": rjm_count,
    "binary": rjm_binary,
    "distillation": rjm_distillation,
    "total": rjm_total,
}
