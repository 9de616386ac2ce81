"""The modules that earlier releases' pickles name. All that those held is in the package itself."""

import sys

_MOVED = (
    "_binary",
    "_coherence",
    "_custom",
    "_distillation",
    "_linear.distillation",
    "_linear.functional",
    "_linear.log_prob",
    "_log_prob",
    "_stats",
)

sys.modules.update({f"rjm_fast.{name}": sys.modules["rjm_fast"] for name in _MOVED})
