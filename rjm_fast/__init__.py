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
    TopK,
    binary_rjm_loss_with_logits,
    coherence_penalty,
    cross_entropy,
    custom_loss,
    distillation_loss,
    linear_cross_entropy,
    linear_distillation_loss,
    linear_log_prob_and_entropy,
    linear_rjm_loss,
    linear_topk,
    linear_topk_distillation_loss,
    log_prob_and_entropy,
    rjm_loss,
    rjm_loss_and_grad,
    topk_distillation_loss,
)
from ._modules import (
    BinaryRJMLoss,
    CoherencePenalty,
    CrossEntropyLoss,
    CustomLoss,
    LinearCrossEntropyLoss,
    LinearRJMLoss,
    RJMLoss,
)

__version__ = "0.3.0"

__all__ = [
    "BinaryRJMLoss",
    "CoherencePenalty",
    "CrossEntropyLoss",
    "CustomLoss",
    "LinearCrossEntropyLoss",
    "LinearRJMLoss",
    "LogProbAndEntropy",
    "RJMFullStats",
    "RJMLoss",
    "RJMStats",
    "TopK",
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
    "linear_topk",
    "linear_topk_distillation_loss",
    "log_prob_and_entropy",
    "rjm_loss",
    "rjm_loss_and_grad",
    "theory",
    "topk_distillation_loss",
]

if _typing.TYPE_CHECKING:
    from . import hf as hf
else:

    def __getattr__(name: str) -> object:
        if name == "hf":
            return _importlib.import_module(".hf", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
