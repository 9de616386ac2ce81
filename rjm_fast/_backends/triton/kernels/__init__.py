"""The kernels, by name. Each takes a `Job` and a `Form`."""

from .backward import rjm_backward
from .held import rjm_held
from .reduction import rjm_count, rjm_total
from .split import rjm_parts, rjm_split
from .streamed import rjm_streamed

KERNELS = {
    "held": rjm_held,
    "streamed": rjm_streamed,
    "parts": rjm_parts,
    "split": rjm_split,
    "backward": rjm_backward,
    "count": rjm_count,
    "total": rjm_total,
}
