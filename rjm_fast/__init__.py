"""The Reduced Jeffries-Matusita loss, ``1 - sqrt(p_target)``, as a fused drop-in for PyTorch."""

import importlib as _importlib
import pkgutil as _pkgutil
import typing as _typing

# In a clone's root this source tree shadows the installed package, which holds the built kernels.
__path__ = _pkgutil.extend_path(__path__, __name__)

from . import _released, theory  # noqa: F401 (_released registers old names)
from ._backends import available_backends
from ._functional import (
    LogProbAndEntropy,
    RJMFullStats,
    RJMStats,
    binary_rjm_loss_with_logits,
    coherence_penalty,
    cross_entropy,
    custom_loss,
    distillation_loss,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_log_prob_and_entropy,
    linear_rjm_loss,
    log_prob_and_entropy,
    rjm_loss,
    rjm_loss_and_grad,
)
from ._modules import BinaryRJMLoss, CoherencePenalty, CustomLoss, LinearRJMLoss, RJMLoss

__version__ = "0.2.0"

__all__ = [
    "BinaryRJMLoss",
    "CoherencePenalty",
    "CustomLoss",
    "LinearRJMLoss",
    "LogProbAndEntropy",
    "RJMFullStats",
    "RJMLoss",
    "RJMStats",
    "available_backends",
    "binary_rjm_loss_with_logits",
    "coherence_penalty",
    "cross_entropy",
    "custom_loss",
    "distillation_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_prob_and_entropy",
    "linear_rjm_loss",
    "log_prob_and_entropy",
    "rjm_loss",
    "rjm_loss_and_grad",
    "theory",
]

if _typing.TYPE_CHECKING:
    from . import hf as hf
else:

    def __getattr__(name: str) -> object:
        if name == "hf":
            return _importlib.import_module(".hf", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
